"""A policy as a program over named arrays, and its file, which holds no Python."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from csrl_jax.base import files, xla
from csrl_jax.base.columns import Columns
from csrl_jax.base.errors import InputError
from csrl_jax.base.inputs import Field, as_path, as_traced, by_action, fields_of, with_columns
from csrl_jax.base.names import parts_of
from csrl_jax.rules.sets import NAN_ADVICE

FORMAT_VERSION = 2
PLATFORMS = ("cpu", "cuda", "tpu")
NO_ACTION = np.iinfo(np.int32).min
"""What a program gives when it has no legal action. It is no valid index, even from the end."""

Program = Callable[[Mapping[str, ArrayLike]], tuple[Array, Array]]

_FIRST_CONVENTION = 10
"""The calling convention of files that record none: that of jax 0.10 and 0.11."""


def _precision(fields: Sequence[Field]) -> contextlib.AbstractContextManager[object]:
    """64-bit mode, if JAX would otherwise narrow one of these inputs."""
    narrowed = any(jax.dtypes.canonicalize_dtype(field.dtype) != field.dtype for field in fields)
    return jax.enable_x64(True) if narrowed else contextlib.nullcontext()


def _export(program: Program, fields: Sequence[Field], platforms: Sequence[str]) -> jax.export.Exported:
    with _precision(fields):
        specs = {field.name: jax.ShapeDtypeStruct(field.shape, field.dtype) for field in fields}
        return jax.export.export(jax.jit(program), platforms=platforms)(specs)


def _at_any_precision(program: Program, fields: Sequence[Field]) -> Program:
    """`program` for callers in either of JAX's modes, whose numbers may be wider or narrower than its own."""

    def fit(value: ArrayLike, dtype: np.dtype) -> Array:
        given = jnp.asarray(value)
        return given.astype(dtype) if given.dtype.kind == np.dtype(dtype).kind else given

    compiled = jax.jit(lambda inputs: program({f.name: fit(inputs[f.name], f.dtype) for f in fields}))

    def call(inputs: Mapping[str, ArrayLike]) -> tuple[Array, Array]:
        with _precision(fields):
            return compiled(inputs)

    return call


@dataclasses.dataclass(frozen=True, eq=False)
class PortablePolicy:
    """A greedy policy that knows nothing of learners or rules. `load_policy` gives one.

    Attributes:
        restriction: the name of the restriction that it obeys.
        fields: the program's inputs. `has_info` is among them if it can do without `info`.
        program: from the inputs by name to `(action, ok)`. It can be traced by `jit` and `vmap`.
        columns: the names of the observation's entries; None if they are not known.
        actions: the actions' labels, in the order of a mask. A file of format 1 has None.
    """

    restriction: str
    num_actions: int
    fields: tuple[Field, ...]
    program: Program
    columns: Columns | None = None
    actions: tuple[Hashable, ...] | None = None

    def _find(
        self, obs: object, state: object, info: object, mask: object, step: object
    ) -> list[tuple[Field, object]]:
        """Each input, with the argument that holds it."""
        has_info = info is not None and parts_of(info) != []
        labels = self.actions or range(self.num_actions)
        given = {"obs": obs, "state": state, "info": info if has_info else None, "has_info": has_info}
        given["mask"] = np.ones(self.num_actions, bool) if mask is None else by_action("`mask`", mask, labels)
        given["step"] = step
        blank = not has_info and any(field.name == "has_info" for field in self.fields)
        return [
            (field._replace(path=(field.name,)), np.zeros(field.shape, field.dtype))
            if blank and field.path[0] == "info"
            else (field, given[str(field.path[0])])
            for field in self.fields
        ]

    def decide(
        self,
        obs: object,
        *,
        state: object = None,
        info: object = None,
        mask: object = None,
        step: ArrayLike | None = None,
    ) -> tuple[Array, Array]:
        """`(action, ok)`, as a pure function for `jit` and `vmap`. See `Policy.decide`."""
        inputs = {}
        fits: bool | Array = True
        for field, argument in self._find(obs, state, info, mask, step):
            inputs[field.name], fit = as_traced(field.name, field.locate(argument), field.shape, field.dtype)
            fits &= fit
        action, ok = self.program(inputs)
        return jnp.where(fits, action, NO_ACTION), ok & fits

    def __call__(
        self,
        obs: object,
        *,
        state: object = None,
        info: object = None,
        mask: object = None,
        step: ArrayLike | None = None,
    ) -> int:
        """The action at one raw observation. `mask: bool[A]` is a hard mask for this call."""
        inputs = {field.name: field.read(x) for field, x in self._find(obs, state, info, mask, step)}
        action = int(self.program(inputs)[0])
        if action != NO_ACTION:
            return action
        for field in self.fields:
            array = inputs[field.name]
            if field.columns:
                field.columns.check(array.ravel())
            if field.path[0] == "obs" and (np.isinf(array) if field.columns else ~np.isfinite(array)).any():
                raise InputError("The observation is not finite.")
        message = "The hard mask allows no action here, or the observation, once scaled, is not valid."
        if nans := [f"`{name}`" for name, array in inputs.items() if np.isnan(array).any()]:
            message += (
                f" There is a NaN in {', '.join(nans)}, and a NaN never lets an action through a hard "
                f"mask. {NAN_ADVICE}"
            )
        raise InputError(message)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one `.npz` file that JAX alone can run, on a CPU, a GPU or a TPU."""
        try:
            exported = xla.export_without_locations(lambda: _export(self.program, self.fields, PLATFORMS))
        except (NotImplementedError, ValueError) as error:
            raise InputError(
                "This policy cannot be exported: its network, scaling and rules must be pure JAX, "
                f"with no call back into Python. ({error})"
            ) from error
        arrays = {"program": bytes(exported.serialize()), "stablehlo": exported.mlir_module_serialized}
        meta = {
            "restriction": self.restriction,
            "num_actions": self.num_actions,
            "columns": self.columns.stored() if self.columns else None,
            "actions": self.actions and [_stored(label) for label in self.actions],
            "inputs": [
                {"name": f.name, "path": f.path, "shape": f.shape, "dtype": np.dtype(f.dtype).name}
                for f in self.fields
            ],
            "platforms": PLATFORMS,
            "kept_inputs": exported.module_kept_var_idx,
            "calling_convention": exported.calling_convention_version,
            "jax": jax.__version__,
        }
        as_bytes = {name: np.frombuffer(blob, np.uint8) for name, blob in arrays.items()}
        files.save_arrays(as_path(path), "policy", FORMAT_VERSION, as_bytes, meta)


def _stored(label: Hashable) -> Hashable:
    """A label as JSON can hold it: a number, a flag, or else text."""
    label = label.item() if isinstance(label, np.number | np.bool_) else label
    return (
        label if type(label) in (bool, int) or (type(label) is float and np.isfinite(label)) else str(label)
    )


def load_policy(path: str | os.PathLike[str]) -> PortablePolicy:
    """Open what `Policy.save` wrote. It needs neither the rules nor the network's code."""
    arrays, meta = files.load_arrays(as_path(path), "policy", FORMAT_VERSION)
    fields = tuple(Field(tuple(f["path"]), tuple(f["shape"]), jnp.dtype(f["dtype"])) for f in meta["inputs"])
    convention = meta.get("calling_convention", _FIRST_CONVENTION)
    oldest = jax.export.minimum_supported_calling_convention_version
    newest = jax.export.maximum_supported_calling_convention_version
    if not oldest <= convention <= newest:
        raise InputError(
            f"{path} was written by jax {meta['jax']} with calling convention {convention}, and jax "
            f"{jax.__version__} runs only {oldest} to {newest}. Open it with a JAX nearer to that one."
        )
    exported = xla.import_module(
        arrays["program"].tobytes(),
        arrays["stablehlo"].tobytes(),
        lambda: _export(lambda _: (jnp.int32(0), jnp.bool(False)), fields, meta["platforms"]),
        meta["kept_inputs"],
        convention,
    )
    program = _at_any_precision(jax.custom_batching.sequential_vmap(exported.call), fields)
    columns = Columns.from_stored(meta["columns"]) if meta.get("columns") else None
    actions = tuple(meta["actions"]) if meta.get("actions") else None
    named = tuple(with_columns(fields, columns))
    return PortablePolicy(meta["restriction"], meta["num_actions"], named, program, columns, actions)


def flatten(
    function: Callable[..., tuple[Array, Array]], specs: Mapping[str, object], columns: Columns | None
) -> tuple[tuple[Field, ...], Program]:
    """`function(**specs)` as a program over named arrays: those that it uses, and all of `obs`."""
    fields, tree = fields_of(specs, columns), jax.tree.structure(specs)
    read = xla.inputs_read(lambda arguments: function(**arguments), specs)
    used = [field for field, is_read in zip(fields, read, strict=True) if is_read or field.path[0] == "obs"]

    def program(inputs: Mapping[str, ArrayLike]) -> tuple[Array, Array]:
        leaves = [inputs[f.name] if f in used else jnp.zeros(f.shape, f.dtype) for f in fields]
        return function(**jax.tree.unflatten(tree, leaves))

    return tuple(used), jax.jit(program)
