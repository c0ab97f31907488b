"""A set of K restrictions: one function to `bool[K, A]`, and a partial order."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.sparse import csgraph

from csrl_jax.base.columns import Columns
from csrl_jax.base.errors import InputError, check_choice
from csrl_jax.base.inputs import fields_of
from csrl_jax.base.masks import with_fallback
from csrl_jax.base.user_code import explained
from csrl_jax.rules import nan_flow
from csrl_jax.rules.layouts import Layouts, agreed, check_columns, check_labels, completed
from csrl_jax.rules.rule import Rule, RuleLike, View, as_rule

UNRESTRICTED = "U"
NAN_ADVICE = (
    "If the value can be missing, list its column as `optional` in `by_name`, or handle that in the mask, "
    "with `jnp.isnan` or `jnp.nan_to_num`."
)
_HARD = "The hard mask"


@dataclass(frozen=True)
class Restrictions:
    """Named rules, made by `restrictions`.

    Attributes:
        names: K names.
        rules: K rules; None stands for `U`.
        order: `(looser, tighter)` pairs, closed transitively; None until it has been inferred.
        hard: a mask that every learner obeys.
        layouts: the `(columns, labels)` that its rules were written for, or that it was `bound` to.
    """

    names: tuple[str, ...]
    rules: tuple[Rule | None, ...]
    order: frozenset[tuple[str, str]] | None
    hard: Rule | None
    layouts: Layouts = frozenset()

    def __len__(self) -> int:
        return len(self.names)

    def only(self, *names: str) -> "Restrictions":
        """The subset with these names, under the same hard mask."""
        for name in names:
            check_choice("restriction", name, self.names)
        kept = [k for k, name in enumerate(self.names) if name in names]
        if not kept:
            raise InputError("A restriction set needs at least one restriction.")
        return replace(
            self,
            names=tuple(self.names[k] for k in kept),
            rules=tuple(self.rules[k] for k in kept),
            order=None if self.order is None else frozenset(p for p in self.order if set(p) <= set(names)),
        )

    @property
    def columns(self) -> Columns | None:
        """The names of a flat observation's entries, if the rules know them."""
        known = agreed(self.layouts)
        return known.columns if known.columns and known.ordered else None

    @property
    def labels(self) -> tuple[Hashable, ...] | None:
        """The actions' labels, if the rules know them."""
        return agreed(self.layouts).labels or None

    def bound(
        self, columns: Sequence[str] | None, labels: Sequence[Hashable] | None = None
    ) -> "Restrictions":
        """The same set, for observations with these columns and actions with these labels.

        Rules with names then find their columns by name, and compare words as `columns` numbers them.
        A plain list of names takes its words from the rules. None leaves the rules' own.
        """
        if columns is not None and not isinstance(columns, Columns):
            columns = completed(Columns(columns), self.layouts)
        given = tuple(() if labels is None else labels)
        titles = (*(f"Rule {name!r}" for name in self.names), _HARD)
        for title, rule in zip(titles, (*self.rules, self.hard), strict=True):
            for own, actions in rule.layouts if rule else ():
                try:
                    check_labels(actions, given)
                    check_columns(own, columns or own)
                except InputError as error:
                    raise InputError(f"{title}: {error}") from None
        before = self.layouts or {(Columns(()), ())}
        layouts = frozenset((columns or own, given or actions) for own, actions in before)
        if layouts == before:
            return self

        def bind(rule: Rule | None) -> Rule | None:
            return rule and replace(rule.within(layouts), layouts=rule.layouts and layouts)

        return replace(self, rules=tuple(map(bind, self.rules)), hard=bind(self.hard), layouts=layouts)

    @property
    def looser(self) -> np.ndarray:
        """`bool[K, K]`: whether the row's restriction is looser than the column's.

        `U` is looser than every rule, whatever else is known.
        """
        index = {name: k for k, name in enumerate(self.names)}
        looser = np.zeros((len(self), len(self)), bool)
        for j, k in self.order or ():
            looser[index[j], index[k]] = True
        if UNRESTRICTED in index:
            looser[index[UNRESTRICTED]] = np.arange(len(self)) != index[UNRESTRICTED]
        return looser

    @property
    def single_action(self) -> np.ndarray:
        """`bool[K]`: has nothing to learn. A hard mask may veto the action, and then it has."""
        return np.array([bool(rule and rule.single_action and self.hard is None) for rule in self.rules])

    @property
    def reads(self) -> frozenset[str]:
        """The fields of a `View` that any rule needs."""
        return frozenset({"obs"}).union(*(rule.reads for rule in (*self.rules, self.hard) if rule))

    @property
    def descriptions(self) -> dict[str, str]:
        """By name, the docstring of each rule that has one."""
        return {
            name: x.description for name, x in zip(self.names, self.rules, strict=True) if x and x.description
        }

    @property
    def evidence(self) -> tuple[int, ...]:
        """The rules that every learner may see. One that reads more than the observation would leak that."""
        return tuple(k for k, rule in enumerate(self.rules) if rule and rule.reads <= {"obs"})

    def unguarded(self, view: View, num_actions: int) -> tuple[Array, Array, Array | None]:
        """The masks exactly as the user's functions give them, `bool[K, A]` and the hard `bool[A]`.

        Also gives whether a NaN let an action through the hard mask; None if none ever can. A missing
        value in an optional column is no such fault: the actions that it let through are just forbidden.
        """
        masks = jnp.stack(
            [
                _evaluate(f"Rule {name!r}", rule, view, num_actions)
                for name, rule in zip(self.names, self.rules, strict=True)
            ]
        )
        if self.hard is None:
            return masks, jnp.ones(num_actions, bool), None
        hard, doubt = nan_flow.follow(lambda view: _evaluate(_HARD, self.hard, view, num_actions), view)
        if doubt is None:
            return masks, hard, None
        if (columns := agreed(self.layouts).columns).optional:
            hard &= ~(doubt & _misses_optional(view.obs, columns))
        return masks, hard, (hard & doubt).any()

    def written(self, view: View, num_actions: int) -> tuple[Array, Array]:
        """The masks as the user wrote them, `bool[K, A]`, and the hard mask, `bool[A]`.

        Where a NaN let an action through the hard mask, as in `~(x > 100)`, it allows nothing.
        """
        masks, hard, leaked = self.unguarded(view, num_actions)
        return masks, hard if leaked is None else hard & ~leaked

    def allowed(self, view: View, num_actions: int) -> tuple[Array, Array]:
        """The masks that learners obey, `bool[K, A]`, and which rules left no action, `bool[K]`."""
        return with_fallback(*self.written(view, num_actions))

    def at_observation(self, obs: object, num_actions: int) -> Array:
        """`allowed` for a state that is not being visited, of which only the observation is known."""
        if others := self.reads - {"obs"}:
            raise InputError(
                "Planning over all states, and `policy_value`, need rules that read only the observation. "
                f"These also read {' and '.join(sorted(others))}."
            )
        return self.allowed(View(obs), num_actions)[0]


def _misses_optional(obs: object, columns: Columns) -> Array:
    leaves = jax.tree.map(jnp.asarray, obs)
    missing = jnp.bool(False)
    for field, leaf in zip(fields_of({"obs": leaves}, columns), jax.tree.leaves(leaves), strict=True):
        if field.columns:
            missing |= (jnp.isnan(leaf).ravel() & np.isin(field.columns, list(columns.optional))).any()
    return missing


def _evaluate(label: str, rule: Rule | None, view: View, num_actions: int) -> Array:
    if rule is None:
        return jnp.ones(num_actions, bool)
    # What a missing entry of `info` means is known only to the caller, which knows where it came from.
    with explained(label, passing=(KeyError,) if "info" in rule.reads else ()):
        try:
            mask = rule.mask(view)
        except InputError as error:
            raise InputError(f"{label}: {error}") from error
    if mask.shape != (num_actions,) or mask.dtype != bool:
        raise InputError(
            f"{label} returned {mask.dtype}{list(mask.shape)}; a mask must be bool[{num_actions}], "
            "one entry per action, true where it is allowed."
        )
    return mask


def _close(names: Sequence[str], pairs: Iterable[tuple[str, str]]) -> frozenset[tuple[str, str]]:
    index = {name: k for k, name in enumerate(names)}
    direct = np.zeros((len(names), len(names)), bool)
    direct[0, 1:] = True
    for looser, tighter in pairs:
        check_choice("restriction in `order`", looser, names)
        check_choice("restriction in `order`", tighter, names)
        direct[index[looser], index[tighter]] = True
    reaches = np.isfinite(csgraph.dijkstra(direct, unweighted=True))
    for j, k in np.argwhere(direct & reaches.T)[:1]:
        raise InputError(
            f"`order` has a cycle: {names[j]!r} and {names[k]!r} are each looser than the other."
        )
    return frozenset((names[j], names[k]) for j, k in np.argwhere(reaches) if j != k)


def restrictions(
    rules: Mapping[str, RuleLike] | None = None,
    /,
    *,
    hard: RuleLike | None = None,
    order: Iterable[tuple[str, str]] | None = None,
    **named: RuleLike,
) -> Restrictions:
    """Collect rules into a restriction set, with `U`, which allows everything, first.

    Args:
        rules: rules by name, for names that are not Python identifiers.
        hard: illegal or unsafe actions are false in this mask. No learner ever takes one.
        order: `(looser, tighter)` pairs of names. If None, it is inferred from sampled states.
        **named: rules by name. A rule maps an observation to `bool[A]`, true where allowed.
    """
    given = [*(rules or {}).items(), *named.items()]
    names = [UNRESTRICTED, *(name for name, _ in given)]
    for name in names[1:]:
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"A rule's name must be text that is not empty, not {name!r}.")
        if names.count(name) > 1:
            raise InputError(f"The name {name!r} is used twice. ({UNRESTRICTED!r} is always in the set.)")
    parts, guard = [as_rule(rule) for _, rule in given], None if hard is None else as_rule(hard)
    layouts = frozenset().union(*(rule.layouts for rule in (*parts, guard) if rule))
    return Restrictions(
        names=tuple(names),
        rules=(None, *(rule.within(layouts) for rule in parts)),
        order=None if order is None else _close(names, order),
        hard=guard and guard.within(layouts),
        layouts=layouts,
    )


def as_restrictions(rules: object) -> Restrictions:
    """A user's `rules` argument, checked. None means only `U`."""
    if rules is None:
        return restrictions()
    if not isinstance(rules, Restrictions):
        raise InputError(
            f"`rules` must come from csrl_jax.restrictions(...), not be a {type(rules).__name__}."
        )
    return rules
