"""From an environment's own values to checked views, and to what the rules make of them."""

from collections import UserDict
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from csrl_jax.base import contexts, spaces, trees
from csrl_jax.base.errors import InputError
from csrl_jax.base.inputs import Field, as_array, fields_of, read_mask
from csrl_jax.loop.fingerprint import in_chunks
from csrl_jax.loop.problem import Problem
from csrl_jax.rules.rule import View
from csrl_jax.serving.programs import Observation
from csrl_jax.serving.schema import Schema

NOT_FINITE = "is not finite, or lies outside its space. A value may be missing only in an optional column"


class _Noting(UserDict):
    """An `info` that notes which of its keys are read."""

    def __init__(self, info: Mapping[str, Any]):
        super().__init__(info)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        self.read.add(key)
        return super().__contains__(key)


def as_rows(column: Any) -> list[Any] | None:
    """A column that holds one Python object per row as a list; None for one that holds arrays."""
    by_row = isinstance(column, list) or getattr(column, "dtype", None) == np.dtype(object)
    return list(column) if by_row else None


def count_rows(column: Any) -> int:
    """The length of a list, or of the first array in `column`; 0 if there is none."""
    if (rows := as_rows(column)) is not None:
        return len(rows)
    return next((len(x) for x in jax.tree.leaves(spaces.map_arrays(np.asarray, column)) if x.ndim), 0)


def read_column(name: str, column: Any, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return as_array(name, as_rows(column) or column, shape, dtype)


def stack(views: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *views)


class Reader:
    """Reads observations, states and `info`. Masks are `bool[K + 1, A]`: as written, then the hard one."""

    def __init__(self, problem: Problem, schema: Schema, state: Any):
        self.problem, self.schema, self.rules, self.reads = problem, schema, schema.rules, schema.rules.reads
        self.num_actions = schema.num_actions
        if "state" in self.reads and state is None:
            raise InputError("A rule reads the environment's state: give the agent an `example_state`.")
        if "state" not in self.reads and state is not None:
            raise InputError("`example_state` would have no effect: no rule reads the state. Remove it.")
        self.spec = View(schema.spec, None if state is None else spaces.spec_of("example_state", state))
        self._layout = {
            name: (
                jax.tree.structure(spec),
                fields_of({name: spec}, schema.columns if name == "obs" else None),
            )
            for name, spec in self.spec._asdict().items()
        }
        self._info_keys: list[str] | None = None
        self._look = jax.jit(self.look)
        self._respond = jax.jit(jax.vmap(self.look))
        if "info" not in self.reads:
            jax.eval_shape(self._look, self.spec)  # a faulty rule fails now, not at the first step

    @contexts.true_float32()
    def look(self, view: View) -> tuple[Array, Array]:
        """The masks at a view, and whether what learners see of it is finite. It can be traced."""
        written, hard = self.rules.written(view, self.num_actions)
        finite = trees.is_finite(self.problem.perceive(view.obs)) & self.schema.accepts(view.obs)
        return jnp.vstack([written, hard]), finite

    def read_mask(self, mask: Any, *rows: int) -> np.ndarray:
        """`bool[*rows, A]`. One with names is matched to the actions' labels."""
        return read_mask(mask, self.num_actions, self.schema.actions, *rows)

    def _read(self, name: str, value: Any) -> Any:
        tree, fields = self._layout[name]
        return jax.tree.unflatten(tree, [field.read(value) for field in fields])

    def _read_info(self, info: Any) -> dict[str, Any] | None:
        """The entries that rules read. The others may hold anything, and change from step to step."""
        if "info" not in self.reads or info is None:
            return None
        if not isinstance(info, Mapping):
            raise InputError(f"`info` must be a dict, not a {type(info).__name__}.")
        if not info:
            return None
        try:
            if self._info_keys is None:
                noting = _Noting(info)
                jax.eval_shape(lambda view: self.look(view._replace(info=noting)), self.spec)
                self._info_keys = sorted(noting.read)
            wanted = {key: info[key] for key in self._info_keys}
        except KeyError as error:
            raise InputError(
                f"A rule reads {error}, and `info` has only {list(info)}. If a reset does not give it, "
                "pass no `info` there, and give from_info an `at_reset` rule."
            ) from error
        return {key: spaces.map_arrays(partial(spaces.narrow, f"info.{key}"), x) for key, x in wanted.items()}

    def view(self, obs: Any, state: Any, info: Any) -> View:
        """Copies of what the rules and learners read."""
        return View(self._read("obs", obs), self._read("state", state), self._read_info(info))

    def is_same(self, obs: Any, earlier: Any) -> bool:
        """Whether `obs`, once read, equals one that was read earlier."""
        pairs = zip(self._layout["obs"][1], jax.tree.leaves(earlier), strict=True)
        return all(field.read(obs).tobytes() == leaf.tobytes() for field, leaf in pairs)

    def masks(self, view: View, terminated: bool = False) -> np.ndarray:
        """Nothing is learned from the observation at which a task ends, so that one need not be finite."""
        masks, finite = self._look(view)
        if not (terminated or np.asarray(finite)):
            raise InputError(f"The observation {NOT_FINITE}.")
        return np.asarray(masks)

    def respond(self, views: View) -> tuple[np.ndarray, np.ndarray]:
        """For N stacked views: their masks, and whether each is finite."""
        return in_chunks(self._respond, views)

    def column(self, name: str, given: Any, size: int) -> Any:
        """`size` observations or states, from a list of them, a table, or arrays with a row for each."""
        (tree, fields), rows = self._layout[name], as_rows(given)

        def leaf(field: Field) -> np.ndarray:
            # Rows of a single array are read at once, which is much faster.
            whole = rows is None or len(field.path) == 1
            found = field.find(rows or given) if whole else [field.find(row) for row in rows or ()]
            return read_column(field.name, found, (size, *field.shape), field.dtype)

        return jax.tree.unflatten(tree, map(leaf, fields))

    def read_rows(
        self, size: int, obs: Any, state: Any = None, info: Any = None, mask: Any = None, unused: Any = False
    ) -> Observation:
        """`size` rows of each argument. An observation that is `unused: bool[size]` need not be finite."""
        views = View(self.column("obs", obs, size), self.column("state", state, size))
        infos = [None] * size if info is None or "info" not in self.reads else as_rows(info)
        if infos is None or len(infos) != size:
            raise InputError(f"`info` must be a list of {size} dicts, one per row.")
        infos = [self._read_info(row) for row in infos]
        present = np.array([row is not None for row in infos])
        masks, finite = np.empty((size, len(self.rules) + 1, self.num_actions), bool), np.empty(size, bool)
        for where in (present, ~present):
            if where.any():
                group = jax.tree.map(lambda x, where=where: x[where], views)
                group = group._replace(info=stack([infos[i] for i in np.flatnonzero(where)]))
                masks[where], finite[where] = self.respond(group)
        if not (finite := finite | unused).all():
            raise InputError(f"The observation in row {np.argmin(finite)} {NOT_FINITE}.")
        return Observation(views.obs, masks).under(self.read_mask(as_rows(mask) or mask, size))
