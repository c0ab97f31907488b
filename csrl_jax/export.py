"""A policy as a program over named arrays, and its file, which holds no Python."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from csrl_jax import files
from csrl_jax.errors import InputError
from csrl_jax.inputs import Field, fields_of, read_mask

FORMAT_VERSION = 1
PLATFORMS = ("cpu", "cuda", "tpu")
NO_ACTION = np.iinfo(np.int32).min
"""What a program gives when it has no legal action. It is no valid index, even from the end."""

Program = Callable[[Mapping[str, Any]], tuple[Array, Array]]


def _export(program: Program, fields: Sequence[Field], platforms: Sequence[str]) -> jax.export.Exported:
    specs = {field.name: jax.ShapeDtypeStruct(field.shape, field.dtype) for field in fields}
    return jax.export.export(jax.jit(program, keep_unused=True), platforms=platforms)(specs)


@dataclasses.dataclass(frozen=True, eq=False)
class PortablePolicy:
    """A greedy policy that knows nothing of learners or rules. `load_policy` gives one.

    Attributes:
        restriction: the name of the restriction that it obeys.
        fields: the program's inputs. `has_info` is among them if it can do without `info`.
        program: from the inputs by name to `(action, ok)`. It can be traced by `jit` and `vmap`.
    """

    restriction: str
    num_actions: int
    fields: tuple[Field, ...]
    program: Program

    def __call__(
        self, obs: Any, *, state: Any = None, info: Any = None, mask: Any = None, step: Any = None
    ) -> int:
        """The action at one raw observation. `mask: bool[A]` is a hard mask for this call."""
        given = {"obs": obs, "state": state, "info": info or None, "has_info": bool(info), "step": step}
        given["mask"] = read_mask(mask, self.num_actions)
        blank = not info and any(field.name == "has_info" for field in self.fields)
        inputs = {
            field.name: np.zeros(field.shape, field.dtype)
            if blank and field.path[0] == "info"
            else field.read(given[str(field.path[0])])
            for field in self.fields
        }
        action = int(self.program(inputs)[0])
        if action != NO_ACTION:
            return action
        if not all(np.isfinite(inputs[field.name]).all() for field in self.fields if field.path[0] == "obs"):
            raise InputError("The observation is not finite.")
        raise InputError("The hard mask allows no action here, or the scaled observation is not valid.")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one `.npz` file that JAX alone can run, on a CPU, a GPU or a TPU."""
        try:
            exported = _export(self.program, self.fields, PLATFORMS)
        except (NotImplementedError, ValueError) as error:
            raise InputError(
                "This policy cannot be exported: its network, scaling and rules must be pure JAX, "
                f"with no call back into Python. ({error})"
            ) from error
        arrays = {"program": bytes(exported.serialize()), "stablehlo": exported.mlir_module_serialized}
        meta = {
            "restriction": self.restriction,
            "num_actions": self.num_actions,
            "inputs": [
                {"name": f.name, "path": f.path, "shape": f.shape, "dtype": np.dtype(f.dtype).name}
                for f in self.fields
            ],
            "platforms": PLATFORMS,
            "kept_inputs": exported.module_kept_var_idx,
            "jax": jax.__version__,
        }
        as_bytes = {name: np.frombuffer(blob, np.uint8) for name, blob in arrays.items()}
        files.save_arrays(Path(path), "policy", FORMAT_VERSION, as_bytes, meta)


def load_policy(path: str | os.PathLike[str]) -> PortablePolicy:
    """Open what `Policy.save` wrote. It needs neither the rules nor the network's code."""
    arrays, meta = files.load_arrays(Path(path), "policy", FORMAT_VERSION)
    fields = tuple(Field(tuple(f["path"]), tuple(f["shape"]), jnp.dtype(f["dtype"])) for f in meta["inputs"])
    # JAX reads its own wrapping of a module for six months, but the StableHLO inside for five
    # years. So this JAX wraps a function of the same signature, and the stored module replaces it.
    wrapping = _export(lambda _: (jnp.int32(0), jnp.bool(False)), fields, meta["platforms"])
    exported = dataclasses.replace(
        wrapping,
        mlir_module_serialized=arrays["stablehlo"].tobytes(),
        module_kept_var_idx=tuple(meta["kept_inputs"]),
    )
    return PortablePolicy(meta["restriction"], meta["num_actions"], fields, jax.jit(exported.call))


def flatten(function: Callable[..., Any], specs: Mapping[str, Any]) -> tuple[tuple[Field, ...], Program]:
    """`function(**specs)` as a program over named arrays: those that it uses, and all of `obs`."""
    fields, tree = fields_of(specs), jax.tree.structure(specs)
    jaxpr = jax.make_jaxpr(lambda arguments: function(**arguments))(specs).jaxpr
    read = {id(variable) for equation in jaxpr.eqns for variable in equation.invars}
    used = [f for f, v in zip(fields, jaxpr.invars, strict=True) if id(v) in read or f.path[0] == "obs"]

    def program(inputs: Mapping[str, Any]) -> tuple[Array, Array]:
        leaves = [inputs[f.name] if f in used else jnp.zeros(f.shape, f.dtype) for f in fields]
        return function(**jax.tree.unflatten(tree, leaves))

    return tuple(used), jax.jit(program)
