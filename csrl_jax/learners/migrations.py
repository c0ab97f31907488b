"""Bringing what earlier releases stored of a run's learners and memory to today's form."""

import math
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree

from csrl_jax.base import trees
from csrl_jax.base.control import first, stack_of_one
from csrl_jax.base.masks import unpack
from csrl_jax.base.rows import RowFormat
from csrl_jax.base.spaces import fitting_encoder, map_arrays
from csrl_jax.learners.auto.heads import Weights
from csrl_jax.learners.auto.learner import AutoState
from csrl_jax.learners.auto.linear import DRAWS
from csrl_jax.learners.auto.replay import SharedBuffer
from csrl_jax.learners.auto.trust import Head, Posterior
from csrl_jax.learners.replay import Ring
from csrl_jax.learners.ucrl.sparse import LARGE

Arrays = dict[str, np.ndarray]


class Learned(Protocol):
    """The parts of a run that are upgraded here, with today's shapes."""

    @property
    def store(self) -> ArrayTree: ...

    @property
    def learners(self) -> Any: ...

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


def _columns(space: object, obs: ArrayTree) -> tuple[np.ndarray, np.ndarray]:
    """For each input of today, the raw one behind it, and the value that it marks if one-hot or else NaN."""
    values: list[np.ndarray] = []
    for part, spec in zip(jax.tree.leaves(map_arrays(lambda x: x, space)), jax.tree.leaves(obs), strict=True):
        sizes = getattr(part, "nvec", part.n if hasattr(part, "n") and part.shape == () else None)
        if sizes is None:
            values += [np.full(1, np.nan)] * spec.size
        else:
            starts = np.broadcast_to(getattr(part, "start", 0), np.shape(sizes))
            values += map(np.arange, np.ravel(starts), np.ravel(starts + sizes))
    return np.repeat(np.arange(len(values)), list(map(len, values))), np.concatenate(values)


def one_hot(arrays: Arrays, like: Learned, space: object, obs: ArrayTree) -> Arrays:
    """Before `upgrade`: a sweep whose networks saw the discrete parts of `obs` as numbers, made one-hot.

    The networks keep their values, since the row for the state s is s times the old row.
    """
    name = ".store.rows" if ".store.rows" in arrays else ".store.buffer.rows"
    ring = jax.tree.leaves(like.store, is_leaf=lambda x: isinstance(x, Ring))[:1]
    if name not in arrays or isinstance(like.store, SharedBuffer):
        return arrays
    if not (ring and isinstance(ring[0], Ring) and fitting_encoder(space, obs, False)):
        return arrays
    (sources, values), raw, arrays = _columns(space, obs), RowFormat(obs), dict(arrays)
    if not 0 < ring[0].rows.shape[1] - arrays[name].shape[1] == 2 * (len(sources) - raw.width):
        return arrays
    hot, one = ~np.isnan(values), np.float32(1).view(np.uint32)

    def encoded(words: np.ndarray) -> np.ndarray:
        numbers = np.hstack([np.reshape(x, (len(words), -1)) for x in jax.tree.leaves(raw.decode(words))])
        return np.where(hot, (numbers[:, sources] == values) * one, words[:, sources])

    before, after, rest = np.split(arrays[name], [raw.width, 2 * raw.width], axis=1)
    arrays[name] = np.hstack([encoded(before), encoded(after), rest])
    for path in [path for path in arrays if path.endswith("['Dense_0']['kernel']")]:
        kernel = arrays[path][:, sources]
        if ".square" in path:  # a state's gradient is now like the bias's, however large its number
            new = arrays[path.replace("kernel", "bias")][:, None]
        else:
            new = (0 if ".mean" in path else values[:, None]) * kernel
        arrays[path] = np.where(hot[:, None], new, kernel).astype(kernel.dtype)
    return arrays


def upgrade(arrays: Arrays, like: Learned) -> Arrays:
    """A run's `arrays` with those under `.store`, `.learners` and `.copies` in today's form."""
    return _rings(_edges(arrays), like.store)


def with_posterior(arrays: Arrays, like: Learned) -> Arrays:
    """`AutoDQN` had only its network, which goes on acting alone until it has been tested.

    Its rows said only which restrictions allowed the action. Each of those now allows every action there, and
    each of the others none, so that no mask of an old row counts as evidence.
    """
    spec, home = like.learners.states, ".learners.states"
    if (
        not isinstance(spec, AutoState)
        or f"{home}.posterior.trust" in arrays
        or ".store.ring.rows" not in arrays
    ):
        return arrays
    (_, heads, outputs, _), (_, draws, rules, _) = (
        spec.network.params.rows.shape,
        spec.posterior.fit.linear.rules.shape,
    )
    words, arrays = math.ceil((outputs - 1) / 32), dict(arrays)
    cuts = [-heads * words - math.ceil(heads / 32), -heads * words]
    before, bits, after = np.split(arrays[".store.ring.rows"], cuts, axis=1)
    allows = np.repeat(np.asarray(unpack(jnp.asarray(bits), heads)), words, axis=1)
    arrays[".store.ring.rows"] = np.hstack([before, allows * np.uint32(2**32 - 1), after])
    for prefix in [home] + [".copies"] * (like.copies is not None):
        own = {name.removeprefix(prefix): x for name, x in arrays.items()}
        network, inputs, values, _ = first(
            trees.from_arrays(own, AutoState._make([*spec[:3], None]), "This file")
        )
        rival = Head(Weights(network.params.torso, *first(network.params[1:])), inputs, values)
        posterior = Posterior.blank(jax.random.key(0), rival, rules, draws > 1 + DRAWS)
        added = trees.to_arrays(stack_of_one(posterior._replace(trust=jnp.float32(1))))
        arrays |= {f"{prefix}.posterior{name}": x for name, x in added.items()}
    return arrays
