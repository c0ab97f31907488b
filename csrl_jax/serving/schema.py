"""What an agent's observations and actions are: their shapes, their names, and how learners see them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from csrl_jax.base import spaces
from csrl_jax.base.columns import Columns
from csrl_jax.base.errors import InputError
from csrl_jax.base.inputs import fields_of
from csrl_jax.base.names import parts_of
from csrl_jax.base.spaces import Categories
from csrl_jax.learners.auto.learner import AutoDQN
from csrl_jax.learners.auto.scales import ABSENT
from csrl_jax.learners.protocol import Learner, is_shared
from csrl_jax.logs.log import as_labels, as_names
from csrl_jax.loop.trials import Domain
from csrl_jax.rules.layouts import agreed
from csrl_jax.rules.sets import Restrictions


def check_text(what: str, texts: Sequence[Any]) -> None:
    """Refuse half of a surrogate pair, which no file can hold."""
    try:
        "".join(text for text in texts if isinstance(text, str)).encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{what} holds {error.object[error.start]!a}, which is not a character.") from None


def _with_numbers(example: Any) -> Any:
    """An example whose words and missing values are replaced, since only its shape counts."""
    if isinstance(example, pd.Series):
        return _with_numbers(example.tolist()) if example.dtype.kind == "O" else example.to_numpy()
    if type(example) is dict:
        return {name: _with_numbers(part) for name, part in example.items()}
    if type(example) is list:
        return list(map(_with_numbers, example))
    return 0.0 if example is None or example is pd.NA or isinstance(example, str) else example


def _ranges(space: Any, size: int) -> list[range | None]:
    """The whole numbers that each entry of a space can be, if it is discrete."""
    counts = getattr(space, "nvec", getattr(space, "n", None) if getattr(space, "shape", 0) == () else None)
    if counts is None:
        return [None] * size
    starts = np.broadcast_to(getattr(space, "start", 0), np.shape(counts))
    return [range(a, a + n) for a, n in zip(starts.ravel().tolist(), np.ravel(counts).tolist(), strict=True)]


class Schema:
    """From the arguments of `Agent`.

    Attributes:
        rules: bound to the columns and labels.
        columns, labels: None where neither the caller nor the rules name them.
        spec: the shapes and types of an observation.
        entries: a name for each number of an observation, in the order of its leaves.
    """

    def __init__(self, observations: Any, actions: Any, rules: Restrictions, columns: Sequence[str] | None):
        labels = as_labels(actions) if isinstance(actions, list | tuple | np.ndarray | pd.Index) else None
        self.num_actions, self.first_action = spaces.actions_of(len(labels) if labels else actions)
        if columns is None and isinstance(observations, pd.Series) and parts_of(observations):
            columns = list(observations.index)
        if columns is not None and not isinstance(columns, Columns):
            columns = list(map(str, as_names("columns", columns)))
        check_text("A name or label", [*(columns or ()), *(labels or ()), *rules.names])
        self.rules = rules.bound(columns, labels)
        self.columns, self.labels = agreed(self.rules.layouts).columns or None, self.rules.labels
        self.given_columns, self.given_labels = columns, labels

        self.space = _with_numbers(observations) if self.columns else observations
        spec = spaces.spec_of("observations", self.space)
        fields = fields_of({"obs": spec}, self.columns)
        self.usual_names = [
            "_".join(map(str, (*field.path, *index))) for field in fields for index in np.ndindex(field.shape)
        ]
        if columns is not None and len(columns) != len(self.usual_names):
            raise InputError(
                f"`columns` has {len(columns)} names, and an observation has {len(self.usual_names)} entries."
            )
        held = [name for field in fields for name in field.columns or [None] * int(np.prod(field.shape))]
        if columns is not None and not any(held):
            held = list(columns)
        known = self.columns or Columns(())
        self.entries = known.only(
            *(usual if x is None else x for x, usual in zip(held, self.usual_names, strict=True))
        )
        leaves = [
            jax.ShapeDtypeStruct(x.shape, np.float32 if x.columns and x.columns.optional else x.dtype)
            for x in fields
        ]
        self.spec = jax.tree.unflatten(jax.tree.structure(spec), leaves)
        parts = jax.tree.leaves(spaces.map_arrays(lambda x: x if hasattr(x, "contains") else 0, self.space))
        ranges = [each for part, x in zip(parts, leaves, strict=True) for each in _ranges(part, x.size)]
        words = self.entries.categories
        self.domain = Domain(
            {
                place: values
                for place, (name, own) in enumerate(zip(self.entries, ranges, strict=True))
                if (values := range(len(words[name])) if name in words else own)
            },
            [place for place, name in enumerate(self.entries) if name in self.entries.optional],
        )

    @property
    def actions(self) -> tuple[Any, ...]:
        """The labels, or else the actions' numbers."""
        return self.labels or tuple(range(self.first_action, self.first_action + self.num_actions))

    @property
    def states(self) -> int | None:
        """If an observation is a numbered state, the count of numbers from 0 to the last."""
        numbered = getattr(self.spec, "shape", None) == () and not self.is_mixed and self.domain.ranges.get(0)
        return numbered.stop if numbered and numbered.start >= 0 else None

    @property
    def is_mixed(self) -> bool:
        """Whether observations hold words or missing values."""
        return bool(self.entries.categories or self.entries.optional)

    def accepts(self, obs: Any) -> Any:
        return self.entries.accepts(_flat(obs)) if self.is_mixed else True

    def encoder(self, learner: Learner) -> Callable[[Any], Any]:
        """What a network sees: words and discrete parts one-hot, and a flag for each missing number."""
        if not self.is_mixed:
            return spaces.one_hot_encoder(self.space, is_shared(learner))
        (numeric, gappy, worded), ranges = self._places(), self.domain.ranges
        starts, counts = np.array([(ranges[i].start, len(ranges[i])) for i in worded], int).reshape(-1, 2).T
        sizes = tuple((counts + np.isin(worded, list(self.domain.optional))).tolist())
        fill = ABSENT if isinstance(learner, AutoDQN) else 0.0

        def encode(obs: Any) -> dict[str, Any]:
            x = _flat(obs)
            missing, index = jnp.isnan(x), x[worded] - starts
            valid = self.entries.accepts(x) & ~((index < 0) | (index >= counts)).any()
            words = Categories(jnp.where(missing[worded], counts, index), sizes)
            parts = {
                "numbers": jnp.where(missing, fill, x)[numeric],
                "missing": missing[gappy].astype(jnp.float32),
                "words": words if is_shared(learner) or not sizes else words.one_hot().astype(jnp.float32),
            }
            kept = {name: part for name, part in parts.items() if jax.tree.leaves(part)[0].size}
            return jax.tree.map(lambda part: jnp.where(valid, part, jnp.nan), kept)

        return encode

    def decode(self, seen: Any) -> Array:
        """`float32[D]`: the observation that `AutoDQN` has `seen` through the encoder."""
        ranges, size = self.domain.ranges, len(self.entries)
        starts = np.array([ranges[i].start if i in ranges else 0 for i in range(size)], np.float32)
        if not self.is_mixed:
            return _flat(seen) + starts
        (numeric, gappy, worded), x = self._places(), jnp.zeros(size, jnp.float32)
        if len(numeric):
            x = x.at[numeric].set(seen["numbers"])
        if len(gappy):
            x = x.at[gappy].set(jnp.where(seen["missing"] > 0, jnp.nan, x[gappy]))
        if len(worded):
            index, counts = seen["words"].numbers, np.array([len(ranges[i]) for i in worded])
            x = x.at[worded].set(jnp.where(index < counts, index, jnp.nan))
        return x + starts

    def _places(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of the numbers, of those that may be missing, and of the words."""
        worded = np.array(sorted(self.domain.ranges), int)
        numeric = np.setdiff1d(np.arange(len(self.entries)), worded)
        return numeric, numeric[np.isin(numeric, list(self.domain.optional))], worded

    def identity(self) -> Mapping[str, Any]:
        """What a stored agent or cohort must agree with."""
        return {
            "labels": list(
                map(str, self.given_labels or range(self.first_action, self.first_action + self.num_actions))
            ),
            "parts": [field.name for field in fields_of({"obs": self.spec})],
            "named_entries": self.columns and list(self.entries),
            "categories": sorted(self.entries.categories.items()),
            "optional": sorted(self.entries.optional),
        }


def _flat(obs: Any) -> Array:
    return jnp.concatenate([jnp.ravel(x).astype(jnp.float32) for x in jax.tree.leaves(obs)])
