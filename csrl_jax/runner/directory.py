"""A run's directory: its configuration, a checkpoint per run, and a lock."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from csrl_jax.base import files, trees
from csrl_jax.base.errors import InputError, SweepWarning
from csrl_jax.learners.migrations import one_hot, with_posterior
from csrl_jax.learners.protocol import Learner
from csrl_jax.loop import fingerprint, migrations
from csrl_jax.loop.methods import Run
from csrl_jax.loop.problem import Problem
from csrl_jax.loop.state import Record, State
from csrl_jax.results.result import FILE_NAME, load
from csrl_jax.rules.check import Samples
from csrl_jax.rules.sets import Restrictions
from csrl_jax.runner import own_code

FORMAT_VERSION, _DESCRIPTION_VERSION = 3, 4
_PROBES = 256
_KIND, _COPIES, _VOUCHER = "run description", ("run.npz", "run-copy.npz"), "same-sweep"
_ADVICE = "Nothing was changed. Choose another directory, or restore the settings to go on with this run."


class RunDirectory:
    def __init__(self, path: Path):
        self.path = path

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. The system frees the lock when a process dies."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"Another run is using {self.path}. Wait for it, or choose another directory."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot keep a run in {self.path}: {error.strerror}.") from None
        with lock:
            yield

    def _description(self) -> tuple[dict[str, np.ndarray], Any, bool]:
        """The samples and the identity, from the first source that is whole, and whether both copies are."""
        found, causes = [], []
        for path in filter(Path.exists, (self.path / name for name in _COPIES)):
            try:
                found.append(files.load_arrays(path, _KIND, _DESCRIPTION_VERSION))
            except files.DamagedFile as error:
                causes.append(str(error))
        if found:
            return *found[0], len(found) == len(_COPIES)
        if (self.path / FILE_NAME).exists():
            return {}, load(self.path).config, False
        if (self.path / "checkpoints").exists() and not (self.path / _VOUCHER).exists():
            cause = causes[0] if causes else f"{self.path} holds checkpoints, but no run.npz to say of what."
            raise InputError(
                f"{cause} If the checkpoints are this sweep's, create an empty file named {_VOUCHER} beside "
                "their folder to go on from them. Otherwise choose another directory."
            )
        return {}, None, False

    def is_begun(self) -> bool:
        return (self.path / "checkpoints").exists()

    def claim(
        self,
        identity: dict[str, object],
        problem: Problem,
        restrictions: Restrictions,
        samples: Samples,
        learners: Sequence[Learner],
    ) -> None:
        """Record what this sweep is, or check that the directory already holds the same one."""
        refuse = fingerprint.refusal(f"{self.path} holds a run", _ADVICE)
        own = fingerprint.Fingerprint(identity, problem, restrictions, problem.num_actions, problem.spec[0])
        places = np.linspace(0, len(samples.owner) - 1, _PROBES).astype(int)
        probes = jax.tree.map(lambda x: x[places], (samples.after, samples.reward))
        arrays, stored, whole = self._description()
        if stored is not None:
            if not arrays:  # a result's configuration holds more than the identity
                stored = {key: stored[key] for key in identity if key in stored}
            methods = {name: {"parallel": 1} | method for name, method in stored["methods"].items()}
            own.check_settings(stored | {"methods": methods}, refuse)  # before format 4, none had `parallel`
        if arrays := migrations.fingerprint(arrays):
            probes = trees.from_arrays(arrays, {"probes": probes}, self.path)["probes"]
            own.check_functions(arrays, probes, refuse)
            if fingerprint.HAS_HARD not in arrays:
                arrays, whole = arrays | own.trials(probes), False
        else:
            arrays = own.take(probes)
            if (self.path / "checkpoints").exists():
                message = (
                    "is lost, so a change to the code of the environment or the rules would go unnoticed"
                )
                warnings.warn(f"{self.path / _COPIES[0]} {message}.", SweepWarning, stacklevel=3)
        if "['platform']" in arrays:
            refuse("in another environment", fingerprint.environment_differences(samples, arrays, self.path))
        else:
            arrays, whole = arrays | fingerprint.environment_answers(samples), False
        code = own_code.answers(problem, learners, probes[0].obs)
        refuse("whose functions behaved differently", own_code.differences(code, arrays))
        arrays, whole = code | arrays, whole and code.keys() <= arrays.keys()
        if not whole:
            for name in _COPIES:
                files.save_arrays(self.path / name, _KIND, _DESCRIPTION_VERSION, arrays, identity)
            (self.path / _VOUCHER).unlink(missing_ok=True)

    def _checkpoint(self, run: Run) -> Path:
        return self.path / "checkpoints" / f"{'-'.join(map(str, run.place[:-1]))}-seed{run.seed}.npz"

    def has(self, run: Run) -> bool:
        return self._checkpoint(run).exists()

    def save(self, run: Run, state: State, rows: np.ndarray) -> None:
        arrays = {"rows": rows, **trees.to_arrays(state)}
        files.save_arrays(self._checkpoint(run), "checkpoint", FORMAT_VERSION, arrays)

    def load(self, run: Run, like: State, problem: Problem) -> tuple[State, np.ndarray]:
        path = self._checkpoint(run)
        advice = f"Delete that file to run {run} again from its start; the others are not affected."
        arrays, _ = files.load_arrays(path, "checkpoint", FORMAT_VERSION, advice)
        arrays = one_hot(arrays, like, problem.observation_space, problem.spec[0])
        arrays = with_posterior(migrations.checkpoint(arrays, like, run.settings), like)
        if arrays["rows"].shape[1:] != (Record.width(len(run.restrictions), run.settings),):
            raise InputError(f"{path} holds records of another shape than this run's. {advice}")
        state, rows = trees.from_arrays(arrays, like, path), arrays["rows"]
        # With several open, episodes that have been played may still be waiting to be counted.
        played = (
            state.bandit.started - (state.slots.episodes.steps == 0).sum() if run.parallel > 1 else len(rows)
        )
        for unit, held, limit in (("episodes", played, run.episodes), ("steps", state.steps, run.steps)):
            if limit is not None and held > limit:
                raise InputError(
                    f"{self.path} already holds {held} {unit} of {run}, more than the "
                    f"{limit} asked for. A run can be extended but not shortened. {_ADVICE}"
                )
        return state, rows
