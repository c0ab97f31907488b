"""Rules that name a log's columns and actions."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from csrl_jax.base.columns import Columns
from csrl_jax.base.errors import InputError, check_choice
from csrl_jax.base.names import parts_of, places
from csrl_jax.base.user_code import as_returned_array, definition
from csrl_jax.logs.log import as_labels, as_names
from csrl_jax.rules import layouts
from csrl_jax.rules.named import Named, ask
from csrl_jax.rules.rule import Rule, View, describe


def _declared(
    columns: Sequence[str], categories: Mapping[str, Sequence[str]] | None, optional: Iterable[str]
) -> Columns:
    names = Columns(map(str, as_names("columns", columns)))
    if not isinstance(categories, Mapping | None):
        raise InputError(
            f"`categories` must be a dict from a column's name to its words, not {categories!r:.80}."
        )

    spelt = functools.partial(layouts.spelling, names)
    known = columns if isinstance(columns, Columns) else names
    words = {
        spelt(name): tuple(map(str, as_names(f"categories[{name!r}]", given)))
        for name, given in (categories or {}).items()
    }
    missing = map(spelt, [optional] if isinstance(optional, str) else optional)
    return Columns(names, known.categories | words, known.optional.union(missing))


def by_name(
    columns: Sequence[str],
    actions: Sequence[Hashable] | int,
    *,
    categories: Mapping[str, Sequence[str]] | None = None,
    optional: Iterable[str] = (),
) -> Callable[[Callable[[Named], Mapping[Any, ArrayLike]]], Rule]:
    """A decorator that makes an ordinary rule from a function that uses names.

    The function takes the observation as a dict by column. It returns a dict from an action's label to
    whether that action is allowed, such as `{"high": obs["age"] < 80}`. Actions left out are allowed.
    A column of words has `==`, `!=` and `isin`, and `obs.missing(name)` tests for a missing value.

    Args:
        columns: the names of the observation's entries, in order, such as `log.columns`. A log that is
            screened, or an observation that has names, is matched to them by name.
        actions: the actions' labels, in order, such as `log.actions`; or their count.
        categories: by column, the words that its numbers 0, 1, 2... stand for. A log brings its own.
        optional: the columns whose value may be missing. A log brings its own.
    """
    own, labels = _declared(columns, categories, optional), as_labels(actions)

    def decorate(function: Callable[[Named], Mapping[Any, ArrayLike]]) -> Rule:
        if not callable(function):
            raise InputError(f"by_name(...) decorates a function, not {function!r:.80}.")

        def mask(view: View) -> Array:
            said = ask(function, view.obs, own, labels)
            if (parts := parts_of(said, labels)) is None:
                raise InputError(
                    f"{definition(function)} must return a dict from an action's label to whether it is "
                    f"allowed, not a {type(said).__name__}."
                )
            allowed = [jnp.bool(True)] * len(labels)
            found = places(f"What {definition(function)} returned", [label for label, _ in parts], labels)
            for place, (label, value) in enumerate(parts):
                if place not in found:
                    check_choice("action", str(label), map(str, labels))
                flag = as_returned_array(function, value)
                if flag.shape or flag.dtype != bool:
                    raise InputError(
                        f"{definition(function)} gave {flag.dtype}{list(flag.shape)} for the action "
                        f"{label!r}; it must be true or false."
                    )
                allowed[found.index(place)] = flag
            return jnp.stack(allowed)

        return Rule(
            mask, description=describe(function), layouts=frozenset({(own, labels)}), finds_columns=True
        )

    return decorate
