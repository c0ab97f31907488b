"""Made-up observations, at which a changed rule shows before any run has met them.

They are drawn from the numbers in the rules' own code and from every order of size. Pairs at which the
rules disagree are then moved together, until they lie just either side of a boundary.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_ROWS, _NUMBERS, _CONSTANTS, _HALVINGS = 2048, 2**18, 256, 32
_GAP = 1e-3
"""How near the two sides of a boundary come, as a share of their size. Rounding stays well inside it."""
_EXACT = {
    *("slice", "dynamic_slice", "gather", "squeeze", "reshape", "broadcast_in_dim", "transpose", "select_n"),
    *("concatenate", "stack", "unstack", "split", "convert_element_type", "abs", "neg", "jit", "pjit"),
}


class Domain(NamedTuple):
    """By the place of an observation's entry: the whole numbers that it can be, and whether it can be NaN."""

    ranges: Mapping[int, range] = {}
    optional: Collection[int] = ()


def _equations(program: Any) -> Iterator[Any]:
    for equation in program.eqns:
        yield equation
        for inner in jax.tree.leaves(list(equation.params.values())):
            if hasattr(inner, "eqns"):
                yield from _equations(inner)


def rounds(program: Any) -> bool:
    """Whether a traced function does arithmetic on floats, which machines may round differently."""
    return any(
        each.primitive.name not in _EXACT and jnp.issubdtype(result.aval.dtype, jnp.inexact)
        for each in _equations(program)
        for result in each.outvars
    )


def is_harmless(program: Any) -> bool:
    """Whether it can be run at any observation: it calls no Python, and has no loop that might not end."""
    names = {each.primitive.name for each in _equations(program)}
    return not any(name in ("while", "debug_print") or name.endswith("callback") for name in names)


def _constants(program: Any) -> np.ndarray:
    written = [x.val for each in _equations(program) for x in each.invars if hasattr(x, "val")]
    numbers = [x for x in (*written, *program.consts) if jnp.issubdtype(jnp.result_type(x), jnp.number)]
    found = np.concatenate([[0, 1], *(np.ravel(x).real for x in numbers if np.size(x) <= _CONSTANTS)])
    return np.unique(found[np.abs(found) < 1e30].astype(np.float32))


def _draw(program: Any, whole: np.ndarray, domain: Domain, rng: np.random.Generator) -> np.ndarray:
    known, count = _constants(program), int(np.clip(_NUMBERS // len(whole), 8, _ROWS))
    shape = count, len(whole)
    at = rng.integers(len(known), size=shape)
    kinds = [
        known[at],
        known[at] + rng.random(shape) * np.diff(known, append=2 * known[-1])[at],
        known[at] * (1 + 0.05 * rng.normal(size=shape)),
        rng.normal(size=shape) * 10 ** rng.uniform(-2, 3, (count, 1)),
        rng.choice([-1, 1, 1], shape) * 10 ** rng.uniform(-3, 7, shape),
        rng.integers(4, size=shape),
    ]
    # Half of the rows are of one kind, as the entries of a real observation often are.
    kind = rng.integers(len(kinds), size=shape)
    kind[::2] = kind[::2, :1]
    rows = np.choose(kind, kinds)
    rows[:, whole] = np.round(rows[:, whole])
    for place, values in domain.ranges.items():
        spread = values.start + rng.permutation(count) * max(len(values), count) // count % len(values)
        rows[:, place] = spread
    for place in domain.optional:
        rows[rng.random(count) < 0.15, place] = np.nan
    return rows.astype(np.float32)


def make(
    program: Any, masks: Callable[[np.ndarray], np.ndarray], whole: np.ndarray, domain: Domain
) -> np.ndarray:
    """`float32[N, D]`, for the traced rules that give `masks`. `whole: bool[D]` marks the whole numbers."""
    rng = np.random.default_rng(0)
    rows = _draw(program, whole, domain, rng)
    answers, size = masks(rows), len(rows) // 8
    near, far = rng.integers(len(rows), size=(2, 64 * size))
    # Each pair follows one rule, so that a rule that seldom binds has its boundary found too.
    rule = rng.integers(answers.shape[1], size=len(near))
    apart = np.flatnonzero((answers[near, rule] != answers[far, rule]).any(-1))[:size]
    if not len(apart):
        return rows
    rule, side, near, far = (
        rule[apart],
        answers[near[apart], rule[apart]],
        rows[near[apart]],
        rows[far[apart]],
    )
    stepped = whole | np.isin(np.arange(len(whole)), list(domain.ranges))
    for _ in range(_HALVINGS):
        middle = np.where(np.isnan(far), near, (near + far) / 2)
        middle[:, stepped] = np.floor(middle[:, stepped])
        wide = (np.abs(near - far) > _GAP * np.abs(near + far)).any(1)
        same = (masks(middle)[np.arange(len(rule)), rule] == side).all(-1)
        near[wide & same], far[wide & ~same] = middle[wide & same], middle[wide & ~same]
    return np.concatenate([rows, near, far])
