"""The states that an agent keeps as it goes, for the fingerprint of its functions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from csrl_jax.base import trees
from csrl_jax.rules.rule import View
from csrl_jax.serving.reader import Reader, stack

_MOST = 128


def is_probe(view: View) -> bool:
    """Only finite views serve: a terminal one may hold NaNs, whose responses cannot be compared."""
    return all(np.isfinite(x).all() for x in jax.tree.leaves(view.obs))


@dataclass
class Probes:
    """Views with their rewards, evenly spread over all that were offered."""

    kept: list[tuple[View, Any]] = field(default_factory=list)
    offered: int = 0
    stride: int = 1

    def offer(self, view: View, reward: Any) -> None:
        if self.offered % self.stride == 0:
            self.kept.append((view, reward))
            if len(self.kept) > _MOST:
                self.kept, self.stride = self.kept[::2], 2 * self.stride
        self.offered += 1

    @property
    def stacked(self) -> Any:
        """The views and the rewards, or None."""
        return stack(self.kept) if self.kept else None

    def described(self) -> dict[str, Any]:
        """The JSON data that `restore` needs beside the fingerprint."""
        meta: dict[str, Any] = {"count": len(self.kept), "offered": self.offered, "stride": self.stride}
        if self.kept:
            meta["info"] = jax.tree.map(
                lambda x: [(len(self.kept), *x.shape), x.dtype.name], self.kept[0][0].info
            )
        return meta

    @classmethod
    def restore(cls, reader: Reader, arrays: Mapping[str, np.ndarray], meta: Any, source: object) -> "Probes":
        count, kept = meta["count"], []
        if count:
            spec = jax.ShapeDtypeStruct
            info = jax.tree.map(
                lambda x: spec(tuple(x[0]), x[1]), meta["info"], is_leaf=lambda x: isinstance(x, list)
            )
            views = jax.tree.map(lambda x: spec((count, *x.shape), x.dtype), reader.spec)._replace(info=info)
            found = trees.from_arrays(arrays, {"probes": (views, spec((count,), np.float32))}, source)
            kept = [jax.tree.map(lambda x, i=i: x[i], found["probes"]) for i in range(count)]
        return cls(kept, meta["offered"], meta["stride"])
