"""An observation as a rule with names sees it: numbers, and words that can only be compared."""

import functools
import operator
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from csrl_jax.base.columns import Columns, is_traced
from csrl_jax.base.errors import InputError, check_choice
from csrl_jax.base.names import has_names, listed, parts_of, pick, places
from csrl_jax.rules import layouts

T = TypeVar("T")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OPERATORS = (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), "lt", "le", "gt", "ge")
_OPERATORS += ("neg", "pos", "abs", "invert", "bool", "int", "float", "index")


class Words:
    """The value in a column of words. It has `==`, `!=` and `isin`.

    `declared` are words that the rule knows of. Those that the column never holds equal no value.
    """

    __array_priority__ = 1000

    def __init__(self, name: str, index: Array, words: tuple[str, ...], declared: tuple[str, ...]):
        self._name, self._words, self._declared = name, words, declared
        # As a NaN, a number that is no word's index lets nothing through a hard mask.
        valid = (index >= 0) & (index < len(words)) & (index == jnp.floor(index))
        self._index = jnp.where(valid, index.astype(jnp.float32), jnp.nan)

    def _is(self, word: object) -> Array:
        if not isinstance(word, str):
            self._refuse()
        place = places(f"The column {self._name!r}", self._words, [word])[0]
        if place is None and places(f"The column {self._name!r}", self._declared, [word])[0] is None:
            check_choice(f"{self._name!r} value", word, dict.fromkeys((*self._words, *self._declared)))
        return self._index == (-1 if place is None else place)

    def isin(self, words: Iterable[str]) -> Array:
        """Whether it is one of these words."""
        each = [words] if isinstance(words, str) else sorted(words, key=str)
        return functools.reduce(operator.or_, map(self._is, each), jnp.bool(False))

    def __eq__(self, other: object) -> Array:  # type: ignore[override]
        if not isinstance(other, Words):
            return self._is(other)
        twins = places(f"The column {other._name!r}", other._words, self._words)
        theirs = np.array([-1 if place is None else place for place in twins])
        return ((self._index == np.arange(len(twins))) & (other._index == theirs)).any()

    def __ne__(self, other: object) -> Array:  # type: ignore[override]
        return ~(self == other)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise InputError(
            f"The column {self._name!r} holds words ({listed(self._words)}), which have no order and no "
            f"arithmetic. Compare it with a word by `==`, `!=` or `.isin([...])`, or ask "
            f"`obs.missing({self._name!r})`."
        )

    __array__ = __jax_array__ = __hash__ = astype = isna = _refuse


class _Number:
    """Stands in for a number while a rule is tried out. JAX's own is silently unequal to any word."""

    def __init__(self, name: str, value: Array):
        self._name, self._value = name, value

    def __jax_array__(self) -> Array:
        return self._value

    def __getattr__(self, name: str) -> object:
        return getattr(self._value, name)

    def _apply(self, method: str, *others: object) -> object:
        if any(isinstance(other, str) for other in others):
            self.isin()
        others = tuple(x._value if isinstance(x, _Number) else x for x in others)
        return getattr(self._value, method)(*others)

    def isin(self, *_: object) -> NoReturn:
        raise _NotWords(
            f"The column {self._name!r} is not known to hold words. If it does, list them, as in "
            f"by_name(..., categories={{{self._name!r}: [...]}}), or give by_name a log's `columns`. "
            "A column of yes and no holds 1 and 0, and `jnp.isin` looks among numbers."
        )


class _NotWords(InputError):
    pass


for _name in _OPERATORS:
    setattr(Words, f"__{_name}__", Words._refuse)
for _name in (*_OPERATORS, "eq", "ne"):
    setattr(_Number, f"__{_name}__", functools.partialmethod(_Number._apply, f"__{_name}__"))
# The functions of `jax.numpy` flatten their arguments before they ask for `__jax_array__`.
jax.tree_util.register_pytree_node(Words, Words._refuse, lambda words, _: words)
jax.tree_util.register_pytree_node(
    _Number, lambda x: ([x._value], x._name), lambda name, x: _Number(name, *x)
)


class Named(dict[str, Any]):
    """What a `by_name` function is given."""

    def __init__(self, values: Mapping[str, object], numbers: Mapping[str, Array]):
        super().__init__(values)
        self._numbers = numbers
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name := layouts.spelling(Columns(self), name))
        return super().__getitem__(name)

    def get(self, name: str, default: object = None) -> Any:
        """The same as `obs[name]`: a misspelt name never falls back on a default."""
        return self[name]

    def missing(self, name: str) -> Array:
        """Whether this column's value is missing."""
        return jnp.isnan(self._numbers[layouts.spelling(Columns(self), name)])


def _numbers(obs: object, columns: Columns, own: list[str], ordered: bool) -> list[Array]:
    """The entries of `obs` in the columns `own`, each in the type that it has there."""
    what = "The observation"
    if (parts := parts_of(obs, columns)) is not None:
        cells = [columns.numbers(name, x, what) for name, x in zip(own, pick(what, parts, own), strict=True)]
        for name, cell in zip(own, cells, strict=True):
            if cell.size != 1:
                raise InputError(f"A column holds one value, and {name!r} has shape {cell.shape}.")
    elif not ordered:
        raise InputError(
            "The rules list different columns, or list them in different orders, and the observation has "
            "no names to settle it. Give each by_name the same list."
        )
    else:
        entries = (obs if isinstance(obs, jax.Array) else columns.flat(obs, what)).ravel()
        if len(entries) != len(columns):
            raise InputError(f"It names {len(columns)} columns, and the observation has {len(entries)}.")
        cells = [entries[columns.index(name)] for name in own]
    for name, cell in zip(own, cells, strict=True):
        if not is_traced(cell):
            columns.only(name).check(np.ravel(cell), what, missing=True)
    return [jnp.asarray(cell).reshape(()) for cell in cells]


def _locate(
    obs: object, own: Columns, labels: tuple[Hashable, ...]
) -> tuple[dict[str, Array], dict[str, tuple[str, ...]]]:
    """For each of a rule's `own` columns, its number in `obs`, and the words that number them there."""
    shown, outer = layouts.around()
    columns, known_labels, ordered = layouts.agreed(outer)
    layouts.check_labels(labels, known_labels)
    if shown is not obs or not columns:  # the caller made this observation, so only its words are known
        if not has_names(obs) and len(columns) == len(own) and _is_shuffled(columns, own):
            raise InputError(
                f"It was written for the columns {listed(own)}, and is called on a copy of an observation "
                f"with {listed(columns)}. List them in that order, or give it the observation itself."
            )
        columns, _, ordered = layouts.agreed(frozenset({(own, ()), (_among(columns, own), ())}))
    elif any(layouts.find(columns, name) is None for name in own) and has_names(obs):
        columns = layouts.agreed(outer | {(own, ())}).columns
    layouts.check_columns(own, columns)
    spelt = [layouts.find(columns, name) or name for name in own]
    numbers = dict(zip(own, _numbers(obs, columns, spelt, ordered), strict=True))
    return numbers, {name: columns.categories.get(there, ()) for name, there in zip(own, spelt, strict=True)}


def translated(obs: object, own: Columns, labels: tuple[Hashable, ...]) -> Array:
    """`obs` as a flat observation with the columns `own`. A word that they do not have becomes missing."""
    numbers, words = _locate(obs, own, labels)
    for name in own:
        if words[name] and name not in own.categories:
            raise InputError(f"It takes {name!r} for a column of numbers, and that column holds words.")
        if words[name] and words[name] != own.categories[name]:
            found = places(f"The column {name!r}", own.categories[name], words[name])
            index, numbers[name] = numbers[name], jnp.float32(jnp.nan)
            for old, new in enumerate(found):
                numbers[name] = numbers[name] if new is None else jnp.where(index == old, new, numbers[name])
    flat = jnp.stack(list(numbers.values()))
    return flat.reshape(()) if len(own) == 1 and flat.dtype.kind in "iu" else flat


def ask(function: Callable[[Named], T], obs: object, own: Columns, labels: tuple[Hashable, ...]) -> T:
    """What `function`, written for the columns `own`, says at an observation."""
    numbers, words = _locate(obs, own, labels)

    def named(numbers: Mapping[str, Array], tried: Container[str] = ()) -> Named:
        values: dict[str, object] = {
            name: _Number(name, x) if name in tried else x for name, x in numbers.items()
        }
        for name in own:
            if words[name]:
                values[name] = Words(name, numbers[name], words[name], own.categories.get(name, ()))
        return Named({name: values[name] for name in own}, numbers)

    def try_out(*tried: str) -> bool:
        """Refuse a comparison of these columns' numbers with a word. False if the trial broke off."""

        def trial(numbers: Mapping[str, Array]) -> None:
            function(named(numbers, set(tried)))

        try:
            jax.eval_shape(trial, numbers)
        except _NotWords:
            raise
        except Exception:  # the real call reports it, unless only a stand-in caused it
            return False
        return True

    is_checked = try_out(*own)
    said = function(given := named(numbers))
    for name in () if is_checked else sorted(given.read):
        try_out(name)
    return said


def _is_shuffled(columns: Columns, own: Columns) -> bool:
    found = places("The observation", columns, own)
    return None not in found and found != list(range(len(own)))


def _among(columns: Columns, own: Columns) -> Columns:
    """The names `own`, with what `columns` knows of them."""
    return layouts.completed(Columns(own), frozenset({(columns, ())}))
