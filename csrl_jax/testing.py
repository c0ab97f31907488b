"""Contract tests for a learner or a selector of your own. Each raises `AssertionError` with the cause."""

import tempfile
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from csrl_jax.base import contexts
from csrl_jax.base.control import first
from csrl_jax.base.errors import SweepWarning
from csrl_jax.learners import Learner
from csrl_jax.learners.protocol import actor_of, blank_report, is_shared
from csrl_jax.loop.adapters import adapted
from csrl_jax.loop.algorithm import Algorithm
from csrl_jax.loop.methods import Method, defaults, fill, make_settings
from csrl_jax.loop.problem import Problem
from csrl_jax.loop.simulator import Simulator
from csrl_jax.rules.rule import top_actions
from csrl_jax.rules.sets import restrictions
from csrl_jax.runner.sweep import sweep
from csrl_jax.selection.protocol import Selector, Situation, choose, empty_tally, with_defaults
from envs_jax import tabular

__all__ = ["check_learner", "check_selector"]

STATES, ACTIONS, HORIZON = 4, 3, 5
_EPISODES = 60


def _require(condition: Any, message: str) -> None:
    if not np.all(condition):
        raise AssertionError(message)


def _types(tree: Any) -> Any:
    return jax.tree.map(lambda x: (jnp.shape(x), jnp.result_type(x).kind), tree)


def _traced(settings: Any) -> Any:
    leaves = jax.tree.leaves(settings)
    _require(all(leaf is not settings for leaf in leaves), "It must be a flax.struct.dataclass.")
    settings.check()
    return jax.tree.map(jnp.float32, settings)


def _ring() -> tuple[Any, Any]:
    """Action a moves a states on, and a higher action pays more."""
    moves = np.eye(STATES)[(np.arange(STATES)[:, None] + np.arange(ACTIONS)) % STATES]
    return tabular.make(moves, np.tile(np.linspace(0, 1, ACTIONS), (STATES, 1)), horizon=HORIZON)


@contexts.true_float32()
def check_learner(learner: Learner, env: Any = None, env_params: Any = None) -> None:
    """Check that a learner keeps to its protocol, on the CPU's path and on the accelerator's.

    It must keep the shapes of its state, take only allowed actions, stay finite, leave its state alone
    when no update is due, and go on from a checkpoint with the same numbers.

    Args:
        learner: an instance. Give it a short warm-up, since each run has only 60 episodes.
        env: a gymnax environment that suits it. The default has 4 numbered states, 3 actions and 5 steps.
        env_params: by default the environment's own.
    """
    if env is None:
        env, env_params = _ring()
    problem = Problem(*adapted(env, env_params))
    actions, _ = np.arange(problem.num_actions), _traced(learner)
    rules = restrictions(late=lambda _: actions > 0, first=top_actions(lambda _: -jnp.asarray(actions)))
    settings = make_settings(fill(Method(learner=learner), defaults()), 0, None)
    problem = problem.seen_by(learner)
    _check_methods(Simulator(Algorithm(jax.device_put(settings), problem, rules, problem.shapes(rules)), 1))

    def run(episodes: int, **options: Any) -> np.ndarray:
        given = {"env_params": env_params, "learner": learner, "methods": ["csrl"], "progress": False}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SweepWarning)
            result = sweep(env, rules, episodes=episodes, seeds=1, **given, **options)
        return result.data["episode_return"].values

    with tempfile.TemporaryDirectory() as out:
        run(_EPISODES // 2, out=out)
        _require(run(_EPISODES, out=out) == run(_EPISODES), "A resumed run differs from an unbroken one.")
    run(_EPISODES, batch=1, parallel=2)


def _check_methods(loop: Simulator) -> None:
    algorithm, key, k = loop.algorithm, jax.random.key(0), jnp.int32(0)
    learner, state = algorithm.learner, jax.jit(loop.init)()
    member = first(state.learners.states)
    actor = actor_of(learner, state.learners.states, k)
    given = state.slots.episodes, state.slots.worlds, state.store, k, jnp.ones(1, bool)
    store = jax.jit(lambda: loop.step(loop.policy(state), *given)[-1])()

    whose = state.bandit.active if is_shared(learner) else k

    def update(due: Any) -> Any:
        return learner.update_if(due, key, member, algorithm.memory.sample(key, store, whose))

    updated, report = jax.eval_shape(
        lambda: learner.update(key, member, algorithm.memory.sample(key, store, whose))
    )
    _require(
        _types(updated) == _types(member),
        f"`update` turns the state {_types(member)} into {_types(updated)}.",
    )
    _require(
        _types(report) == _types(blank_report(learner, algorithm.shapes)),
        f"`update` reports {_types(report)}, and not {_types(blank_report(learner, algorithm.shapes))}.",
    )
    unchanged = jax.tree.map(np.array_equal, jax.jit(update)(False)[0], member)
    _require(jax.tree.leaves(unchanged), "`update_if` changes the state when no update is due.")

    rng, obs = np.random.default_rng(0), algorithm.problem.perceive(first(state.slots.worlds.seen.obs))
    size, now = algorithm.problem.num_actions, learner.at_step(actor, k)
    masks = (rng.random((64, size)) < 0.3) | np.eye(size, dtype=bool)[rng.integers(size, size=64)]

    def decide(key: Any, allowed: Any) -> dict[str, Any]:
        return {
            "act": learner.act(key, now, obs, allowed).action,
            "greedy": learner.greedy(now, obs, allowed),
        }

    for method, taken in jax.jit(jax.vmap(decide))(jax.random.split(key, len(masks)), masks).items():
        _require((np.arange(size) == taken[:, None]) <= masks, f"`{method}` took a forbidden action.")
        _require((taken >= 0) & (taken < size), f"`{method}` took an action that does not exist.")


def check_selector(selector: Selector) -> None:
    """Check that a selector keeps to its protocol, under `jit` and `vmap`.

    It must keep the shapes of its state, give one score per learner that is never NaN, and come to
    favour the best of three learners whose mean returns are 0.1, 0.9 and 0.5.
    """
    selector, size = with_defaults(_traced(selector)), 3
    start = selector.init(size), empty_tally(size, jnp.array([0.0, 1.0])), jnp.zeros(size)

    def episode(carry: Any, key: Any) -> Any:
        (state, tally, recent), active, keys = carry, jnp.ones(size, bool), jax.random.split(key)
        state = selector.prepare(state, Situation(active, recent, True, False, False))
        scores = selector.scores(state, tally)
        _require(
            jnp.shape(scores) == (size,), f"`scores` must have shape ({size},), not {jnp.shape(scores)}."
        )
        draw = selector.draw(keys[0], state, choose(keys[0], scores=scores, tally=tally, active=active))
        value = jnp.array([0.1, 0.9, 0.5])[draw.arm] + jax.random.uniform(keys[1], minval=-0.1, maxval=0.1)
        tally = tally.add(draw.arm, value)
        after, recent = selector.credit(state, tally, recent, draw, value)
        _require(_types(after) == _types(state), f"`observe` turns {_types(state)} into {_types(after)}.")
        return (after, tally, recent), (draw.arm, jnp.isnan(scores).any() & (carry[1].uses > 0).all())

    keys = jax.random.split(jax.random.key(0), (4, 600))
    chosen, is_nan = jax.jit(jax.vmap(lambda keys: jax.lax.scan(episode, start, keys)[1]))(keys)
    _require(~is_nan, "`scores` gave a NaN after every learner had acted.")
    _require(np.bincount(np.ravel(chosen)).argmax() == 1, "The best learner did not get the most episodes.")
