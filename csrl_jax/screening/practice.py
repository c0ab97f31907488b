"""Current practice as a policy, for whoever must go on with it."""

from typing import Any

import numpy as np

from csrl_jax.logs.log import Log
from csrl_jax.screening.states import Table, are_shared


def imitation(log: Log, ranking: Any) -> Any:
    """Gives each action's weight, and is called as a ranking is. Any `ranking` of the log serves."""
    if not log.states:
        return ranking.support
    states, place = np.unique(log.obs, return_inverse=True)
    counts = np.zeros((len(states), len(log.actions)), np.float32)
    np.add.at(counts, (place, log.action), 1)
    shared = are_shared(place, log.episode, len(states))
    counts = np.vstack([counts[shared], counts.sum(0)])
    return Table(states[shared], counts / counts.sum(1, keepdims=True))
