"""A peer's training loop as StableHLO. This runs in the peers' environment, whose JAX may be older."""

from pathlib import Path
from typing import Any

import jax
import jax.export
import jax.numpy as jnp

from scripts.benchmarks.peers import jax_runs

_TURNS = 100


def write(name: str, seeds: int, path: str) -> dict[str, Any]:
    """Export a loop of turns, with their updates, of all seeds under `vmap`.

    The file holds bare StableHLO, since our JAX no longer reads the older one's own serialisation.
    """
    loop = jax_runs.load(name)

    def start(seed: jax.Array) -> Any:
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), loop.init(jax.random.PRNGKey(seed)))

    types, structure = jax.tree.flatten(jax.eval_shape(jax.vmap(start), jnp.arange(seeds)))

    def advance(leaves: list[jax.Array]) -> list[jax.Array]:
        state = jax.tree.unflatten(structure, leaves)
        return jax.tree.leaves(jax.lax.fori_loop(0, _TURNS, lambda _, x: jax.vmap(loop.turn)(x), state))

    exported = jax.export.export(jax.jit(advance), platforms=["cuda"])(types)
    Path(path).write_bytes(exported.mlir_module_serialized)
    return {
        "types": [(x.shape, x.dtype.name) for x in types],
        "kept": exported.module_kept_var_idx,
        "convention": exported.calling_convention_version,
    }
