"""Turning a failure in the user's code into a short `InputError` that says where it is."""

import contextlib
import functools
import inspect
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from csrl_jax.base.errors import InputError

T = TypeVar("T")
_PLUMBING = {"csrl_jax", "jax", "jaxlib", "numpy", "flax", "chex", "contextlib", "functools", "importlib"}
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_ADVICE = (
    "Write it with jax.numpy: `jnp.where` for `if`, `&`, `|`, `~` for `and`, `or`, `not`, "
    "and `x = x.at[i].set(y)` for `x[i] = y`."
)


def _place(name: str, file: str | None, line: int | None) -> str:
    return f"`{name}` ({file}, line {line})"


def definition(function: Callable[..., object]) -> str:
    """A function's name, with the file and line where it is defined."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return definition(function.func)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if code is None:
        return f"`{getattr(function, '__name__', type(function).__name__)}`"
    return _place(code.co_name, code.co_filename, code.co_firstlineno)


def _origin(error: Exception) -> str | None:
    """The innermost line of the user's that led to `error`, or else that of an installed package."""
    if isinstance(error, SyntaxError) and error.filename and not error.filename.startswith("<"):
        return _place("<module>", error.filename, error.lineno)
    lines = [
        (frame.f_code.co_name, frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _PLUMBING
        and not frame.f_code.co_filename.startswith("<frozen")
    ]
    lines = [line for line in lines if not line[1].startswith(_INSTALLED)] or lines
    return _place(*lines[-1]) if lines else None


def _needs_values(error: BaseException | None) -> bool:
    """Whether `error` comes from treating a traced array as a NumPy one. NumPy wraps some of these."""
    return error is not None and (
        isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
        or "arrays are immutable" in str(error)
        or _needs_values(error.__cause__)
    )


@contextlib.contextmanager
def explained(label: str, passing: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Report what the user's code raises as a mistake in `label`. The original stays as the cause.

    An `InputError` already says what is wrong, so it passes, as do the types in `passing`.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, (InputError, MemoryError, *passing)):
            raise
        where, kind = _origin(error), type(error).__name__
        where = f" in {where}" if where else ""
        if _needs_values(error):
            raise InputError(f"{label} cannot be compiled{where}. {_ADVICE} ({kind})") from error
        text = str(error.msg if isinstance(error, SyntaxError) else error).strip().partition("\n")[0]
        raise InputError(f"{label} failed{where}: {kind}: {text:.300}".removesuffix(": ")) from error


def as_returned_array(function: Callable[..., object], value: object) -> Array:
    """`value`, which the user's `function` returned, as an array."""
    if value is None:
        raise InputError(f"{definition(function)} returned nothing. It may lack a `return`.")
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError):
        raise InputError(
            f"{definition(function)} returned a {type(value).__name__}, which is not an array of numbers."
        ) from None


def as_returned_number(
    function: Callable[..., object], value: object, dtype: DTypeLike = jnp.float32
) -> Array:
    """The same, for a single number."""
    array = as_returned_array(function, value)
    if array.size != 1:
        raise InputError(f"{definition(function)} gave shape {array.shape} where one number is needed.")
    return array.astype(dtype).reshape(())


def as_returned_arrays(function: Callable[..., object], value: object) -> Any:
    """The same, for dicts and tuples of arrays."""
    if not jax.tree.leaves(value):
        return as_returned_array(function, None)
    return jax.tree.map(functools.partial(as_returned_array, function), value)


def guarded(
    label: str, function: object, read: Callable[[Callable[..., object], object], T]
) -> Callable[..., T]:
    """The setting `label`, a function, with its failures explained and its result put through `read`."""
    if not callable(function):
        raise InputError(f"{label} must be a function, not {function!r:.80}.")

    @functools.wraps(function, updated=())
    def call(*arguments: object) -> T:
        with explained(label):
            return read(function, function(*arguments))

    return call
