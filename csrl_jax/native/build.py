"""Compiling the kernel for this machine's processor, on first use."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
import threading
from importlib import metadata
from pathlib import Path

import jax

from csrl_jax.base import caches, contexts, files

TARGET = "csrl_kernel"
SOURCES = Path(__file__).parent / "src"
_PROCESSOR = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
# No flag here lets the compiler assume that numbers are finite.
FLAGS = ("-std=c++17", "-O2", "-ftree-vectorize", "-fno-math-errno", "-ffp-contract=fast", "-fPIC", "-shared")
_lock = threading.Lock()


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def register(path: Path) -> None:
    handler = ctypes.CDLL(str(path)).CsrlKernel
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform="cpu")


def _name() -> str:
    """The compiler's macros name its version and this processor's instructions, so a shared cache is safe."""
    macros = subprocess.run(
        [*compiler(), _PROCESSOR, "-dM", "-E", "-x", "c++", os.devnull],
        check=True,
        capture_output=True,
        text=True,
    )
    sources = [path.read_text(encoding="utf-8") for path in sorted(SOURCES.iterdir())]
    parts = [*sorted(macros.stdout.splitlines()), *compiler(), *FLAGS, metadata.version("jaxlib"), *sources]
    return f"kernel-{_digest(repr(parts).encode())}"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def _register_cached(folder: Path, name: str) -> bool:
    """A file's name ends in its checksum, since loading a truncated library can crash the process."""
    for path in sorted(folder.glob(f"{name}-*.so")):
        with contextlib.suppress(OSError, AttributeError):
            if path.stem == f"{name}-{_digest(path.read_bytes())}":
                register(path)
                return True
        with contextlib.suppress(OSError):
            path.unlink()
    return False


def _build(folder: Path, name: str) -> Path:
    """Raises `OSError` if there is no compiler, and `CalledProcessError` if it fails."""
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch) / "kernel.so"
        paths = ["-isystem", jax.ffi.include_dir(), str(SOURCES / "kernel.cc"), "-o", str(built)]
        subprocess.run([*compiler(), *FLAGS, _PROCESSOR, *paths], check=True, capture_output=True, text=True)
        content = built.read_bytes()
    with files.replacing(path := folder / f"{name}-{_digest(content)}.so") as library:
        library.write_bytes(content)
    return path


@functools.cache
def _load() -> bool:
    try:
        folder, name = caches.directory("native"), _name()
        if not _register_cached(folder, name):
            register(_build(folder, name))
    except subprocess.CalledProcessError as error:
        lines = error.stderr.splitlines() or [f"the compiler ended with status {error.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
    except (OSError, AttributeError) as error:
        cause = str(error)
    else:
        return True
    print(
        f"csrl-jax: training will be slower, as the native kernel needs a working C++ compiler ({cause}).",
        file=sys.stderr,
    )
    return False


def is_wanted() -> bool:
    return os.environ.get("CSRL_JAX_NATIVE", "1").lower() not in ("0", "false")


def load() -> bool:
    """Whether the kernel can be called in this process. If it is wanted and cannot, one line says why."""
    with _lock:
        return is_wanted() and _load()


def is_available() -> bool:
    """Whether runs on the default device can use the kernel."""
    return contexts.backend() == "cpu" and load()
