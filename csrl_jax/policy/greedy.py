"""A learned greedy policy, with its restriction and scaling."""

import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax import Array
from jax.typing import ArrayLike

from csrl_jax.base import contexts, trees
from csrl_jax.base.columns import Columns
from csrl_jax.base.errors import InputError
from csrl_jax.base.inputs import fields_of
from csrl_jax.base.masks import with_fallback
from csrl_jax.learners.protocol import Learner, Traits, consulted
from csrl_jax.policy import export, privacy
from csrl_jax.rules.layouts import agreed
from csrl_jax.rules.rule import View
from csrl_jax.rules.sets import Restrictions


@dataclass(frozen=True, eq=False)
class Policy:
    """Call it with a raw observation, and `state` or `info` if its rules read them.

    What has names is matched by them. A policy that depends on the step of the episode, as LSVI's does,
    also needs `step`, from 0.

    Attributes:
        restrictions: a set of one, with the hard mask.
        example: the shapes and types of what its rules read.
        first_action: the action that a mask's first entry stands for.
        columns: the names of the observation's entries; by default those that its rules know, if any.
            With no scaling, the learner is shown the missing values of the optional ones, as NaN.
        labels: the actions' labels; by default those that its rules know, if any.
        evidence: the run's restrictions, if the learner consults them.
    """

    learner: Learner
    learner_state: Any
    restrictions: Restrictions
    num_actions: int
    scale_observation: Callable[[Any], Any] | None
    example: View
    first_action: int = 0
    columns: Columns | None = None
    labels: tuple[Hashable, ...] | None = None
    evidence: Restrictions | None = None

    def __post_init__(self) -> None:
        rules = self.restrictions.bound(self.columns, self.labels)
        known, columns = agreed(rules.layouts), self.columns
        if known.columns and not isinstance(columns, Columns):
            columns = Columns(known.columns, known.columns.categories, self._filled_in(known.columns))
        for name, value in (("restrictions", rules), ("columns", columns), ("labels", known.labels or None)):
            object.__setattr__(self, name, value)

    def _filled_in(self, columns: Columns) -> list[str]:
        """The columns whose missing values the scaling replaces, so that the learner never sees them."""
        if self.scale_observation is None:
            return []
        fields, scale = fields_of({"obs": self.example.obs}, columns), self.scale_observation

        def count_nans(place: Array) -> Array:
            """In the scaled observation, if only this column is missing."""
            leaves = [jnp.zeros(field.shape, field.dtype) for field in fields]
            for i, field in enumerate(fields):
                if field.columns and jnp.issubdtype(field.dtype, jnp.floating):
                    here = place == np.reshape([columns.index(name) for name in field.columns], field.shape)
                    leaves[i] = jnp.where(here, jnp.nan, leaves[i])
            seen = scale(jax.tree.unflatten(jax.tree.structure(self.example.obs), leaves))
            return jnp.sum(jnp.stack([jnp.isnan(x).sum() for x in jax.tree.leaves(seen)]))

        floats = {name for f in fields if jnp.issubdtype(f.dtype, jnp.floating) for name in f.columns or ()}
        usual, *counts = jax.jit(lambda: jax.lax.map(count_nans, np.arange(-1, len(columns))))().tolist()
        return [
            name for name, count in zip(columns, counts, strict=True) if count <= usual and name in floats
        ]

    @property
    def actions(self) -> tuple[Hashable, ...]:
        """The actions' labels, in the order of a mask. Without labels, these are the actions' numbers."""
        return self.labels or tuple(range(self.first_action, self.first_action + self.num_actions))

    @property
    def restriction(self) -> str:
        """The name of the restriction that it obeys."""
        return self.restrictions.names[0]

    def __call__(
        self,
        obs: object,
        *,
        state: object = None,
        info: object = None,
        mask: object = None,
        step: ArrayLike | None = None,
    ) -> int:
        """The action at one observation. `mask: bool[A]` is a hard mask for this call.

        Raises `InputError` if no action is legal. Inside `jit` or `vmap`, use `decide`.
        """
        return self._portable(obs, state=state, info=info, mask=mask, step=step)

    def decide(
        self,
        obs: object,
        *,
        state: object = None,
        info: object = None,
        mask: object = None,
        step: ArrayLike | None = None,
    ) -> tuple[Array, Array]:
        """`(action, ok)`, as a pure function for `jit` and `vmap`.

        Where a call would refuse a number, or find no legal action, `ok` is false and the action is the
        lowest `int32`. What can be seen to be wrong while tracing, such as a name, a word, a shape or a
        constant `mask`, raises `InputError`.
        """
        return self._portable.decide(obs, state=state, info=info, mask=mask, step=step)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one `.npz` file that runs without this package, Flax or the rules' code."""
        self._portable.save(path)

    def _is_valid(self, obs: ArrayTree, seen: Any) -> Array:
        """Whether the columns accept `obs`, and the learner can act on what it has `seen` of it."""
        fields, leaves = fields_of({"obs": self.example.obs}, self.columns), jax.tree.leaves(obs)
        valid = jnp.bool(True)
        for i, field in enumerate(fields):
            if field.columns:
                valid &= field.columns.accepts(leaves[i].ravel())
                leaves[i] = jnp.where(jnp.isnan(leaves[i]), 0, leaves[i])
        if states := getattr(self.learner, "traits", Traits()).states:
            valid &= jnp.all((seen >= 0) & (seen < states))
        return valid & trees.is_finite(leaves if self.scale_observation is None else seen)

    def _choose(
        self, obs: ArrayTree, written: Array, hard: Array, mask: Array, step: Array
    ) -> tuple[Array, Array]:
        seen = obs if self.scale_observation is None else self.scale_observation(obs)
        actor, hard = self._acting, hard & mask
        if self.evidence and (kept := self.evidence.evidence):
            rules = replace(self.evidence.only(*(self.evidence.names[k] for k in kept)), hard=None)
            masks = rules.bound(self.columns, self.labels).written(View(obs), self.num_actions)[0]
            actor = consulted(self.learner, actor, with_fallback(masks, hard)[0], tuple(range(len(kept))))
        now = self.learner.at_step(actor, step)
        action = self.learner.greedy(now, seen, with_fallback(written, hard)[0][0])
        ok = hard.any() & self._is_valid(obs, seen)
        return jnp.where(ok, action + self.first_action, export.NO_ACTION).astype(jnp.int32), ok

    @cached_property
    def _acting(self) -> Any:
        with jax.ensure_compile_time_eval():
            return privacy.discreet(self.learner, self.learner_state)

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
        def decide(
            obs: ArrayTree, state: object, info: object, has_info: Array, mask: Array, step: Array
        ) -> tuple[Array, Array]:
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
        fields, program = export.flatten(decide, specs, self.columns)
        return export.PortablePolicy(
            self.restriction, self.num_actions, fields, program, self.columns, self.actions
        )
