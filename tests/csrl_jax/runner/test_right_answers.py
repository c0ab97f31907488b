"""Inputs that could give a wrong answer with no error, each with its right one."""

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers.purerl import GymnaxWrapper

import csrl_jax as csrl
from csrl_jax.learners.memory import Shapes, Transition
from csrl_jax.learners.replay import Replay
from envs_jax import tabular
from examples.q_learning import QLearning
from tests.toys import LINEAR_DQN, QUIET, Shop


@pytest.mark.slow
def test_a_sweep_sees_numbered_states_one_hot():
    """The best action alternates with the state's number, which no line through that number can follow."""
    rewards = np.eye(2)[np.arange(4) % 2]
    env, _ = tabular.make(np.full((4, 2, 4), 0.25), rewards, start=np.full(4, 0.25), horizon=10)
    run = csrl.sweep(
        env, learner=LINEAR_DQN.replace(learning_rate=0.03, gamma=0.0), episodes=60, evaluate=3, **QUIET
    )
    assert [run.policy()(state) for state in range(4)] == [0, 1, 0, 1]
    assert run.data["evaluation"].item() == 10


def test_a_planner_tells_apart_states_that_start_at_one():
    learner = csrl.LSVI(horizon=1, states=3, beta=0.3)
    agent = csrl.Agent(gymnasium.spaces.Discrete(3, start=1), 2, learner=learner)
    for state in [1, 2, 3] * 20:
        agent.observe(state, float(agent.act(state) == state % 2), terminated=True)
    assert [agent.policy()(state, step=0) for state in (1, 2, 3)] == [1, 0, 1]


def test_states_outside_a_planners_tables_are_refused():
    learner = csrl.LSVI(horizon=3, states=2)
    with pytest.raises(csrl.InputError, match="room for 2 states"):
        csrl.Agent(gymnasium.spaces.Discrete(3, start=1), 2, learner=learner)
    with pytest.raises(csrl.InputError, match="from 0 to 1"):
        csrl.Agent(0, 2, learner=learner).act(2)
    env = Shop(shown=lambda t: t)
    env.observation_space = lambda params: spaces.Box(0, 3, (), jnp.int32)
    with pytest.raises(csrl.InputError, match="the environment gave 2"):
        csrl.sweep(env, env_params=environment.EnvParams(3), learner=learner, episodes=1, **QUIET)


def test_an_environment_whose_prices_changed_is_refused(tmp_path):
    csrl.sweep(Shop(), learner=LINEAR_DQN, episodes=3, out=tmp_path, **QUIET)
    with pytest.raises(csrl.InputError, match="the environment's reward differs"):
        csrl.sweep(Shop((1.0, 2.0, 3.1)), learner=LINEAR_DQN, episodes=6, out=tmp_path, **QUIET)
    extended = csrl.sweep(Shop(), learner=LINEAR_DQN, episodes=6, out=tmp_path, **QUIET)
    assert extended.data["episode_return"].values.ravel().tolist() == [6] * 6


@struct.dataclass
class Counted:
    inner: environment.EnvState
    seen: jax.Array


class Counting(GymnaxWrapper):
    """Its reward is a running statistic: the number of steps that it has ever seen."""

    def reset(self, key, params=None):
        obs, state = self._env.reset(key, params)
        return obs, Counted(state, jnp.int32(0))

    def step(self, key, state, action, params=None):
        obs, inner, _, *rest = self._env.step(key, state.inner, action, params)
        return obs, Counted(inner, state.seen + 1), state.seen + 1.0, *rest


@pytest.mark.slow
@pytest.mark.parametrize("batch", [None, 1])
def test_a_wrappers_statistics_last_through_training_and_evaluation(batch):
    run = csrl.sweep(Counting(Shop()), learner=LINEAR_DQN, episodes=3, evaluate=2, batch=batch, **QUIET)
    assert run.data["episode_return"].values.ravel().tolist() == [1 + 2 + 3, 4 + 5 + 6, 7 + 8 + 9]
    assert run.data["evaluation"].item() == sum(range(10, 16)) / 2


@pytest.mark.slow
def test_a_million_small_rewards_add_up():
    env, learner = Shop((0.1,) * 3, 10**6), LINEAR_DQN.replace(train_every=10**5)
    run = csrl.sweep(env, learner=learner, shape_reward=lambda r: 3 * r, episodes=1, evaluate=1, **QUIET)
    found = [run.data[name].item() for name in ("episode_return", "shaped_return", "evaluation")]
    np.testing.assert_allclose(found, [1e5, 3e5, 1e5], rtol=1e-6)


@pytest.mark.slow
def test_a_nan_at_which_the_task_ends_stops_nothing(tmp_path):
    env = Shop(shown=lambda t: jnp.where(t == 3, jnp.nan, jnp.ones(1)))
    assert np.isfinite(csrl.sweep(env, learner=LINEAR_DQN, episodes=20, **QUIET).data["loss"][0, 0, -1]).all()

    agent, one, nan = csrl.Agent(np.ones(1), 2, learner=LINEAR_DQN), np.ones(1), np.full(1, np.nan)
    for _ in range(20):
        agent.act(one)
        with pytest.raises(csrl.InputError, match="not finite"):
            agent.observe(nan, 1.0, truncated=True)
        agent.observe(nan, 1.0, terminated=True)
    agent.save(tmp_path / "agent.npz")
    agent.load(tmp_path / "agent.npz")
    assert np.isfinite(agent.result().data["loss"][0, 0, -1]).all()


def test_the_replay_goes_on_from_stored_counters_near_their_limit():
    replay = Replay(Shapes(jax.ShapeDtypeStruct((), jnp.int32), 1, 2, None), 6, (1, 200), 1, 0.9)
    almost = (2**31 - 1) // 7 * 7 - 14
    store = replay.init()
    store = store._replace(
        ring=store.ring._replace(total=jnp.int32(almost)), heads=jnp.full(2, almost + 5, jnp.int32)
    )

    @jax.jit
    def add(store, i):
        no, shared = jnp.bool(False), jnp.array([True, i % 2 == 0])
        step = Transition(i, -i, jnp.int32(0), jnp.float32(0), i, no, no, shared, jnp.ones((2, 1), bool))
        store = replay.add(store, step, True)
        return store, replay.held(store), replay.sample(jax.random.key(i), store, 1).obs

    for i in range(30):
        store, held, drawn = add(store, jnp.int32(i))
        if i >= 6:
            assert held.tolist() == [6, 3]
            assert set((-drawn).ravel().tolist()) == {j for j in range(i - 5, i + 1) if j % 2 == 0}


def bandit(rewards, horizon=1, noise=0.0):
    return tabular.make(np.ones((1, 2, 1)), np.float32([rewards]), horizon=horizon, noise=noise)[0]


@pytest.mark.parametrize("learner", [csrl.LSVI(1, states=1), csrl.UCRL(1, horizon=1)])
def test_a_planner_is_refused_rewards_above_its_bound(learner, tmp_path):
    """It would take the first action, find that it pays more than any can, and never try the second."""
    with pytest.raises(csrl.InputError, match="max_reward is 1, but a step's expected reward reaches 5"):
        csrl.sweep(bandit([2, 5]), learner=learner, episodes=30, out=tmp_path, **QUIET)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_rewards_that_pass_the_bound_only_by_luck_or_before_shaping_are_learned():
    job = {"learner": csrl.LSVI(1, states=1), "shape_reward": lambda reward: reward / 5, **QUIET}
    assert csrl.sweep(bandit([0, 5], noise=1.0), episodes=30, **job).policy()(0, step=0) == 1


def test_rainbows_default_atoms_are_refused_returns_that_they_would_clip():
    total = 5 * (1 - 0.99**50) / 0.01
    with pytest.raises(csrl.InputError, match=f"random play run from 5 to {total:.3g}"):
        csrl.sweep(bandit([5, 5], horizon=50), learner=csrl.Rainbow(), episodes=1, **QUIET)


def own_network(activation):
    class Network(nn.Module):
        @nn.compact
        def __call__(self, obs):
            return nn.Dense(2)(activation(nn.Dense(4)(jnp.float32(obs)[:, None])))

    return {"learner": LINEAR_DQN.replace(hidden=(64, 64), network=Network())}


@struct.dataclass
class WithCritic(QLearning):
    network: nn.Module = struct.field(pytree_node=False, default=nn.GRUCell(2))  # it takes two arguments


@pytest.mark.slow
def test_a_learner_of_your_own_may_hold_any_network(tmp_path):
    result = csrl.sweep(bandit([0, 1]), learner=WithCritic(1), episodes=2, out=tmp_path, **QUIET)
    assert result.data.sizes["episode"] == 2


def own_features(weight, value=1.0):
    learner = csrl.LSVI(1, lambda obs, action: jnp.array([1.0, weight * action]), states=1)
    return {"learner": learner, "policy_value": lambda policy: value * policy(jnp.int32(0), 0)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "first", "changes"),
    [
        (own_network, nn.relu, {"learner.network": (nn.tanh,)}),
        (own_features, 1.0, {"learner.features": (0.5,), "policy_value": (1.0, 2.0)}),
    ],
)
def test_a_sweep_does_not_go_on_with_other_code(make, first, changes, tmp_path):
    env, job = bandit([0, 1]), {"out": tmp_path, **QUIET}
    csrl.sweep(env, episodes=2, **make(first), **job)
    for name, arguments in changes.items():
        with pytest.raises(csrl.InputError, match=f"`{name}` gives other values"):
            csrl.sweep(env, episodes=3, **make(*arguments), **job)
    assert csrl.sweep(env, episodes=3, **make(first), **job).data.sizes["episode"] == 3
