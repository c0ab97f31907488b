"""What the entries of an observation and of a mask stand for, as far as a set of rules knows.

A rule with names is written for some columns and actions. It may then be put with other rules, or given
the columns of a log, so it asks `around` how the observation that it is shown is laid out.
"""

import contextlib
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

from csrl_jax.base.columns import Columns
from csrl_jax.base.errors import InputError, check_choice
from csrl_jax.base.names import key, listed, places

Layouts = frozenset[tuple[Columns, tuple[Hashable, ...]]]
"""`(columns, labels)` pairs. Either is empty where it is not known."""

_outermost: ContextVar[tuple[object, Layouts]] = ContextVar("layouts", default=(None, frozenset()))


class Agreed(NamedTuple):
    """What several layouts say together. Unless `ordered`, they cannot be those of one flat observation."""

    columns: Columns
    labels: tuple[Hashable, ...]
    ordered: bool


@contextlib.contextmanager
def laid_out(obs: object, layouts: Layouts) -> Iterator[None]:
    """Let the rules inside know of `layouts`, unless a caller has already said how `obs` is laid out."""
    outer = _outermost.get()
    token = _outermost.set(outer if outer[0] is obs and outer[1] else (obs, layouts))
    try:
        yield
    finally:
        _outermost.reset(token)


def around() -> tuple[object, Layouts]:
    """The observation at which rules are being asked, and its layouts."""
    return _outermost.get()


def find(columns: Columns, name: str) -> str | None:
    """How `columns` spells a name; None if it is not among them."""
    if name in columns:
        return name
    place = places("The observation", columns, [name])[0]
    return None if place is None else columns[place]


def spelling(columns: Columns, name: str) -> str:
    """`find`, which refuses an unknown name."""
    if (found := find(columns, name)) is None:
        check_choice("column", name, columns)
    return found or name


def _keys(names: tuple[Hashable, ...]) -> list[str]:
    return list(map(key, names))


def check_labels(own: tuple[Hashable, ...], given: tuple[Hashable, ...]) -> None:
    """An action is known by its index outside, so there can be only one order."""
    if own and given and _keys(own) != _keys(given):
        raise InputError(
            f"It was written for the actions {list(own)}, and is used with {list(given)}. "
            "They must agree, in order."
        )


def agreed(layouts: Layouts) -> Agreed:
    """The widest list of columns gives the order, and any layout may give a column's words."""
    ranked = sorted(layouts, key=lambda layout: (-len(layout[0]), str(layout)))
    names: list[str] = []
    words: dict[str, tuple[str, ...]] = {}
    optional: set[str] = set()
    labels: tuple[Hashable, ...] = ()
    for columns, actions in ranked:
        check_labels(actions, labels)
        labels, earlier = labels or actions, tuple(names)
        for name, place in zip(columns, places("A rule", earlier, columns), strict=True):
            own, known = columns.categories.get(name), name if place is None else earlier[place]
            names += [name] * (place is None)
            optional.update([known] * (name in columns.optional))
            if own and _keys(words.setdefault(known, own)) != _keys(own):
                raise InputError(
                    f"Two rules number the words of {name!r} differently: {listed(words[known])}, and "
                    f"{listed(own)}. Give them the same `categories`, or make both from `log.columns`."
                )
    widest = [columns for columns, _ in ranked if len(columns) == len(ranked[0][0])]
    ordered = all(_keys(columns) == _keys(tuple(names)) for columns in widest)
    return Agreed(Columns(names, words, optional), labels, ordered)


def check_columns(own: Columns, given: Columns) -> None:
    """Refuse `given` columns that lack one of a rule's `own`, or hold numbers where it expects words."""
    for name, place in zip(own, places("The observation", given, own), strict=True):
        if place is None:
            raise InputError(f"It names the column {name!r}, and the columns are {listed(given)}.")
        if name in own.categories and given[place] not in given.categories:
            raise InputError(
                f"It takes {name!r} for a column of words, and that column holds numbers. "
                "A column of yes and no holds 1 and 0."
            )


def completed(columns: Columns, layouts: Layouts) -> Columns:
    """Bare names, with the words and the optional columns that the layouts declare for them."""
    declared = agreed(layouts).columns
    pairs = [(name, own) for name in columns if (own := find(declared, name)) is not None]
    words = {name: declared.categories[own] for name, own in pairs if own in declared.categories}
    return Columns(columns, words, [name for name, own in pairs if own in declared.optional])
