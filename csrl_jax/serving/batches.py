"""Reading a cohort's calls, which are about one episode or a list of them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from csrl_jax.base.errors import InputError
from csrl_jax.base.inputs import as_array
from csrl_jax.base.names import places
from csrl_jax.serving.limits import Limits
from csrl_jax.serving.reader import Reader, as_rows
from csrl_jax.serving.schema import check_text


@dataclass(frozen=True)
class Ids:
    """The episodes of a call. `index` is that of the pandas Series in which they came, if they did."""

    names: list[Hashable]
    is_batch: bool
    index: pd.Index | None

    @classmethod
    def read(cls, episode: Any) -> "Ids":
        given = episode.tolist() if hasattr(episode, "tolist") else episode
        is_batch = isinstance(given, list | tuple | range)
        names = list(given) if is_batch else [given]
        if not set(map(type, names)) <= {int, str}:
            names = [name.item() if isinstance(name, np.generic) else name for name in names]
        for name in names:
            if type(name) is not str and not (type(name) is int and abs(name) < 2**63):
                raise InputError(
                    f"An episode's id must be text or a whole number below 2**63, not {name!r:.60}."
                )
        if not names or len(set(names)) < len(names):
            raise InputError("`episode` must list at least one id, and each only once.")
        check_text("An episode's id", names)
        return cls(names, is_batch, episode.index if isinstance(episode, pd.Series) else None)

    def column(self, name: str, value: Any, dtype: Any) -> np.ndarray:
        """One value for each episode. A single one stands for all."""
        listed = isinstance(value, Mapping | pd.Series) or (self.is_batch and np.ndim(value))
        array = as_array(name, self.in_order(name, value), (len(self.names),) if listed else (), dtype)
        return np.broadcast_to(array, len(self.names))

    def table(self, name: str, value: Any, parts: Sequence[Any]) -> Any:
        """A batch's rows in the order of its ids. A dict is by id, or by the names of a row's `parts`."""
        if not isinstance(value, Mapping):
            return self.in_order(name, value)
        if not all(each in value for each in self.names):
            return {part: self.table(name, column, ()) for part, column in value.items()}
        if parts and None not in places(f"`{name}`", list(value), parts):
            raise InputError(
                f"The keys of `{name}` may be ids or names. Pass a list, with a row for each episode."
            )
        return self.in_order(name, value)

    def in_order(self, name: str, value: Any) -> Any:
        """A dict, Series or data frame is matched to the ids. Anything else is in their order already."""
        if isinstance(value, Mapping):
            return [value[each] for each in self._among(name, value)]
        if not isinstance(value, pd.Series | pd.DataFrame):
            return value
        if (rows := self._rows(name, value.index)) is not None:
            value = value.iloc[rows]
        return value if isinstance(value, pd.DataFrame) else value.tolist()

    def _among(self, name: str, known: Any) -> list[Hashable]:
        for each in self.names:
            if each not in known:
                raise InputError(
                    f"`{name}` has no entry for the episode {each!r}. Label its rows by id, or pass them "
                    "in the order of `episode`, as a list or with `reset_index(drop=True)`."
                )
        return self.names

    def _rows(self, name: str, index: pd.Index) -> list[int] | None:
        """Where each episode's row is; None if the rows are in order."""
        if self.index is not None and self.index.equals(index):
            return None
        rows = {label: row for row, label in enumerate(index.tolist())}
        # pandas numbers the rows that nobody has labelled, and a selection from them keeps its numbers.
        numbers = index.name is None and index.dtype.kind in "iu"
        readings = [self.names]
        if self.index is not None:
            readings.append(self.index.tolist())
        elif numbers and (list(rows) == list(range(len(self.names))) or isinstance(self.names[0], str)):
            if not any(each in rows for each in self.names):
                return None
            readings.append(list(rows))
        found = [[rows[each] for each in labels] for labels in readings if set(labels) <= set(rows)]
        if not found:
            self._among(name, rows)
        if len(rows) < len(index):
            raise InputError(f"`{name}` has two rows with one label, {index[index.duplicated()][0]!r}.")
        if numbers and found[0] != found[-1]:
            raise InputError(
                f"The labels of `{name}` may be ids or row numbers. Pass a list in the order of `episode`, "
                "or name its index if it holds ids."
            )
        return found[0]


class Call(NamedTuple):
    """A call about N episodes. `obs` has a leading axis of N, or is None. `hard` is `bool[N, A]`."""

    ids: Ids
    steps: list[Any]
    obs: Any
    hard: np.ndarray
    has_mask: bool


def read(reader: Reader, limits: Limits, episode: Any, step: Any, obs: Any, mask: Any) -> Call:
    ids, schema = Ids.read(episode), reader.schema
    size = len(ids.names)
    limits.check_masks(mask is not None)
    if ids.is_batch:
        if obs is not None:
            obs = reader.column("obs", ids.table("obs", obs, schema.columns or ()), size)
        mask = ids.table("mask", mask, schema.actions)
        mask = as_rows(mask) or mask
    elif obs is not None:
        obs = jax.tree.map(lambda x: x[None], reader.view(obs, None, None).obs)
    hard = reader.read_mask(mask, *[size] * ids.is_batch).reshape(size, -1)
    steps = [None] * size if step is None else ids.column("step", step, np.int32).tolist()
    return Call(ids, steps, obs, hard, mask is not None)


def refuse(episodes: Sequence[Any], wrong: Any, cause: str) -> None:
    """Name the first of some episodes, or of their ids, for which something is `wrong`."""
    if wrong.any():
        first = episodes[int(wrong.argmax())]
        raise InputError(f"Episode {getattr(first, 'name', first)!r}: {cause}.")
