"""Sampling states under each rule, for the checks that come before training."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from csrl_jax.base import contexts, trees
from csrl_jax.base.control import select
from csrl_jax.base.errors import InputError
from csrl_jax.base.keys import Stream, stream_key
from csrl_jax.base.masks import with_fallback
from csrl_jax.base.user_code import explained
from csrl_jax.loop.adapters import adapted, with_legal
from csrl_jax.loop.problem import WRAPPER_ADVICE, Problem
from csrl_jax.rules.check import Finding, Samples, examine, show
from csrl_jax.rules.rule import View
from csrl_jax.rules.sets import NAN_ADVICE, Restrictions

_MOST_STEPS, _FEWEST_STEPS, _ALL_STEPS = 500, 100, 10_000
"""Steps per rule. Every rule is evaluated at each, so a large set shares `_ALL_STEPS` among its rules."""
_SAMPLE_BYTES = 2**28


def _steps_per_rule(problem: Problem, size: int) -> int:
    arrays = jax.tree.leaves((problem.spec[0], problem.spec, problem.spec, problem.spec))
    sample_bytes = sum(x.size * x.dtype.itemsize for x in arrays) + size * problem.num_actions
    wanted = min(_MOST_STEPS, max(_FEWEST_STEPS, _ALL_STEPS // size))
    return max(1, min(wanted, _SAMPLE_BYTES // (size * sample_bytes)))


def sample(problem: Problem, restrictions: Restrictions) -> Samples:
    """Follow a random policy inside each restriction in turn."""
    size, num_actions, reads = len(restrictions), problem.num_actions, restrictions.reads
    steps = _steps_per_rule(problem, size)
    owner, place = np.divmod(np.arange(size * steps, dtype=np.int32), steps)
    chance = np.random.default_rng(0).random(len(owner), np.float32)

    def masks_at(view: View) -> tuple[Array, Array, Array]:
        with explained("A rule"):
            written, hard, leaked = restrictions.unguarded(view, num_actions)
        return written, hard, jnp.bool(False) if leaked is None else leaked

    def arrive(view: View) -> tuple[Any, ...]:
        """Unless they read `info`, rules wait until resets and steps have joined, and are compiled once."""
        return view.obs, view.state, masks_at(view) if "info" in reads else None

    def step(carry: tuple[Any, Array], row: Any) -> tuple[tuple[Any, Array], Any]:
        k, first, draw, count, replayed, move = row
        reset_key, step_key = jax.random.split(stream_key(jnp.uint32(0), Stream.AUDIT, count))
        restart = carry[1] | first | replayed
        obs, state, masks = lax.cond(restart, lambda: arrive(problem.reset(reset_key)), lambda: carry[0])
        written, hard, leaked = masks or masks_at(View(obs, state))
        allowed = with_fallback(lax.dynamic_index_in_dim(written, k), hard)[0][0]
        action = jnp.argmax(jnp.cumsum(allowed) > draw * allowed.sum()).astype(jnp.int32)
        move = select(replayed, move, (state, action))
        outcome = problem.step(step_key, *move)
        answers = {"first observation": obs, "observation": outcome.view.obs, "reward": outcome.reward}
        answers |= {"termination": outcome.terminated, "last step": outcome.last}
        after = View(*(x if name in reads else None for name, x in outcome.view._asdict().items()))
        same = []
        if problem.wrapped:
            final = outcome.view.info["final_observation"]
            same = jax.tree.leaves(
                jax.tree.map(partial(jnp.allclose, equal_nan=True), final, outcome.view.obs)
            )
        samples = Samples(obs, None, written, hard, after, outcome.reward, move)
        return (arrive(outcome.view), outcome.last), (samples, leaked, same, answers)

    @contexts.true_float32()
    def walk(*columns: Array) -> Any:
        masks = tuple(jnp.zeros(shape, bool) for shape in ((size, num_actions), (num_actions,), ()))
        blank = *jax.tree.map(jnp.zeros_like, problem.spec), masks if "info" in reads else None
        return lax.scan(step, (blank, jnp.bool(True)), columns)[1]

    options = contexts.compiler_options()
    compiled, counts = jax.jit(walk, compiler_options=options), np.arange(len(owner), dtype=np.int32)

    def run(moves: Any, replayed: bool) -> Any:
        """One program serves both, since compiling an environment can take seconds."""
        columns = owner, place == 0, chance, counts, np.full(len(owner), replayed)
        return jax.device_get(compiled(*columns, jax.tree.map(lambda x: x[counts % len(x)], moves)))

    def replay(moves: Any) -> dict[str, Any]:
        return jax.tree.map(lambda x: x[: len(moves[1])], run(moves, True)[-1])

    specs = problem.spec[1], jax.ShapeDtypeStruct((), jnp.int32)
    nothing = jax.tree.map(lambda x: (jnp if trees.is_key(x) else np).zeros((1, *x.shape), x.dtype), specs)
    samples, leaked, same, _ = run(nothing, False)
    samples = samples._replace(replay=replay)
    if not np.all(same):
        raise InputError(WRAPPER_ADVICE)
    if leaked.any():
        shown = show(jax.tree.map(lambda x: x[np.argmax(leaked)], samples.obs))
        raise InputError(
            f"A NaN let an action through the hard mask at the observation {shown}. {NAN_ADVICE}"
        )
    return samples._replace(owner=owner)


def check_numbered(samples: Samples, learners: Iterable[Any]) -> None:
    """Refuse sampled states that lie outside a planner's tables, where they would be taken for others."""
    for size in filter(None, (learner.traits.states for learner in learners)):
        if isinstance(obs := samples.obs, np.ndarray) and (outside := obs[(obs < 0) | (obs >= size)]).size:
            raise InputError(
                f"The learner has states from 0 to {size - 1}, but the environment gave {outside[0]}."
            )


def check_rules(env: Any, rules: Restrictions, env_params: Any = None) -> list[Finding]:
    """Report rules that are duplicates, never bind, or allow nothing on their own trajectory.

    States come from a random policy inside each rule. `sweep` runs this check, and warns.
    """
    problem = Problem(*adapted(env, env_params))
    rules = with_legal(rules, problem.env)
    return examine(rules, sample(problem, rules))[1]
