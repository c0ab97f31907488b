"""Groups within which actions are compared: deployments, periods of entry, and the sites of a large study.

Trees follow a drift or a site's level only in part, and what they leave would pass for an effect. So each
group gets a level of its own in the values and the weights.
"""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from csrl_jax.logs.log import Log
from csrl_jax.screening.models import Matrix

_LARGE, _SMALL = 50, 8
"""Episodes in a group, on average: where groups can be merged, and where they cannot."""
_MOST_PERIODS, _MOST_GROUPS, _MOST_DENSE = 20, 1000, 40
_MANY = 12
"""A column with more words or whole numbers than this may name sites."""


def _merged(values: np.ndarray, most: int) -> np.ndarray:
    """At most that many groups of neighbouring values."""
    if len(np.unique(values)) <= most:
        return values
    return np.searchsorted(np.quantile(values, np.arange(1, most) / max(most, 1)), values)


def _groupings(log: Log, room: int) -> Iterator[np.ndarray]:
    periods = min(_MOST_PERIODS, log.episodes // _LARGE)
    if log.probability is not None:  # nothing confounds, and a level only takes out noise
        yield _merged(log.logger, periods)
        return
    yield _merged(log.logger, room // 2)
    if log.entry is not None:
        yield _merged(log.entry, periods)
    for name, values in () if log.states else zip(log.columns, log.obs.T, strict=True):
        values = np.nan_to_num(values, nan=-1)
        lasts = (values == np.roll(values, -1))[~log.last].all()
        if (name in log.columns.categories or (lasts and not (values % 1).any())) and np.ptp(values) >= _MANY:
            yield values


def groups(log: Log) -> np.ndarray:
    """`int32[N, G]`: each row's group in each of G groupings. No two groupings share a number."""
    room = min(log.episodes // _SMALL, _MOST_GROUPS // (2 if log.step.any() else 1))
    found, used = [np.zeros((len(log), 0), np.int32)], 0
    for values in _groupings(log, room):
        distinct, group = np.unique(values, return_inverse=True)
        if 1 < len(distinct) <= room - used:
            found.append((used + group[:, None]).astype(np.int32))
            used += len(distinct)
    return np.hstack(found)


def with_levels(features: Matrix, groups: np.ndarray) -> Matrix:
    """`float[P, F]`, with a flag for each of the `groups: int[P, G]`."""
    if not groups.size:
        return features
    points = np.repeat(np.arange(len(groups)), groups.shape[1])
    flags = sparse.csr_array((np.ones(groups.size), (points, groups.ravel())))
    if sparse.issparse(features) or flags.shape[1] > _MOST_DENSE:
        return sparse.hstack([sparse.csr_array(features), flags], format="csr")
    return np.hstack([features, flags.toarray()])
