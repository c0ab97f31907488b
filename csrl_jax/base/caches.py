"""The folder that keeps compiled code between runs. Everything in it is safe to delete."""

import contextlib
import functools
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import jax
import platformdirs

from csrl_jax.base import xla

_FOLDER = "jax_compilation_cache_dir"
_SETTINGS = {
    # Each with JAX's default and ours. A value that the user has changed is left alone.
    "jax_persistent_cache_min_compile_time_secs": (1.0, 0.2),
    "jax_compilation_cache_max_size": (-1, 2**31),
}


@functools.cache
def _temporary() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="csrl-jax-")


def directory(name: str) -> Path:
    """A folder in the user's cache. If that cannot be written, one that lasts as long as this process."""
    with contextlib.suppress(OSError, RuntimeError):
        path = platformdirs.user_cache_path("csrl-jax", appauthor=False).expanduser() / name
        path.mkdir(parents=True, exist_ok=True)
        if os.access(path, os.W_OK):
            return path
    return Path(_temporary().name)


class _Compilations:
    """JAX has one cache for the whole process, so it is ours only while some thread of ours compiles."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._found: dict[str, object] = {}

    def _set(self, values: dict[str, object]) -> None:
        for name, value in values.items():
            jax.config.update(name, value)
        if values:
            xla.reopen_compilation_cache()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            now = jax.config.values
            wanted = now["jax_enable_compilation_cache"] and not xla.plain.value
            if not self._users and now[_FOLDER] is None and wanted:
                ours: dict[str, object] = {
                    k: new for k, (default, new) in _SETTINGS.items() if now[k] == default
                }
                ours[_FOLDER] = str(directory("programs"))
                self._found = {name: now[name] for name in ours}
                self._set(ours)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._set(self._found)
                    self._found = {}


compilations = _Compilations()
"""Within this context, compiled programs are kept, in the user's own JAX cache if there is one."""
