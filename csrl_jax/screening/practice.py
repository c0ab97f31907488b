"""Current practice as a policy, for whoever must go on with it."""

from typing import Any

import numpy as np

from csrl_jax.logs.log import Log
from csrl_jax.screening.states import LEAST_EPISODES, Table


def imitation(log: Log, ranking: Any) -> Any:
    """Gives each action's weight, and is called as a ranking is. Any `ranking` of the log serves."""
    if not log.states:
        return ranking.support
    states, place = np.unique(log.obs, return_inverse=True)
    counts = np.zeros((len(states), len(log.actions)), np.float32)
    np.add.at(counts, (place, log.action), 1)
    # A state that few people were in gets no entry, which would show what was done to them.
    shared = np.bincount(np.unique([place, log.episode], axis=1)[0]) >= LEAST_EPISODES
    counts = np.vstack([counts[shared], counts.sum(0)])
    return Table(states[shared], counts / counts.sum(1, keepdims=True))
