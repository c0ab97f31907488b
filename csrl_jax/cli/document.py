"""An experiment's TOML file with its overrides, as plain tables."""

import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from csrl_jax.base.errors import InputError

_SHORTHANDS = {"env": "name", "learner": "type", "selector": "type"}


def read(path: Path, overrides: Iterable[str]) -> dict[str, Any]:
    """The file's tables, after each `key=value` in turn. Shorthands are written out."""
    try:
        given = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    return layered(given, *map(_parse_override, overrides))


def layered(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Tables laid over one another: those inside them are merged, and lists are replaced."""
    document: dict[str, Any] = {}
    for layer in map(dict, layers):
        names = layer.get("methods")
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            # A list chooses among the methods, and keeps what is already said about them.
            before = document.pop("methods", None)
            layer["methods"] = {
                name: before.get(name, {}) if isinstance(before, dict) else {} for name in names
            }
        document = _merge(document, _expand(layer))
    return document


def _parse_override(text: str) -> dict[str, Any]:
    """A line of TOML. A value that is not TOML is text, so that a name needs no quotes."""
    try:
        if line := tomllib.loads(text):
            return line
    except tomllib.TOMLDecodeError:
        pass
    key, equals, value = text.partition("=")
    try:
        line = table = tomllib.loads(f"{key}{equals}0")
        while isinstance(table[name := next(iter(table))], dict):
            table = table[name]
    except (tomllib.TOMLDecodeError, StopIteration):
        raise InputError(f"--set takes key=value, such as learner.gamma=0.9, not {text!r}.") from None
    table[name] = value.strip()
    return line


def _expand(layer: dict[str, Any]) -> dict[str, Any]:
    expanded = _longhand(layer)
    if isinstance(layer.get("grid"), dict):
        expanded["grid"] = dict(_flatten(layer["grid"]))
    if isinstance(layer.get("methods"), dict):
        expanded["methods"] = {
            name: _longhand(method) if isinstance(method, dict) else method
            for name, method in layer["methods"].items()
        }
    if isinstance(layer.get("tasks"), dict):
        expanded["tasks"] = {
            name: _expand(task) if isinstance(task, dict) else task for name, task in layer["tasks"].items()
        }
    return expanded


def _longhand(table: dict[str, object]) -> dict[str, object]:
    return {
        key: {_SHORTHANDS[key]: value} if key in _SHORTHANDS and isinstance(value, str) else value
        for key, value in table.items()
    }


def _flatten(table: dict[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _merge(base: object, layer: object) -> Any:
    if not isinstance(base, dict) or not isinstance(layer, dict):
        return layer
    return base | {key: _merge(base.get(key), value) for key, value in layer.items()}
