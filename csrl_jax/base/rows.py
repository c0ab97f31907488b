"""A record as one row of 32-bit words, so that adding it is one write and a batch is one gather."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax import Array, lax
from jax.typing import DTypeLike


def _word_type(dtype: DTypeLike) -> DTypeLike:
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.float32
    return jnp.int32 if jnp.issubdtype(dtype, jnp.signedinteger) else jnp.uint32


@dataclass(frozen=True)
class RowFormat:
    """`layout` is a pytree of the shapes and types in a row. `read` needs a named tuple."""

    layout: Any

    @cached_property
    def width(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.layout))

    @property
    def columns(self) -> Any:
        """Where each leaf starts in a row."""
        leaves, tree = jax.tree.flatten(self.layout)
        return jax.tree.unflatten(tree, np.cumsum([0, *(leaf.size for leaf in leaves[:-1])]).tolist())

    def encode(self, row: ArrayTree) -> Array:
        words = (
            lax.bitcast_convert_type(x.astype(_word_type(x.dtype)), jnp.uint32) for x in jax.tree.leaves(row)
        )
        return jnp.concatenate([x.ravel() for x in words])

    def decode(self, words: Array | np.ndarray) -> Any:
        def leaf(start: int, like: jax.ShapeDtypeStruct) -> Array:
            wide = lax.bitcast_convert_type(words[..., start : start + like.size], _word_type(like.dtype))
            return wide.astype(like.dtype).reshape(*words.shape[:-1], *like.shape)

        return jax.tree.map(leaf, self.columns, self.layout)

    def read(self, rows: Array, slots: Array, names: Sequence[str]) -> tuple[Any, ...]:
        """Some neighbouring fields of the rows at `slots`. The rest of a row is not fetched."""
        part = RowFormat(tuple(getattr(self.layout, name) for name in names))
        start = jax.tree.leaves(getattr(self.columns, names[0]))[0]
        return part.decode(rows.at[slots, start : start + part.width].get(mode="promise_in_bounds"))

    def pack(self, records: Any) -> np.ndarray:
        """`encode` on the host, for N stacked records: `uint32[N, width]`."""
        leaves = jax.tree.leaves(records)
        words = [
            x.astype(kind).view(np.uint32).reshape(len(x), size)
            for x, (kind, size) in zip(leaves, self._kinds, strict=True)
        ]
        return np.concatenate(words, axis=1)

    def unpack(self, words: np.ndarray) -> Any:
        """`decode` on the host."""
        specs, tree = jax.tree.flatten(self.layout)
        parts = np.split(words, np.cumsum([x.size for x in specs[:-1]]), axis=1)
        return jax.tree.unflatten(
            tree,
            [
                part.view(kind).astype(x.dtype).reshape(len(words), *x.shape)
                for part, (kind, _), x in zip(parts, self._kinds, specs, strict=True)
            ],
        )

    @cached_property
    def _kinds(self) -> list[tuple[np.dtype, int]]:
        return [(np.dtype(_word_type(x.dtype)), x.size) for x in jax.tree.leaves(self.layout)]
