"""A learned greedy policy, with its restriction and scaling."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from csrl_jax.base import contexts, trees
from csrl_jax.base.columns import Columns
from csrl_jax.base.errors import InputError
from csrl_jax.base.inputs import trace_mask
from csrl_jax.base.masks import with_fallback
from csrl_jax.learners.protocol import Learner
from csrl_jax.policy import export
from csrl_jax.rules.rule import View
from csrl_jax.rules.sets import Restrictions


@dataclass(frozen=True, eq=False)
class Policy:
    """Call it with a raw observation, and `state` or `info` if its rules read them.

    A policy that depends on the step of the episode, as LSVI's does, also needs `step`, from 0.

    Attributes:
        restrictions: a set of one, with the hard mask.
        example: the shapes and types of what its rules read.
        first_action: the action that a mask's first entry stands for.
        columns: the names of the observation's entries, if they are known.
        labels: the actions' labels, if they have any.
    """

    learner: Learner
    learner_state: Any
    restrictions: Restrictions
    num_actions: int
    scale_observation: Callable[[Any], Any] | None
    example: View
    first_action: int = 0
    columns: Columns | None = None
    labels: tuple[Any, ...] | None = None

    @property
    def restriction(self) -> str:
        """The name of the restriction that it obeys."""
        return self.restrictions.names[0]

    def __call__(
        self, obs: Any, *, state: Any = None, info: Any = None, mask: Any = None, step: Any = None
    ) -> int:
        """The action at one observation. `mask: bool[A]` is a hard mask for this call.

        Raises `InputError` if no action is legal. Inside `jit` or `vmap`, use `decide`.
        """
        return self._portable(obs, state=state, info=info, mask=mask, step=step)

    @contexts.true_float32()
    def decide(
        self, obs: Any, *, state: Any = None, info: Any = None, mask: Any = None, step: Any = None
    ) -> tuple[Array, Array]:
        """`(action, ok)`, as a pure function for `jit` and `vmap`.

        `ok` is false if no action is legal, the observation is not finite, a NaN let an action
        through the hard mask, or a traced `mask` holds anything but zeros and ones. The action is
        then the lowest `int32`. A mask that can be seen to be wrong raises `InputError`.
        """
        return self._choose(
            obs, *self.restrictions.written(View(obs, state, info), self.num_actions), mask, step
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one `.npz` file that runs without this package, Flax or the rules' code."""
        self._portable.save(path)

    def _choose(self, obs: Any, written: Array, hard: Array, mask: Any, step: Any) -> tuple[Array, Array]:
        seen = obs if self.scale_observation is None else self.scale_observation(obs)
        hard = hard if mask is None else hard & trace_mask(mask, self.num_actions)
        now = self.learner.at_step(self.learner_state, step)
        action = self.learner.greedy(now, seen, with_fallback(written, hard)[0][0])
        ok = hard.any() & trees.is_finite(seen)
        return jnp.where(ok, action + self.first_action, export.NO_ACTION).astype(jnp.int32), ok

    @cached_property
    def _info_is_optional(self) -> bool:
        """Whether the rules read `info`, and have `at_reset` rules for when there is none."""
        if "info" not in self.restrictions.reads:
            return False
        try:
            without = self.example._replace(info=None)
            jax.eval_shape(lambda view: self.restrictions.written(view, self.num_actions), without)
        except InputError:
            return False
        return True

    @cached_property
    def _portable(self) -> export.PortablePolicy:
        @contexts.true_float32()
        def decide(obs: Any, state: Any, info: Any, has_info: Array, mask: Array, step: Array) -> Any:
            masks = self.restrictions.written(View(obs, state, info), self.num_actions)
            if self._info_is_optional:
                first = self.restrictions.written(View(obs, state), self.num_actions)
                masks = jnp.where(has_info, masks[0], first[0]), jnp.where(has_info, masks[1], first[1])
            return self._choose(obs, *masks, mask, step)

        specs = self.example._asdict() | {
            "has_info": jax.ShapeDtypeStruct((), bool),
            "mask": jax.ShapeDtypeStruct((self.num_actions,), bool),
            "step": jax.ShapeDtypeStruct((), jnp.int32),
        }
        return export.PortablePolicy(self.restriction, self.num_actions, *export.flatten(decide, specs))
