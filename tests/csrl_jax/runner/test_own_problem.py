"""A new user's path: their own gymnax environment, network and rules, and the examples."""

import contextlib
import runpy
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import environment, spaces
from gymnax.wrappers import FlattenObservationWrapper, LogWrapper, StickyActionWrapper

import csrl_jax as csrl
from csrl_jax.base.control import first
from csrl_jax.loop.methods import Method, make_settings
from csrl_jax.loop.problem import Problem
from csrl_jax.runner.program import Program

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[3] / "examples"
CONTINUOUS = {"Pendulum-v1", "MountainCarContinuous-v0", "PointRobot-misc", "Reacher-misc", "Swimmer-misc"}
DOWNLOADS_DATA = {"MNISTBandit-bsuite"}


class Convolutional(nn.Module):
    actions: int

    @nn.compact
    def __call__(self, images):
        features = nn.relu(nn.Conv(2, (3, 3), padding="VALID")(images))
        return nn.Dense(self.actions)(features.reshape(len(images), -1))


def trace(env, learner):
    """Trace the whole loop, and give the observation's type."""
    problem = Problem(env, env.default_params)
    rules = csrl.restrictions(some=lambda obs: jnp.arange(problem.num_actions) > 0)
    settings = make_settings(Method(None, True, learner, csrl.UCB(), csrl.Elimination()), 0, None)
    function, specs = Program(problem, rules, settings, None).chunk()
    state, _ = jax.eval_shape(function, *specs)
    assert jax.tree.structure(state) == jax.tree.structure(specs[1])
    return jax.eval_shape(first, state.slots.worlds.seen.obs)


@pytest.mark.parametrize("name", sorted(set(gymnax.registered_envs) - CONTINUOUS - DOWNLOADS_DATA))
def test_the_loop_traces_on_every_discrete_gymnax_environment(name):
    env, params = gymnax.make(name)
    network = Convolutional(env.num_actions) if "MinAtar" in name else None
    obs = trace(env, csrl.DoubleDQN(hidden=(), network=network))
    assert obs.shape == jax.eval_shape(env.reset, jax.random.key(0), params)[0].shape


def test_the_loop_sees_through_wrappers():
    env = LogWrapper(StickyActionWrapper(FlattenObservationWrapper(gymnax.make("Catch-bsuite")[0]), 0.25))
    assert trace(env, csrl.DoubleDQN(hidden=())).shape == (50,)


def test_continuous_actions_are_refused():
    with pytest.raises(csrl.InputError, match="needs discrete actions"):
        csrl.sweep(gymnax.make("Pendulum-v1")[0], episodes=1)


class Visit(NamedTuple):
    time: int
    locked: int


class Vault(environment.Environment):
    """Two steps. The doors pay 0, 1, 2 and 3, but one of the last two is locked, and would pay 100."""

    default_params = environment.EnvParams(2)

    def action_space(self, params):
        return spaces.Discrete(4)

    def get_obs(self, state):
        return {"clock": 50.0 * state.time, "legal": jnp.arange(4) != state.locked}

    def reset_env(self, key, params):
        state = Visit(0, 2)
        return self.get_obs(state), state

    def step_env(self, key, state, action, params):
        reward = jnp.where(action == state.locked, 100.0, action)
        state = Visit(state.time + 1, jnp.int32(3))
        return self.get_obs(state), state, reward, state.time == 2, {"odd": jnp.arange(4) % 2 == 1}


class Reader(nn.Module):
    @nn.compact
    def __call__(self, obs):
        # The last door starts out overrated, and is never tried in the second step, where it is locked.
        late = obs["clock"][:, None]
        table = self.param("table", lambda _: jnp.zeros((2, 4)).at[1, 3].set(50.0))
        return (1 - late) * table[0] + late * table[1]


VAULT_RULES = csrl.restrictions(
    hard=lambda obs: obs["legal"],
    cheap=csrl.from_state(lambda state: jnp.arange(4) <= state.env_state.time),
    odd=csrl.from_info(lambda info: info["odd"], at_reset=lambda obs: jnp.arange(4) < 2),
)


def test_a_hard_mask_holds_in_acting_targets_evaluation_and_export(tmp_path):
    env = LogWrapper(Vault())
    run = csrl.sweep(
        env,
        VAULT_RULES,
        learner=csrl.DoubleDQN(
            network=Reader(), learning_rate=0.05, gamma=1.0, warmup=10, train_every=2, target_period=8
        ),
        scale_observation=lambda obs: obs | {"clock": obs["clock"] / 50},
        episodes=300,
        seeds=1,
        methods=["ssbas"],
        evaluate=1,
        out=tmp_path / "run",
        progress=False,
    )
    assert run.data["episode_return"].max() == 5
    assert run.data["evaluation"].values.ravel().tolist() == [3 + 2, 0 + 1, 1 + 1]
    assert ["odd", "cheap"] not in run.config["order"] and ["U", "odd"] in run.config["order"]
    policy = run.policy()
    np.testing.assert_allclose(policy.learner_state.params["table"][0, [0, 1, 3]], [2, 3, 5], atol=0.2)
    assert policy.learner_state.params["table"][1, 3] == 50

    policy.save(tmp_path / "policy.npz")
    loaded = csrl.load_policy(tmp_path / "policy.npz")
    assert [loaded(Vault().get_obs(state)) for state in (Visit(0, 2), Visit(1, 3))] == [3, 2]


def test_check_rules_names_each_mistake_with_an_example():
    rules = csrl.restrictions(
        hard=lambda obs: obs["legal"],
        legal=lambda obs: obs["legal"],
        last=lambda obs: jnp.arange(4) == 3,
        low=lambda obs: jnp.arange(4) < 2,
        again=csrl.top_actions(lambda obs: -jnp.arange(4), 2),
    )
    findings = {(f.kind, f.rule): f for f in csrl.check_rules(Vault(), rules)}
    assert set(findings) == {("never binds", "legal"), ("allows nothing", "last"), ("duplicate", "again")}
    assert findings["allows nothing", "last"].example["clock"] == 50


def run_example(name, directory):
    with contextlib.chdir(directory):
        return runpy.run_path(str(EXAMPLES / name))


def test_the_cartpole_example_beats_the_unconstrained_learner_and_names_the_harmful_rule(tmp_path):
    assert len((EXAMPLES / "cartpole.py").read_text().splitlines()) < 20
    run = run_example("cartpole.py", tmp_path)["run"]
    totals = run.data["episode_return"].sum("episode")
    assert totals.sizes["seed"] == 10
    assert (
        totals.sel({"method_name": "csrl"}).mean() > 1.5 * totals.sel({"method_name": "unconstrained"}).mean()
    )
    assert run.probability_of_improvement("csrl", "unconstrained")["low"].item() > 0.5
    verdicts = run.verdicts().loc["csrl", "verdict"].to_dict()
    assert verdicts == {"U": "baseline", "follow": "helpful", "oppose": "harmful"}
    assert "harmful" in (tmp_path / "cartpole.html").read_text()
    policy = csrl.load_policy(tmp_path / "cartpole.npz")
    assert [policy([0, 0, 0.1, 1]), policy([0, 0, -0.1, -1])] == [1, 0]


def test_the_gymnasium_example_finds_the_shortest_path_and_never_falls(tmp_path):
    example = run_example("gymnasium_agent.py", tmp_path)
    data, env = example["agent"].result().data, example["env"]
    np.testing.assert_array_equal(data["episode_return"], -data["length"])  # a fall would cost 100
    policy, (obs, _) = csrl.load_policy(tmp_path / "cliff_policy.npz"), env.reset()
    for _ in range(13):
        obs, _, arrived, *_ = env.step(policy(obs))
    assert arrived
