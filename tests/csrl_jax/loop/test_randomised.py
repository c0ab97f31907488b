"""The method `auto` as a whole."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import csrl_jax as csrl
from envs_jax import tabular
from tests.toys import Shop

pytestmark = pytest.mark.slow
# In each of four states the best action is the state's number modulo 3.
PAYS = np.eye(3)[np.arange(4) % 3]
ENV, _ = tabular.make(np.full((4, 3, 4), 0.25), PAYS, start=np.full(4, 0.25), horizon=5, noise=0.3)
RULES = csrl.restrictions(
    good=lambda s: jnp.arange(3) != (s + 1) % 3, bad=lambda s: jnp.arange(3) != s % 3, order=[]
)
SMALL = csrl.AutoDQN(gamma=0.5, hidden=(16,), replay_size=2000, epsilon_decay=0.998, learning_rate=0.01)


def auto(**changes):
    given = {"methods": ["auto"], "learner": SMALL, "episodes": 400, "seeds": 12, "progress": False}
    return csrl.sweep(ENV, RULES, **given | changes)


@pytest.fixture(scope="module")
def result():
    return auto()


def test_it_learns_and_judges_the_rules(result, tmp_path):
    _, good, bad = result.verdicts()["verdict"]
    assert good != "harmful" == bad  # `U` learns the good rule from its mask, so obeying it adds little
    assert (result.data["chosen"] == 2).mean() < 0.01 and not result.data["dropped_at"][..., 1].any()
    result.policy().save(tmp_path / "policy.npz")
    assert [csrl.load_policy(tmp_path / "policy.npz")(state) for state in range(4)] == [0, 1, 2, 0]
    result.report(tmp_path / "report.html")


def test_the_stored_probabilities_are_those_of_the_draws(result):
    chances, chosen = result.data["probability"].values[0], result.data["chosen"].values[0]
    np.testing.assert_allclose(chances.sum(-1), 1, atol=1e-5)
    surplus = ((chosen[..., None] == np.arange(3)) - chances).sum((0, 1))
    assert (np.abs(surplus) < 3.5 * np.sqrt((chances * (1 - chances)).sum((0, 1)))).all()
    assert chances[..., 0].min() >= 0.0999 and result.data["led"].any()
    assert (chosen[result.data["led"].values[0]] == 0).all()


def test_the_units_of_rewards_and_observations_change_nothing():
    """Powers of two change no rounding, so the runs must be the same to the last bit."""

    def run(rewards, observations):
        scalings = {"shape_reward": lambda r: rewards * r, "scale_observation": lambda s: observations * s}
        return auto(seeds=1, episodes=150, **scalings).data[["episode_return", "chosen", "probability"]]

    xr.testing.assert_equal(run(2.0**20, 2.0**10), run(2.0**-20, 1.0))


def test_a_budget_freezes_the_probabilities_on_the_accelerators_path():
    data = auto(budget=csrl.Budget(5, 400), batch=2, seeds=2).data.isel(method_name=0, seed=0)
    changes = (data["probability"].diff("episode") != 0).any("restriction")
    assert (changes == data["deployment"].diff("episode")).all() and data["deployment"][-1] == 5
    assert data["episode_return"][-100:].mean() > 3.5


def test_a_planner_replaces_its_learner():
    result = auto(learner=csrl.UCRL(4, 5, reward_width=0.1, move_width=0.1))
    assert result.verdicts()["verdict"].iloc[2] == "harmful" and not result.data["led"].any()
    assert result.verdicts()["share"].iloc[0] > 0.75  # no rule beats a planner that learns at once


def test_a_rule_that_is_clearly_ahead_of_a_slow_planner_takes_over():
    rules = csrl.restrictions(best=lambda s: jnp.arange(3) == s % 3)
    slow = csrl.UCRL(4, 5, reward_width=10.0)
    result = csrl.sweep(ENV, rules, methods=["auto"], learner=slow, episodes=400, seeds=3, progress=False)
    assert result.verdicts()["share"].iloc[1] > 0.75


def test_an_agent_takes_dicts_images_and_numbers():
    spaces = gymnasium.spaces
    space = spaces.Dict(image=spaces.Box(0, 255, (3, 3), np.uint8), room=spaces.Discrete(2, start=1))
    agent, rng = (
        csrl.Agent(space, 4, method="auto", learner=SMALL.replace(gamma=0.0)),
        np.random.default_rng(0),
    )
    cases = [{"image": np.eye(3, dtype=np.uint8) * 255 * (a % 2), "room": 1 + a // 2} for a in range(4)]
    for best in rng.integers(4, size=700):
        agent.observe(cases[best], 1e-5 * (agent.act(cases[best]) == best), True)
    assert list(map(agent.policy(), cases)) == [0, 1, 2, 3]
    assert agent.result().methods == ["auto"]


def test_gamma_belongs_to_autos_own_learner():
    with pytest.raises(csrl.InputError, match="`gamma` is the discount of the method 'auto'"):
        csrl.sweep(Shop(), episodes=1, methods=["csrl"], gamma=0.9)
    with pytest.raises(csrl.InputError, match="gamma must be a number from 0 to 1"):
        csrl.sweep(Shop(), episodes=1, methods=["auto"], gamma=2)
