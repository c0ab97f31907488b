"""The real selectors and the real elimination, on returns that were drawn in advance."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from csrl_jax.elimination import Elimination
from csrl_jax.selection.balancing import RegretBalancing
from csrl_jax.selection.protocol import Draw, Offer, Selector, Situation, Tally, choose, empty_tally
from csrl_jax.selection.randomised import Randomised
from csrl_jax.selection.ucb import UCB, AdaptiveUCB, SlidingWindowUCB


class Contender(NamedTuple):
    """A selector, and whether its learners are planners, which cannot be led, or `AutoDQN`'s heads."""

    selector: Any
    plans: bool = False
    consults: bool = False


SELECTORS = {
    type(selector).__name__: Contender(selector)
    for selector in (UCB(), AdaptiveUCB(), SlidingWindowUCB(), RegretBalancing(), Randomised())
} | {
    "Randomised, planners": Contender(Randomised(), plans=True),
    "Randomised, AutoDQN": Contender(Randomised(), consults=True),
}


class Runs(NamedTuple):
    """What a result stores: `[R, E]`, `[R, E]`, `[R, K]`, and under random draws `[R, E, K]`."""

    chosen: np.ndarray
    returns: np.ndarray
    dropped_at: np.ndarray
    probability: np.ndarray | None = None


def _run(selector: Selector, plans: bool, consults: bool, drops: Array, key: Array, offers: Array) -> Any:
    """One run on `offers: float[waves, N, K]`. A wave's N episodes all start before any of them ends.

    Learner 0 is `U`, and with `drops` all count as converged. `Randomised` always drops by its own test.
    Led, `U` earns what its guide would, and is recorded as learner K.
    """
    size = offers.shape[-1]
    learners, chances = jnp.arange(size), jax.random.uniform(key, offers.shape[:2])
    looser = (learners[:, None] == 0) & (learners > 0)

    def count(carry: Any, episode: tuple[Draw, Array]) -> tuple[Any, None]:
        (state, tally, recent, dropped_at), (draw, value) = carry, episode
        k, active = draw.arm % size, dropped_at == 0
        tally = tally.add(k, value)
        state, recent = selector.credit(state, tally, recent, draw, value)
        if (drop := selector.beaten(state)) is None:
            drop = drops & Elimination().drops(
                k, streak=tally.uses[k], tally=tally, active=active, looser=looser
            )
        dropped_at = jnp.where(drop & active & (learners == k) & (k > 0), tally.uses.sum(), dropped_at)
        return (state, tally, recent, dropped_at), None

    def wave(carry: Any, given: tuple[Array, Array]) -> tuple[Any, tuple[Draw, Array]]:
        state, tally, recent, dropped_at = carry
        state = selector.prepare(state, Situation(dropped_at == 0, recent, True, not plans, plans, consults))

        def start(tally: Tally, given: tuple[Array, Array]) -> tuple[Tally, tuple[Draw, Array]]:
            """Random numbers are slow, so `choose` always gets one key, and the others are drawn ahead."""
            returns, chance = given
            if isinstance(selector, Randomised):
                reached = jnp.cumsum(state.offer.probabilities)
                draw = Draw(jnp.argmax(reached > chance * reached[-1]), state.offer)
                earns = jnp.where(draw.arm == size, state.offer.guide, draw.arm)
            else:
                earns = choose(key, scores=selector.scores(state, tally), tally=tally, active=dropped_at == 0)
                draw = Draw(earns)
            return tally.start(draw.arm % size), (draw, returns[earns])

        tally, episodes = jax.lax.scan(start, tally, given)
        return jax.lax.scan(count, (state, tally, recent, dropped_at), episodes)[0], episodes

    tally = empty_tally(size, jnp.array([-jnp.inf, jnp.inf]))
    first = selector.init(size), tally, jnp.zeros(size), jnp.zeros(size, jnp.int32)
    (*_, dropped_at), episodes = jax.lax.scan(wave, first, (offers, chances))
    (arms, offer), returns = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), episodes)
    return jnp.int8(arms), returns, dropped_at, offer and jax.vmap(Offer.by_learner)(offer)


_runs = jax.jit(jax.vmap(_run, in_axes=(None, None, None, None, 0, 2)), static_argnums=(1, 2))


def simulate(contender: Contender, offers: np.ndarray, *, drops: bool, seed: int) -> Runs:
    """Independent runs, given what each learner would earn: `offers: float[waves, N, R, K]`."""
    selector, plans, consults = contender
    if isinstance(selector, SlidingWindowUCB):  # a window longer than the run only costs time
        selector = dataclasses.replace(selector, window=min(selector.window, offers[..., 0, 0].size))
    keys = jax.random.split(jax.random.key(seed), offers.shape[2])
    return Runs(*jax.device_get(_runs(selector, plans, consults, drops, keys, offers.astype(np.float32))))
