"""Bringing what earlier releases stored of a run's learners and memory to today's form."""

import math
from typing import Protocol

import jax
import numpy as np
from chex import ArrayTree

from csrl_jax.learners.replay import Ring
from csrl_jax.learners.ucrl.sparse import LARGE

Arrays = dict[str, np.ndarray]


class Learned(Protocol):
    """The parts of a run that are upgraded here, with today's shapes."""

    @property
    def store(self) -> ArrayTree: ...

    @property
    def learners(self) -> ArrayTree: ...

    @property
    def copies(self) -> ArrayTree: ...


def _edges(arrays: Arrays) -> Arrays:
    """A large table of UCRL's now lists the moves that it has seen."""
    moves = arrays.get(".store.moves", np.empty(0))
    if moves.ndim != 1 or len(moves) < LARGE or ".store.edges.size" in arrays:
        return arrays
    seen = np.flatnonzero(moves).astype(np.int32)
    entries = np.pad(seen, (0, len(moves) + 1 - len(seen)))
    return arrays | {".store.edges.entries": entries, ".store.edges.size": np.array(len(seen), np.int32)}


def _shared_rows(arrays: Arrays) -> np.ndarray:
    """The rows of `AutoDQN`, which had its four numbers and `sharing` before the observations."""
    _, heads, outputs, _ = arrays[".learners.states.network.params.rows"].shape
    cuts = [4 + math.ceil(heads / 32), -heads * math.ceil((outputs - 1) / 32)]
    numbers, observations, masks = np.split(arrays[".store.rows"], cuts, axis=1)
    return np.concatenate([observations, numbers, masks], axis=1)


def _rings(arrays: Arrays, store: ArrayTree) -> Arrays:
    """Each replay kept its ring among its own fields, with whole episodes one after the other."""
    arrays = dict(arrays)
    if {".store.rows", ".store.largest_reward", ".learners.states.network.params.rows"} <= arrays.keys():
        arrays[".store.rows"] = _shared_rows(arrays)
    for path, ring in jax.tree.leaves_with_path(store, is_leaf=lambda x: isinstance(x, Ring)):
        if isinstance(ring, Ring):
            owner = ".store" + jax.tree_util.keystr(path[:-1])
            for old, new in {"rows": "ring.rows", "total": "ring.total", "rings": "queues"}.items():
                if f"{owner}.{old}" in arrays:
                    arrays[f"{owner}.{new}"] = arrays.pop(f"{owner}.{old}")
            if ring.links is not None:  # no return follows the link of an episode's last row
                arrays.setdefault(f"{owner}.ring.links", np.ones(ring.links.shape, np.int32))
    return arrays


def upgrade(arrays: Arrays, like: Learned) -> Arrays:
    """A run's `arrays` with those under `.store`, `.learners` and `.copies` in today's form."""
    return _rings(_edges(arrays), like.store)
