"""Checking TOML values against the type hints of the parameters that they fill."""

import inspect
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

import pydantic

from csrl_jax.base.errors import InputError, check_choice
from csrl_jax.base.user_code import explained
from csrl_jax.cli.references import References, is_reference

_PLAIN = (bool, int, float, str, list, dict, tuple, typing.Literal)
_STRICT = pydantic.ConfigDict(strict=True)
_WANTED = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text",
    "list_type": "a list",
    "tuple_type": "a list",
    "dict_type": "a table",
    "missing": "a longer list",
    "too_long": "a shorter list",
}
"""Pydantic's kinds of error, in TOML's words."""


def _options(hint: object) -> list[Any]:
    """The alternatives of a hint, apart from None, which TOML cannot write."""
    union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return [option for option in (typing.get_args(hint) if union else [hint]) if option is not type(None)]


def _is_plain(hint: object) -> bool:
    """Whether TOML can write a value of this type."""
    return (typing.get_origin(hint) or hint) in _PLAIN


def _frozen(value: object) -> object:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def checked(where: str, value: object, hint: object) -> Any:
    """`value`, with lists as tuples, if it is of the type `hint`."""
    wanted = []
    for option in _options(hint):
        if option is not Any and not _is_plain(option):
            wanted.append('a Python object named as "file.py:name"')
            continue
        try:
            given = value if list in (option, typing.get_origin(option)) else _frozen(value)
            return _frozen(pydantic.TypeAdapter(option, config=_STRICT).validate_python(given))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            path = first["loc"][: -1 if first["type"] == "missing" else None]
            within = "".join(f"a list whose item {i + 1} is " for i in path if isinstance(i, int))
            wanted.append(within + _WANTED.get(first["type"], first["msg"].removeprefix("Input should be ")))
    shown = str(value).lower() if isinstance(value, bool) else repr(value)
    raise InputError(f"{where} must be {' or '.join(dict.fromkeys(wanted))}, not {shown}.")


def table(where: str, value: object, hints: Mapping[str, object]) -> dict[str, Any]:
    """A table with no other keys than those of `hints`, and each value checked against its own."""
    given = checked(where, value, dict)
    for key in given:
        check_choice(f"key in [{where}]" if where else "key", key, hints)
    return {key: checked(f"{where}.{key}".lstrip("."), item, hints[key]) for key, item in given.items()}


def argument(where: str, value: object, hint: object, references: References) -> Any:
    """As `checked`, but a parameter that is not plain data may be given as `file.py:name`."""
    if is_reference(value) and not all(map(_is_plain, _options(hint))):
        return references.find(where, value)
    return checked(where, value, hint)


def parameters(function: Callable[..., object]) -> dict[str, Any]:
    """The type of each named parameter of a function or class."""
    declared = inspect.signature(function).parameters
    try:
        hints = typing.get_type_hints(function)
        hints |= typing.get_type_hints(inspect.getattr_static(function, "__init__"))
    except NameError:  # hints that only a type checker can resolve
        hints = {}
    return {
        name: hints.get(name, Any)
        for name, parameter in declared.items()
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }


def arguments(
    where: str, table: Mapping[str, object], function: Callable[..., object], references: References
) -> dict[str, Any]:
    """The table `where` as keyword arguments of `function`."""
    hints = parameters(function)
    if not any(p.kind == p.VAR_KEYWORD for p in inspect.signature(function).parameters.values()):
        for key in table:
            if not hints:
                raise InputError(f"Unknown key {key!r}: [{where}] takes none here.")
            check_choice(f"key in [{where}]", key, hints)
    return {
        key: argument(f"{where}.{key}", value, hints.get(key, Any), references)
        for key, value in table.items()
    }


def build(
    where: str,
    table: Mapping[str, object],
    function: Callable[..., object],
    references: References,
    label: str = "",
) -> Any:
    """Call `function` with the table `where`. `label` names the call if it fails."""
    given = arguments(where, table, function, references)
    try:
        inspect.signature(function).bind(**given)
    except TypeError as error:
        raise InputError(f"[{where}] is {error}.") from None
    with explained(label or f"Making [{where}]"):
        return function(**given)
