"""Rules that name a log's columns and actions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from csrl_jax.base.columns import key
from csrl_jax.base.errors import InputError, check_choice
from csrl_jax.base.user_code import as_returned_array, definition
from csrl_jax.logs.log import Log, as_labels, as_names
from csrl_jax.rules.rule import Rule, View, describe
from csrl_jax.rules.sets import Restrictions


class _Columns(dict[str, Array]):
    def __missing__(self, name: str) -> Array:
        by_key = {key(column): value for column, value in self.items()}
        if key(name) not in by_key:
            check_choice("column", name, self)
        return by_key[key(name)]


def by_name(
    columns: Sequence[str], actions: Sequence[Any] | int
) -> Callable[[Callable[[Mapping[str, Array]], Mapping[Any, Any]]], Rule]:
    """A decorator that makes an ordinary rule from a function that uses names.

    The function takes the observation as a dict by column. It returns a dict from an action's label to
    whether that action is allowed, such as `{"high": obs["age"] < 80}`. Actions left out are allowed.

    Args:
        columns: the names of the observation's entries, in order, such as `log.columns`.
        actions: the actions' labels, in order, such as `log.actions`; or their count.
    """
    names, labels = tuple(map(str, as_names("columns", columns))), as_labels(actions)
    places = {str(label): place for place, label in enumerate(labels)}

    def decorate(function: Callable[[Mapping[str, Array]], Mapping[Any, Any]]) -> Rule:
        if not callable(function):
            raise InputError(f"by_name(...) decorates a function, not {function!r:.80}.")

        def mask(view: View) -> Array:
            entries = jnp.ravel(jnp.asarray(view.obs))
            if len(entries) != len(names):
                raise InputError(f"It names {len(names)} columns, and the observation has {len(entries)}.")
            said = function(_Columns(zip(names, entries, strict=True)))
            if not isinstance(said, Mapping):
                raise InputError(
                    f"{definition(function)} must return a dict from an action's label to whether it is "
                    f"allowed, not a {type(said).__name__}."
                )
            allowed = [jnp.bool(True)] * len(labels)
            for label, value in said.items():
                check_choice("action", str(label), places)
                flag = as_returned_array(function, value)
                if flag.shape or flag.dtype != bool:
                    raise InputError(
                        f"{definition(function)} gave {flag.dtype}{list(flag.shape)} for the action "
                        f"{label!r}; it must be true or false."
                    )
                allowed[places[str(label)]] = flag
            return jnp.stack(allowed)

        return Rule(mask, description=describe(function), layouts=frozenset({(names, labels)}))

    return decorate


def check_layouts(rules: Restrictions, log: Log) -> None:
    """Refuse a rule whose names would point at other entries in this log."""
    for name, rule in zip((*rules.names, "hard"), (*rules.rules, rules.hard), strict=True):
        for columns, actions in rule.layouts if rule else ():
            for what, own, logged in (("columns", columns, log.columns), ("actions", actions, log.actions)):
                if list(map(key, own)) != list(map(key, logged)):
                    raise InputError(
                        f"Rule {name!r} was written for the {what} {list(own)}, and the log has "
                        f"{list(logged)}. They must agree, in order."
                    )
