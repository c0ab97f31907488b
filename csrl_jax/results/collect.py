"""Gathering the runs' records into labelled arrays."""

import numbers
from collections.abc import Mapping, Sequence, Sized
from importlib import metadata
from typing import NamedTuple

import numpy as np
import xarray as xr
from chex import ArrayTree

from csrl_jax.base import contexts
from csrl_jax.learners.protocol import Learner
from csrl_jax.loop.methods import Run
from csrl_jax.loop.problem import Problem
from csrl_jax.loop.state import Record, Status

_LIBRARIES = ("csrl-jax", "jax", "jaxlib", "flax", "gymnax", "numpy")
CAUSES = {
    Status.HEALTHY: "",
    Status.NON_FINITE_RETURN: "the return was not finite (check the rewards and `shape_reward`)",
    Status.DIVERGED: "a learner diverged (lower the learning rate, or check for non-finite observations)",
    Status.NO_LEGAL_ACTION: "the hard mask left no action, or read a NaN that would have let one through",
}


class RunOutput(NamedTuple):
    """A run at its end.

    Attributes:
        rows: one record per episode.
        best: the active learner that did best lately, whose state is `best_state`.
        evaluation: each learner's mean greedy return, if that was asked for.
    """

    run: Run
    rows: np.ndarray
    status: Status
    best: int
    best_state: ArrayTree | None
    evaluation: np.ndarray | None


def software() -> dict[str, object]:
    """The library versions and the backend, which every result records."""
    versions = {library: metadata.version(library) for library in _LIBRARIES}
    return {"versions": versions, "backend": contexts.backend()}


def label(value: object) -> numbers.Real | str:
    """A grid value as a coordinate."""
    return (
        value if isinstance(value, numbers.Real) else str(tuple(value) if isinstance(value, list) else value)
    )


class Collector:
    """Fills the arrays that `docs/reference/formats.md` describes, one run at a time.

    They start with room for `episodes`, and grow to the longest run.
    """

    def __init__(
        self,
        problem: Problem,
        axes: Mapping[str, Sequence[object]],
        names: Sequence[str],
        *,
        episodes: int,
        learners: Sequence[Learner],
        evaluated: bool,
        budgeted: bool,
        randomised: bool,
    ):
        self._names, run = list(names), tuple(axes)
        self._coords: dict[str, Sized] = {
            **{key: [label(value) for value in values] for key, values in axes.items()},
            "episode": np.arange(1, episodes + 1),
            "restriction": self._names,
        }
        planners = [learner.traits.plans for learner in learners]
        curves = not all(planners)
        by_episode, by_rule = (*run, "episode"), (*run, "restriction")
        layout: dict[str, tuple[tuple[str, ...], object] | None] = {
            "episode_return": (by_episode, np.float32("nan")),
            "shaped_return": (by_episode, np.float32("nan")) if problem.shape_reward else None,
            "policy_value": (by_episode, np.float32("nan")) if problem.policy_value else None,
            "delta": (by_episode, np.float32("nan")),
            "length": (by_episode, np.int32(0)),
            "step": (by_episode, np.int64(0)),
            "chosen": (by_episode, np.int16(-1)),
            "switches": (by_episode, np.int32(0)) if any(planners) else None,
            "deployment": (by_episode, np.int32(0)) if budgeted else None,
            "loss": ((*by_episode, "restriction"), np.float32("nan")) if curves else None,
            "q": ((*by_episode, "restriction"), np.float32("nan")) if curves else None,
            "led": (by_episode, np.False_) if randomised else None,
            "probability": ((*by_episode, "restriction"), np.float32("nan")) if randomised else None,
            "evaluation": (by_rule, np.float32("nan")) if evaluated else None,
            "dropped_at": (by_rule, np.int32(0)),
            "fallbacks": (by_rule, np.int64(0)),
            "member": (("method_name", "restriction"), np.False_),
            "best": (run, np.int16(-1)),
            "failure": (run, np.array("", object)),
        }
        self._dims = {name: entry[0] for name, entry in layout.items() if entry}
        self._blanks = {name: entry[1] for name, entry in layout.items() if entry}
        self._arrays = {name: self._blank(name) for name in self._dims}

    def _blank(self, name: str) -> np.ndarray:
        return np.full([len(self._coords[dim]) for dim in self._dims[name]], self._blanks[name])

    def _grow(self, episodes: int) -> None:
        self._coords["episode"] = np.arange(1, episodes + 1)
        for name in (name for name, dims in self._dims.items() if "episode" in dims):
            old, self._arrays[name] = self._arrays[name], self._blank(name)
            self._arrays[name][tuple(map(slice, old.shape))] = old

    def add(self, output: RunOutput) -> None:
        run, record, played = (
            output.run,
            Record.from_rows(output.rows, len(output.run.restrictions)),
            len(output.rows),
        )
        if played > len(self._coords["episode"]):
            self._grow(played)
        place = np.array([self._names.index(name) for name in run.restrictions.names])
        chosen = place[record.chosen.astype(int)]
        mine = {
            name: array[run.place[:-1]][run.place[-1], ...]
            for name, array in self._arrays.items()
            if name != "member"
        }
        columns = record._asdict() | {"episode_return": record.raw_return, "chosen": chosen}
        columns["step"] = record.steps()
        for name, array in mine.items():
            if name in ("led", "probability") and not run.settings.is_randomised:
                continue
            if name == "probability":
                array[:played, place] = record.probability
            elif self._dims[name][-1] == "episode":
                array[:played] = columns[name]
            elif "episode" in self._dims[name]:
                # A report of exactly zero is the blank of a learner that has not been trained.
                array[:played, place] = np.where((record.loss == 0) & (record.q == 0), np.nan, columns[name])
        drops = np.flatnonzero(record.dropped)
        mine["dropped_at"][chosen[drops]] = drops + 1
        mine["fallbacks"][:] = np.bincount(chosen, record.fallbacks, len(self._names))
        mine["best"][...] = place[output.best]
        mine["failure"][...] = CAUSES[output.status]
        if output.evaluation is not None:
            mine["evaluation"][place] = output.evaluation
        self._arrays["member"][run.place[0], place] = True

    def dataset(self) -> xr.Dataset:
        return xr.Dataset(
            {name: (self._dims[name], array) for name, array in self._arrays.items()}, self._coords
        )
