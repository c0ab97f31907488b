"""A Minari dataset as a table."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np
import pandas as pd

from csrl_jax.base.errors import InputError
from csrl_jax.logs.raw import Source, check_room, extra, from_one

if TYPE_CHECKING:
    from minari import MinariDataset


def load(path: Path) -> "MinariDataset":
    """The dataset in a directory."""
    found = [folder for folder in (path / "data", path) if (folder / "metadata.json").is_file()]
    if not found:
        raise InputError(f"{path} is a directory, but not a Minari dataset. Name the log's file.")
    minari = extra("minari", "minari", "A Minari dataset")
    try:
        # Without the spaces, Minari would import and run the environment that the file names.
        if not {"observation_space", "action_space"} <= set(
            json.loads((found[0] / "metadata.json").read_bytes())
        ):
            raise ValueError("its metadata lacks the observation space or the action space")
        return minari.MinariDataset(found[0])
    except (ValueError, KeyError, AssertionError, ImportError) as error:
        raise InputError(f"Cannot read the Minari dataset {path}: {error}.") from None


def read(dataset: "MinariDataset") -> Source:
    """A row for each step."""
    actions, observations = dataset.action_space, dataset.observation_space
    if type(actions).__name__ != "Discrete":
        raise InputError(f"A log needs discrete actions, and this dataset's are {actions}.")
    parts: dict[str, list[np.ndarray]] = {}
    for number, episode in enumerate(dataset.iterate_episodes()):
        steps = len(episode.rewards)
        columns = {
            "episode": np.full(steps, episode.id),
            "step": np.arange(steps),
            "action": episode.actions,
            "reward": episode.rewards,
            "terminated": episode.terminations,
            "truncated": episode.truncations,
        }
        for place, leaf in jax.tree.leaves_with_path(episode.observations):
            name = jax.tree_util.keystr(place, simple=True, separator="_") or "obs"
            if np.shape(leaf)[:1] != (steps + 1,):
                raise InputError(f"A log's observations must be numbers, and these are {observations}.")
            if number == 0:
                check_room("this dataset", rows=dataset.total_steps, columns=2 * leaf[0].size)
            for entry, values in enumerate(leaf.reshape(steps + 1, -1).T):
                column = name if leaf.ndim == 1 else f"{name}_{entry}"
                columns |= {column: values[:-1], f"next_{column}": values[1:]}
        for name, values in columns.items():
            parts.setdefault(name, []).append(values)
    if not parts:
        raise InputError("The log has no rows.")
    frame = pd.DataFrame({name: np.concatenate(values) for name, values in parts.items()})
    numbered = type(observations).__name__ == "Discrete" and observations.start >= 0
    states = int(observations.start + observations.n) if numbered else False
    labels = tuple(range(int(actions.start), int(actions.start + actions.n)))
    return Source(from_one(frame), trusted=True, actions=labels, states=states)
