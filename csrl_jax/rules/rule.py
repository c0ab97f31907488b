"""Rules: functions from what can be seen to a mask of allowed actions."""

import functools
import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from csrl_jax.base.errors import InputError, check_count
from csrl_jax.base.inputs import by_action, refuse_names
from csrl_jax.base.masks import pack
from csrl_jax.base.names import parts_of
from csrl_jax.base.user_code import as_returned_array, definition
from csrl_jax.rules.layouts import Layouts, agreed, around, laid_out
from csrl_jax.rules.named import translated


class View(NamedTuple):
    """What a rule may read. `info` is None where there is none, as after a gymnax reset."""

    obs: Any
    state: Any = None
    info: Any = None


@dataclass(frozen=True, eq=False)
class Rule:
    """A mask as a function of a `View`. Build one with the helpers; combine with `&` and `|`.

    Attributes:
        mask: `View -> bool[A]`.
        single_action: it always leaves exactly one action, so its learner is never trained.
        reads: the fields of the view that it needs.
        description: what it says in words, from the docstring of the user's function.
        layouts: the `(columns, actions)` that its parts from `by_name` take for granted.
        finds_columns: `mask` looks its columns up by name. If not, `as_rule` lays the observation out for it.
    """

    mask: Callable[[View], Array]
    single_action: bool = False
    reads: frozenset[str] = frozenset({"obs"})
    description: str = ""
    layouts: Layouts = frozenset()
    finds_columns: bool = False

    def __call__(self, obs: object, state: object = None, info: object = None) -> Array:
        return self.mask(View(obs, state, info))

    def within(self, layouts: Layouts) -> "Rule":
        """The same rule, whose parts with names read observations as `layouts` describe them."""

        def mask(view: View) -> Array:
            with laid_out(view.obs, layouts):
                return self.mask(view)

        return replace(self, mask=mask, finds_columns=True) if layouts else self

    def __and__(self, other: "RuleLike") -> "Rule":
        return all_of(self, other)

    def __or__(self, other: "RuleLike") -> "Rule":
        return any_of(self, other)

    __rand__ = __and__
    __ror__ = __or__


class HasRule(Protocol):
    """Something that can stand for a rule, such as a decision tree."""

    @property
    def rule(self) -> Rule: ...


RuleLike = Rule | HasRule | Callable[[Any], object]


def _in_order(what: str, value: object) -> object:
    """An entry per action. If they have names, those must be the actions' labels or their indices."""
    labels = agreed(around()[1]).labels
    if (parts := parts_of(value, labels)) is None:
        return value
    if not labels and {str(name) for name, _ in parts} != set(map(str, range(len(parts)))):
        raise InputError(
            f"{what} has names, and the actions' labels are not known here. Write the rule with `by_name`, "
            "or give a plain array in the actions' order."
        )
    return by_action(what, value, labels or range(len(parts)))


def _call(function: Callable[[Any], object], argument: object) -> Array:
    said = function(argument)
    return as_returned_array(function, _in_order(f"What {definition(function)} returned", said))


def describe(function: object) -> str:
    """The first paragraph of a function's docstring, on one line."""
    while isinstance(function, functools.partial):
        function = function.func
    return " ".join(inspect.cleandoc(function.__doc__ or "").split("\n\n")[0].split())


def _translating(rule: Rule) -> Rule:
    """A rule that reads its own columns by position, for any observation that has them."""
    columns, labels, _ = agreed(rule.layouts)

    def mask(view: View) -> Array:
        return rule.mask(view._replace(obs=translated(view.obs, columns, labels)))

    return replace(rule, mask=mask, finds_columns=True)


def as_rule(rule: RuleLike) -> Rule:
    """Wrap a plain function `obs -> bool[A]`, or take the `rule` of an object that has one."""
    if isinstance(own := getattr(rule, "rule", rule), Rule):
        return own if own.finds_columns or not agreed(own.layouts).columns else _translating(own)
    if not callable(rule):
        raise InputError(f"A rule must be a function from an observation to a mask, not {rule!r}.")
    return Rule(lambda view: _call(rule, view.obs), description=describe(rule))


def _combine(join: Callable[[Array, Array], Array], rules: tuple[RuleLike, ...]) -> Rule:
    if not rules:
        raise InputError("Give at least one rule to combine.")
    parts = [as_rule(rule) for rule in rules]

    def mask(view: View) -> Array:
        masks = [part.mask(view) for part in parts]
        if len(shapes := {mask.shape for mask in masks}) > 1:
            raise InputError(f"Cannot combine masks of different shapes: {sorted(shapes)}.")
        return functools.reduce(join, masks)

    said = " ".join(f"({i}) {part.description or 'Not described.'}" for i, part in enumerate(parts, 1))
    lead = "All of these hold:" if join is operator.and_ else "At least one of these holds:"
    layouts = frozenset().union(*(part.layouts for part in parts))
    return Rule(
        mask,
        reads=frozenset().union(*(part.reads for part in parts)),
        description=f"{lead} {said}" if any(part.description for part in parts) else "",
        layouts=layouts,
    ).within(layouts)


def all_of(*rules: RuleLike) -> Rule:
    """Allow the actions that every rule allows."""
    return _combine(operator.and_, rules)


def any_of(*rules: RuleLike) -> Rule:
    """Allow the actions that at least one rule allows."""
    return _combine(operator.or_, rules)


def top_actions(values: Callable[[Any], Array], n: int = 1) -> Rule:
    """Allow a policy's `n` best actions. `values` maps an observation to `float[A]`.

    Ties go to the lower index, so exactly `n` actions are allowed.
    """
    check_count("n", n)

    def mask(view: View) -> Array:
        scores = _call(values, view.obs)
        if scores.ndim != 1:
            raise InputError(f"top_actions needs one value per action, not shape {scores.shape}.")
        earlier = np.tri(len(scores), k=-1, dtype=bool)
        beaten_by = jnp.where(earlier, scores >= scores[:, None], scores > scores[:, None])
        return beaten_by.sum(-1) < n

    best = "Take a policy's best action." if n == 1 else f"Take one of a policy's {n} best actions."
    return Rule(mask, single_action=n == 1, description=f"{best} {describe(values)}".strip())


def prerequisites(graph: Any, done: Callable[[Any], Array]) -> Rule:
    """Allow the actions that are not done and whose prerequisites all are.

    Args:
        graph: `bool[A, A]`, where `graph[j, i]` says that action i must be done before action j.
        done: maps an observation to `bool[A]`.
    """
    if not (is_table := isinstance(graph, pd.DataFrame)):
        refuse_names("graph", graph)
    if (given := np.array(graph, bool)).ndim != 2 or given.shape[0] != given.shape[1]:
        raise InputError(f"A prerequisite graph must be a square array, not shape {given.shape}.")

    def in_order(axis: pd.Index) -> np.ndarray:
        return np.asarray(_in_order("The prerequisite graph", pd.Series(range(len(axis)), axis)))

    def packed(needs: np.ndarray) -> np.ndarray:
        padded = np.ascontiguousarray(np.pad(needs, [(0, 0), (0, -len(needs) % 32)]))
        return np.packbits(padded, axis=1, bitorder="little").view("<u4")

    as_given = packed(given)  # one array, so that a program holds it once

    def mask(view: View) -> Array:
        words = packed(given[np.ix_(*map(in_order, graph.axes))]) if is_table else as_given
        open_ = ~_call(done, view.obs).astype(bool)
        if open_.shape != (len(given),):
            raise InputError(f"`done` gave shape {open_.shape} for a graph of {len(given)} actions.")
        return open_ & ((words & pack(open_)) == 0).all(-1)

    return Rule(mask, description="Take an action that is not done and whose prerequisites all are.")


def from_state(function: Callable[[Any], object]) -> Rule:
    """A rule that reads the environment's state instead of the observation."""

    def mask(view: View) -> Array:
        if view.state is None:
            raise InputError("This rule reads the environment's state: pass `state`.")
        return _call(function, view.state)

    return Rule(mask, reads=frozenset({"state"}), description=describe(function))


def from_info(function: Callable[[Any], object], *, at_reset: RuleLike | None = None) -> Rule:
    """A rule that reads the `info` of the step that led to the current observation.

    A gymnax reset gives no `info`, so there `at_reset` is the rule for an episode's first step.
    """
    first = None if at_reset is None else as_rule(at_reset)

    def mask(view: View) -> Array:
        if view.info is not None:
            return _call(function, view.info)
        if first is None:
            raise InputError(
                "This rule reads `info`, and there is none: pass `info`, or give from_info "
                "an `at_reset` rule for the first step of an episode."
            )
        return first.mask(view)

    reads = frozenset({"info"}) | (first.reads if first else frozenset())
    layouts = first.layouts if first else frozenset()
    return Rule(mask, reads=reads, description=describe(function), layouts=layouts).within(layouts)
