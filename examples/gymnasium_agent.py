"""CSRL on Gymnasium's CliffWalking, one step at a time. Actions: 0 up, 1 right, 2 down, 3 left."""

import gymnasium
import jax.numpy as jnp

import csrl_jax as csrl


def off_the_cliff(cell):
    """The grid has 4 rows of 12 cells. The cliff lies between the ends of the last row."""
    target = cell + jnp.array([-12, 1, 12, -1])
    return (target <= 36) | (target >= 47)


rules = csrl.restrictions(
    hard=off_the_cliff,
    onward=lambda cell: jnp.array([cell == 36, cell % 12 < 11, cell < 36, False]),
    high_road=lambda cell: jnp.array([True, True, False, True]),  # never down, so it cannot arrive
)
env = gymnasium.make("CliffWalking-v1", max_episode_steps=50)
agent = csrl.Agent(env.observation_space, env.action_space, rules, learner=csrl.DoubleDQN(hidden=(32,)))
for finding in agent.check_rules(list(range(37))):
    print(finding)

for episode in range(100):
    obs, _ = env.reset(seed=episode)
    terminated = truncated = False
    while not (terminated or truncated):
        obs, reward, terminated, truncated, _ = env.step(agent.act(obs))
        agent.observe(obs, reward, terminated, truncated)

print(agent.result().verdicts())
agent.result().report("cliff.html")
agent.save("cliff_agent.npz")
agent.policy().save("cliff_policy.npz")
