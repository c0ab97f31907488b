"""Evaluating a policy whose moves are deterministic, in time logarithmic in the number of steps."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from csrl_jax.base import xla


class Chain(NamedTuple):
    """What some number of steps brings from each of S states.

    Attributes:
        reward: `float[S]`, the expected sum of rewards.
        leave: `float[S]`, the probability that the episode ends on the way. It is kept instead of
            its complement, which float32 would round badly near 1.
        successor: `int[S]`, the state reached if it does not.
    """

    reward: Array
    leave: Array
    successor: Array

    def then(self, other: "Chain") -> "Chain":
        """These steps, followed by `other`'s."""
        reward, leave, successor = (x.at[self.successor].get(mode="promise_in_bounds") for x in other)
        stay = 1 - self.leave
        return Chain(self.reward + stay * reward, self.leave + stay * leave, successor)

    def repeat(self, times: int) -> "Chain":
        """These steps `times` times over, by repeated doubling."""
        digits = times.bit_length()

        def next_digit(done: Array, total: Chain) -> Chain:
            doubled = total.then(total)
            if times.bit_count() == 1:
                return doubled
            return lax.cond((times >> (digits - 1 - done)) & 1, self.then, lambda chain: chain, doubled)

        def looped(total: Chain) -> Chain:
            return lax.fori_loop(1, digits, next_digit, total)

        return xla.by_platform(self, cpu=looped, accelerator=_unrolled(times))


def _unrolled(times: int) -> Callable[[Chain], Chain]:
    """`Chain.repeat` in one kernel per product. A loop would launch five more, to count, index and copy."""

    @custom_vmap
    def repeat(step: Chain) -> Chain:
        total = step
        for digit in f"{times:b}"[1:]:
            total = xla.barrier(total.then(total))
            total = xla.barrier(step.then(total)) if digit == "1" else total
        return total

    @repeat.def_vmap
    def as_one_chain(count: int, _: object, steps: Chain) -> tuple[Chain, Chain]:
        """A batch of chains is one chain, on all their states."""
        size = steps.reward.shape[-1]
        steps = Chain(*(jnp.broadcast_to(x, (count, size)) for x in steps))
        first = size * jnp.arange(count, dtype=steps.successor.dtype)[:, None]
        total = repeat(Chain(*(x.ravel() for x in steps._replace(successor=steps.successor + first))))
        reward, leave, successor = (x.reshape(count, size) for x in total)
        return Chain(reward, leave, successor - first), Chain._make([True] * 3)

    return repeat
