"""The toy problems, learners and helpers that several test modules share."""

import warnings
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces

import csrl_jax as csrl
from csrl_jax.base.masks import masked_argmax, pack
from csrl_jax.learners import Learner, Shapes, Traits
from csrl_jax.learners.auto.replay import SharedBatch
from csrl_jax.learners.auto.scales import ValueScale
from csrl_jax.learners.planning import ModelView
from csrl_jax.learners.protocol import Choice, Report
from csrl_jax.learners.replay import Replay
from csrl_jax.selection.protocol import empty_tally

S, A, LIMIT, GAMMA, RANGE = 7, 4, 6, 0.5, (-2.0, 10.0)
_rng = np.random.default_rng(3)
NEXT = _rng.integers(S, size=(S, A))
REWARD = _rng.integers(-2, 9, size=(S, A)) / 4
Q0 = _rng.permutation(S * A).reshape(S, A) / 8
WIDE = (_rng.random((S, A)) < 0.6) | np.eye(A, dtype=bool)[np.arange(S) % A]
MASKS = {
    "wide": WIDE,
    "narrow": WIDE & (np.arange(A) >= np.arange(S)[:, None] % A),
    "single": np.eye(A, dtype=bool)[np.arange(S) % A],
    "other": np.arange(A) % 2 != np.arange(S)[:, None] % 2,
}
RULES = csrl.restrictions(
    {name: lambda s, table=table: jnp.asarray(table)[s] for name, table in MASKS.items()}
    | {"single": csrl.top_actions(lambda s: jnp.asarray(MASKS["single"], float)[s])}
)


@struct.dataclass
class Place(environment.EnvState):
    at: int


class Maze(environment.Environment):
    """Deterministic. It ends in its last state, or is truncated."""

    default_params = environment.EnvParams(LIMIT)

    def reset_env(self, key, params):
        return jnp.int32(0), Place(0, 0)

    def step_env(self, key, state, action, params):
        at = jnp.asarray(NEXT)[state.at, action]
        return at, Place(state.time + 1, at), jnp.asarray(REWARD)[state.at, action], at == S - 1, {}

    def action_space(self, params):
        return spaces.Discrete(A)


@struct.dataclass
class Probe(Learner):
    """A learner with no randomness: its values move toward the rewards with each update it gets.

    Its loss turns NaN, which stops the seed, if it is ever given a forbidden action to train on.
    """

    rate: float = 0.125
    traits = Traits(train_every=5)

    def memory(self, shapes):
        return Watched(shapes, 40, (1, 8), 4, GAMMA)

    def init(self, key, shapes, unrestricted):
        return jnp.asarray(Q0, jnp.float32)

    def greedy(self, q, obs, allowed):
        return masked_argmax(q[obs], allowed)

    def act(self, key, q, obs, allowed):
        action = self.greedy(q, obs, allowed)
        return Choice(action, q[obs, action], GAMMA * q[obs, action])

    def update(self, key, q, all_allowed):
        return q + self.rate * (REWARD - q), Report(jnp.where(all_allowed, 1.0, jnp.nan), q.mean())


class Watched(Replay):
    def sample(self, key, store, k):
        batch = super().sample(key, store, k)
        return jax.vmap(self.shapes.allowed)(batch.obs[0])[jnp.arange(8), k, batch.action[0]].all()


def quiet_sweep(rules=RULES, **arguments):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*outside return_range")
        defaults = {"methods": ["csrl"], "return_range": rules and RANGE, "progress": False}
        return csrl.sweep(Maze(), rules, **(defaults | arguments))


DQN = csrl.DoubleDQN(
    hidden=(8,), batch_size=4, replay_size=50, warmup=8, train_every=7, updates=2, epsilon_decay=0.99
)
JOB = {"learner": DQN, "episodes": 60, "seeds": 2, "elimination": csrl.Elimination(patience=5)}


LINEAR_DQN = csrl.DoubleDQN(hidden=(), batch_size=8, replay_size=64, warmup=8, train_every=2, updates=1)
QUIET = {"seeds": 1, "progress": False}


class Shop(environment.Environment):
    """Step t pays `prices[t % 3]`. The observation is `shown(t)`, and the task ends after `length` steps."""

    default_params = environment.EnvParams(2**30)

    def __init__(self, prices=(1.0, 2.0, 3.0), length=3, shown=lambda t: jnp.ones(1)):
        self.prices, self._length, self._shown = np.float32(prices), length, shown

    def reset_env(self, key, params):
        return self._shown(jnp.int32(0)), environment.EnvState(jnp.int32(0))

    def step_env(self, key, state, action, params):
        time, price = state.time + 1, jnp.asarray(self.prices)[state.time % 3]
        return self._shown(time), environment.EnvState(time), price, time >= self._length, {}

    def action_space(self, params):
        return spaces.Discrete(2)


def tally_of(returns, return_range=(0.0, 10.0)):
    tally = empty_tally(len(returns), jnp.array(return_range))
    for k, values in enumerate(returns):
        for value in values:
            tally = tally.add(k, jnp.float32(value))
    return tally


def view_of(counts, allowed, k):
    """What a planner's `update` takes, under the masks `allowed: bool[K, S, A]`."""
    return ModelView(SimpleNamespace(masks=lambda _, k: jnp.asarray(allowed)[k]), counts, k)


def auto_example(learner, inputs, actions, heads, seed=0):
    """`AutoDQN`'s state in mid-training, and a burst for it."""
    rng, shape = np.random.default_rng(seed), (learner.updates, learner.batch_size)
    shapes = Shapes(jax.ShapeDtypeStruct((inputs,), jnp.float32), actions, heads, None)
    blank = jax.eval_shape(lambda: learner.init(jax.random.key(0), shapes, jnp.bool(True)))
    state = jax.tree.map(lambda x: (0.3 * rng.normal(size=x.shape)).astype(x.dtype), blank)
    trained = state.network._replace(
        square=jax.tree.map(np.square, state.network.square), updates=np.int32(5)
    )
    posterior = state.posterior._replace(
        trust=np.float32(0.5), errors=np.eye(2, dtype=np.float32), updates=np.int32(99)
    )
    state = state._replace(
        network=trained, values=ValueScale(np.float32(3), np.float32(2)), posterior=posterior
    )
    memory = learner.replace(replay_size=100).memory(shapes)
    held = jax.eval_shape(lambda: memory.sample(jax.random.key(0), memory.init(), jnp.ones(heads, bool))).held
    held = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), held)
    obs, next_obs = rng.normal(size=(2, *shape, inputs)).astype(np.float32)
    reward, discount = rng.normal(size=shape).astype(np.float32), np.float32(0.9 * (rng.random(shape) < 0.8))
    masks = np.asarray(pack(rng.random((*shape, heads, actions)) < 0.5))
    taken, trains = rng.integers(actions, size=shape, dtype=np.int32), rng.random((*shape, heads)) < 0.7
    return state, SharedBatch(
        obs,
        next_obs,
        taken,
        reward,
        discount,
        trains,
        masks,
        held.replace(inputs=state.inputs, largest_reward=np.float32(1)),
    )
