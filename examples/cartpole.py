"""Two rules of thumb for CartPole: which one helps? Action 0 pushes left, and 1 right."""

import gymnax
import jax.numpy as jnp

import csrl_jax as csrl

env, _ = gymnax.make("CartPole-v1")  # obs: position, velocity, angle, angular velocity
rules = csrl.restrictions(
    follow=lambda obs: jnp.array([obs[2] + obs[3] < 0.3, obs[2] + obs[3] > -0.3]),  # push into a fall
    oppose=lambda obs: jnp.array([obs[2] > 0, obs[2] <= 0]),  # push against the lean
)
learner = csrl.DoubleDQN(hidden=(64,), gamma=0.97, updates=8, target_period=48, value_scale=10)
size = jnp.array([2.4, 2.0, 0.2, 1.5])  # of a large observation
run = csrl.sweep(env, rules, learner=learner, episodes=60, seeds=10, scale_observation=(-size, size))
print(run.summary(), run.verdicts(), sep="\n\n")
run.report("cartpole.html")
run.policy().save("cartpole.npz")
