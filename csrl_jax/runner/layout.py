"""How a batch of runs lies in arrays, and across devices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from csrl_jax.base import xla
from csrl_jax.loop.accelerator import RUNS

T = TypeVar("T")
_DEVICES = "devices"


@dataclass(frozen=True)
class Layout:
    """One run as it is if `batch` is None. Otherwise `batch` runs under `vmap` on each device.

    Attributes:
        devices: those that share a batch. With fewer than two, the default device has it all.
    """

    batch: int | None
    devices: tuple[Any, ...] = ()

    @property
    def width(self) -> int:
        """The runs in a batch."""
        return (self.batch or 1) * max(1, len(self.devices))

    @property
    def sharding(self) -> NamedSharding | None:
        if len(self.devices) < 2:
            return None
        return NamedSharding(Mesh(np.array(self.devices), (_DEVICES,)), PartitionSpec(_DEVICES))

    def spread(self, chunk: Callable[..., T]) -> Callable[..., T]:
        """`chunk(settings, state, goal, rounds)` for a batch. All runs share `rounds`.

        Runs consult each other only within a `vmap`, so each device's loop runs on its own.
        """
        if self.batch is None:
            return chunk
        chunk = jax.vmap(chunk, in_axes=(0, 0, 0, None), axis_name=RUNS)
        if self.sharding is None:
            return chunk
        mesh, split = self.sharding.mesh, self.sharding.spec
        # The check would have every loop's constant first carry marked as varying by device.
        return jax.shard_map(
            xla.self_contained(chunk),
            mesh=mesh,
            in_specs=(split, split, split, PartitionSpec()),
            out_specs=split,
            check_vma=False,
        )

    def specs(self, run: T) -> T:
        """The types of a batch, from those of one run."""
        if self.batch is None:
            return run
        shape, sharding = (self.width,), self.sharding
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(shape + x.shape, x.dtype, sharding=sharding), run)

    def lower(
        self, traced: jax.stages.Traced, platforms: tuple[str, ...] | None = None
    ) -> jax.stages.Lowered:
        """Lower a function made by `spread`."""
        return (
            xla.lower_sharded(traced, platforms)
            if self.sharding
            else traced.lower(lowering_platforms=platforms)
        )

    def join(self, runs: Sequence[T]) -> T:
        """One tree per run as a batch on its devices. A short batch repeats its last run."""
        if self.batch is None:
            return jax.device_put(runs[0])
        padded, sharding = [*runs, *[runs[-1]] * (self.width - len(runs))], self.sharding

        def stack(*leaves: jax.Array) -> jax.Array:
            is_key = jax.dtypes.issubdtype(leaves[0].dtype, jax.dtypes.prng_key)
            return jax.device_put((jnp if is_key else np).stack(leaves), sharding)

        return jax.tree.map(stack, *padded)

    def split(self, batch: Any, count: int) -> list[Any]:
        """The first `count` runs of a batch, on the host."""
        batch = jax.device_get(batch)
        if self.batch is None:
            return [batch]
        return [jax.tree.map(lambda x, run=run: x[run, ...], batch) for run in range(count)]
