"""Read the ASSISTments skill-builder files (Feng, Heffernan and Koedinger, 2009)."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from envs_jax.education.student import NUM_SKILL_IDS


class History(NamedTuple):
    """One student's attempts, oldest first."""

    skills: np.ndarray  # int32[T], skill ids
    correct: np.ndarray  # int32[T], 1 for a right answer and 0 for a wrong one


def read_histories(path: Path) -> list[History]:
    """Read a file with three lines per student: the number of attempts, their skill ids, their answers."""
    lines = path.read_text(encoding="utf-8", errors="replace").rstrip().splitlines()
    if not lines:
        raise ValueError(f"{path} holds no students.")

    def integers(index: int, what: str, *, count: int, valid: range) -> np.ndarray:
        where = f"{path}, line {index + 1}"
        if index >= len(lines):
            raise ValueError(f"{where}: expected {what}, but the file has ended.")
        fields = [field.strip() for field in lines[index].rstrip(", ").split(",")]
        if len(fields) != count:
            raise ValueError(f"{where}: expected {count} value(s) for {what}, found {len(fields)}.")
        for field in fields:
            if not (field.isdecimal() and int(field) in valid):
                raise ValueError(
                    f"{where}: {what} must be whole, from {valid[0]} to {valid[-1]}; found {field[:20]!r}."
                )
        return np.array(fields, np.int32)

    histories = []
    for first in range(0, len(lines), 3):
        (attempts,) = integers(first, "the number of attempts", count=1, valid=range(1, 2**31))
        skills = integers(first + 1, "the skill ids", count=attempts, valid=range(NUM_SKILL_IDS))
        correct = integers(first + 2, "the answers", count=attempts, valid=range(2))
        histories.append(History(skills, correct))
    return histories
