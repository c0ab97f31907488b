"""Shipped weights: one versioned `.npz` file of named arrays each."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

FORMAT_VERSION = 1
DIRECTORY = Path(__file__).parent / "weights"


def save(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write `arrays` to `path` with the format version."""
    np.savez_compressed(path, format_version=FORMAT_VERSION, **arrays)


def load(name: str) -> dict[str, np.ndarray]:
    """Read the arrays shipped as `weights/<name>.npz`."""
    with np.load(DIRECTORY / f"{name}.npz") as file:
        arrays = dict(file)
    version = int(arrays.pop("format_version"))
    if version != FORMAT_VERSION:
        raise ValueError(f"{name}.npz has format {version}; this release reads format {FORMAT_VERSION}.")
    return arrays
