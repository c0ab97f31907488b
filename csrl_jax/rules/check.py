"""Checking a restriction set on sampled states, and inferring its order from them."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from chex import ArrayTree

from csrl_jax.base.errors import InputError
from csrl_jax.rules.sets import UNRESTRICTED, Restrictions

_EXAMPLE = " Example observation: "


class Samples(NamedTuple):
    """N states at which an action had to be chosen.

    Attributes:
        owner: `int[N]`, the restriction that was followed to reach each; -1 if that is not known.
        written: `bool[N, K, A]`, the masks before any fallback.
        hard: `bool[N, A]`.
        after, reward: what the next step led to, with only the fields that rules read.
        moves: the environment's states, and the actions that were taken at them.
        replay: from at most N `moves` to what a reset gives, and what each move leads to, by name.
    """

    obs: Any
    owner: Any
    written: Any
    hard: Any
    after: Any = None
    reward: Any = None
    moves: Any = None
    replay: Any = None


@dataclass(frozen=True)
class Finding:
    """A likely mistake in a rule: `kind` is `"duplicate"`, `"never binds"` or `"allows nothing"`."""

    kind: str
    rule: str
    example: ArrayTree
    message: str

    def __str__(self) -> str:
        return f"{self.message}{_EXAMPLE}{show(self.example)}"


def without_example(warning: str) -> str:
    """A finding's text, less its example, which may be a person's row."""
    return warning.partition(_EXAMPLE)[0]


def show(obs: object) -> str:
    with np.printoptions(precision=4, threshold=64, suppress=True, linewidth=10_000):
        return str(jax.tree.map(lambda x: str(np.asarray(x)), obs))


def examine(restrictions: Restrictions, samples: Samples) -> tuple[Restrictions, list[Finding]]:
    """The set with its order inferred or verified, and what looks wrong with its rules."""
    names, hard = restrictions.names, samples.hard
    masks = samples.written & hard[:, None]

    def example(where: np.ndarray) -> ArrayTree:
        return jax.tree.map(lambda x: x[np.argmax(where)], samples.obs)

    if (stuck := ~hard.any(-1)).any():
        raise InputError(
            f"The hard mask allows no action at the observation {show(example(stuck))}, "
            "or a NaN let one through it there."
        )

    # covers[j, k]: in every sample, j allows all that k allows.
    bits = np.packbits(masks.swapaxes(0, 1).reshape(len(names), -1), axis=1)
    covers, known = np.array([~(bits & ~row).any(1) for row in bits]), restrictions.looser
    index = {name: k for k, name in enumerate(names)}
    for looser, tighter in sorted(restrictions.order or ()):
        if not covers[j := index[looser], k := index[tighter]]:
            broken = (masks[:, k] & ~masks[:, j]).any(-1)
            raise InputError(
                f"`order` says that {looser!r} is looser than {tighter!r}, but it forbids an action that "
                f"{tighter!r} allows at the observation {show(example(broken))}."
            )

    findings, everywhere = [], np.ones(len(hard), bool)
    binds = (masks != hard[:, None]).any((0, 2))
    for k, name in enumerate(names):
        if name != UNRESTRICTED and not binds[k]:
            message = f"Rule {name!r} forbids nothing in {len(hard)} sampled states."
            findings.append(Finding("never binds", name, example(everywhere), message))
        if (empty := (samples.owner == k) & ~masks[:, k].any(-1)).any():
            message = (
                f"Rule {name!r} allows no action in a state that it leads to; all legal ones are used there."
            )
            findings.append(Finding("allows nothing", name, example(empty), message))
    twins = np.triu(covers & covers.T & ~known & ~known.T & binds, 1)
    for k in np.flatnonzero(twins.any(0)).tolist():
        first = names[np.argmax(twins[:, k])]
        message = f"Rules {first!r} and {names[k]!r} agree in all {len(hard)} sampled states."
        findings.append(Finding("duplicate", names[k], example((masks[:, k] != hard).any(-1)), message))

    if restrictions.order is None:
        strict = (covers & ~covers.T) | known
        restrictions = replace(
            restrictions, order=frozenset((names[j], names[k]) for j, k in np.argwhere(strict))
        )
    return restrictions, findings
