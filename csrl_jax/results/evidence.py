"""What each run says about a rule's gain over `U`, although a selector chose who acted.

A selector leaves a learner just after a bad return. So any weight that depends on what was chosen later,
as the weights of a plain mean or of an interpolation do, is correlated with the noise that it multiplies.
Here an episode's weight is fixed before its return is seen, and the weighted noise is a martingale.

Shapes: R runs, E episodes, J knots. `side` is 1 where the rule acted, -1 where `U` did, and else 0.
"""

from typing import NamedTuple

import numpy as np

# A learner's share is taken over about this many episodes of the two, and a lead is made up over as many.
_MEMORY = 20
# The fewest episodes of the two learners that make a wave.
_WAVE = 10
_KNOTS = 10
# Penalties on the trend's bends. A supple trend follows the noise that the selector saw, so each step
# down this list must improve minus twice the log-likelihood by `_RELUCTANCE`.
_STIFFNESSES, _RELUCTANCE = np.array([10.0, 1.0, 0.1, 0.01]), 4.0
# A slight penalty on its slopes, which keeps it defined where there are hardly any episodes.
_LEVELLING = 1e-3


class Evidence(NamedTuple):
    """Per run. A run that cannot compare the two learners has `weight` 0.

    Attributes:
        total, weight: `total - gain * weight` is the weighted noise, whose mean is zero.
        noise: `float[R, 2, 3]`, its variance as a polynomial in the gain, highest power first: from each
            episode's own residual, and as if both learners were equally noisy.
        skewness: of the weighted noise, as its residuals show it.
        episodes: how many of equal weight the less used learner's episodes are worth.
        lowest, rule_highest: the lowest return of either learner, and the rule's highest.
        chance: that `U` would be the first to earn more than the lowest, were the two alike; 1 if it was not.
            Under random draws, that it would be the one every time.
    """

    total: np.ndarray
    weight: np.ndarray
    noise: np.ndarray
    skewness: np.ndarray
    episodes: np.ndarray
    lowest: np.ndarray
    rule_highest: np.ndarray
    chance: np.ndarray

    def take(self, runs: np.ndarray) -> "Evidence":
        return Evidence(*(field[runs] for field in self))

    def scaled(self, factors: np.ndarray) -> "Evidence":
        """With the weight of each run's episodes multiplied by its factor."""
        noise = self.noise * factors[:, None, None] ** 2
        return self._replace(total=self.total * factors, weight=self.weight * factors, noise=noise)


def sides(chosen: np.ndarray, dropped_at: np.ndarray, *, rule: int, baseline: int) -> np.ndarray:
    """`side: int[R, E]` until the rule is dropped, from `chosen: int[R, E]` and `dropped_at: int[R, K]`."""
    end = dropped_at[:, rule, None]
    active = (end == 0) | (np.arange(chosen.shape[1]) < end)
    return ((chosen == rule).astype(np.int8) - (chosen == baseline)) * active


def waves_of(side: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """For each episode of `side: int[..., R, E]`, a number that only its wave has; 0 if it is in none.

    A *wave* is a long stretch of episodes that were handed out on the same `terms: float[R, E, T]`, as those
    of a deployment are, and those that start together. Shares and returns both jump between waves.
    """
    changes = (np.diff(terms, axis=1, prepend=np.nan) != 0).any(-1)
    stretches = np.cumsum(np.broadcast_to(changes, side.shape)).reshape(side.shape) * (side != 0)
    return stretches * (np.bincount(stretches.ravel())[stretches] >= _WAVE)


def _wave_means(values: np.ndarray, waves: np.ndarray) -> np.ndarray:
    sums, sizes = (np.bincount(waves.ravel(), x) for x in (values.ravel(), None))
    return sums[waves] / sizes[waves]


def balance(side: np.ndarray, waves: np.ndarray | None = None) -> np.ndarray:
    """A weight in [0, 1] for each episode of `side: int[..., E]`, from choices that its return left alone.

    It is the other learner's recent share, less a part of the acting learner's lead in weight so far.
    Both learners thus get about the same weight in every stretch, and a trend that they share cancels.
    Within one of the `waves`, it is the other learner's share of that wave.
    """
    steps, fixed = np.ascontiguousarray(np.moveaxis(side, -1, 0)), np.full(side.shape, np.nan)
    if waves is not None:
        fixed = np.where(waves > 0, (1 - side * _wave_means(side, waves)) / 2, np.nan)
    fixed = np.moveaxis(fixed, -1, 0)
    weights = np.zeros(steps.shape, np.float32)
    lean, lead, count = np.zeros((3, *steps.shape[1:]), np.float32)
    for episode in np.flatnonzero(steps.reshape(len(steps), -1).any(1)):
        sign = steps[episode].astype(np.float32)
        acts = sign * sign
        weight = acts * (0.5 - sign * (lean / 2 + lead / _MEMORY)).clip(0, 1)
        weights[episode] = weight = np.where(np.isnan(fixed[episode]), weight, fixed[episode])
        lead += sign * weight
        count += acts
        lean += acts * (sign - lean) / np.minimum(count + 3, _MEMORY)
    return np.moveaxis(weights, 0, -1)


class _Trend:
    """Each run's penalised linear spline through `used: bool[R, E]`, as stiff as `returns` allow.

    Its knots are evenly spaced in the square root of time, since learning is fastest at first.
    Each of the `waves` has a level of its own instead.
    """

    def __init__(self, used: np.ndarray, returns: np.ndarray, waves: np.ndarray):
        used, returns, self._waves = used & (waves == 0), returns * (waves == 0), waves
        root = np.sqrt(np.arange(1, used.shape[1] + 1))
        place = np.interp(root, root[[0, -1]], [0, _KNOTS - 1])
        self._basis = np.maximum(0, 1 - np.abs(place[:, None] - np.arange(_KNOTS)))
        pairs = (self._basis[:, :, None] * self._basis[:, None]).reshape(len(root), -1)
        slopes, bends = (np.diff(np.eye(_KNOTS), order, axis=0) for order in (1, 2))
        gram = (used @ pairs).reshape(-1, _KNOTS, _KNOTS)
        gram += _LEVELLING * slopes.T @ slopes + np.reshape(~used.any(1), (-1, 1, 1)) * np.eye(_KNOTS)
        systems = gram + _STIFFNESSES[:, None, None, None] * (bends.T @ bends)
        inverses, sums = np.linalg.inv(systems), returns @ self._basis
        unexplained = (returns**2).sum(1) - np.einsum("ri,srij,rj->sr", sums, inverses, sums)
        misfit = (used.sum(1) - 1) * np.log(np.maximum(unexplained, 1e-100)) + np.linalg.slogdet(systems)[1]
        price = _RELUCTANCE * np.arange(len(systems)) - len(bends) * np.log(_STIFFNESSES)
        self._inverse = inverses[(misfit + price[:, None]).argmin(0), np.arange(len(used))]
        self._used = used

    def remove(self, values: np.ndarray) -> np.ndarray:
        """`float[R, E]`, which is zero at the unused episodes, less its fitted trend."""
        heights = np.einsum("rij,rj->ri", self._inverse, (self._used * values) @ self._basis)
        sizes = np.maximum(np.bincount(self._waves.ravel()), 2)[self._waves]
        # A wave's own mean takes a part of its noise away, which the factor gives back.
        within = (values - _wave_means(values, self._waves)) * np.sqrt(sizes / (sizes - 1))
        return np.where(self._waves > 0, within, values - self._used * (heights @ self._basis.T))


def _chance_of_rising_first(side: np.ndarray, above: np.ndarray) -> np.ndarray:
    """`U`'s share of the turns just before the first return in `above`, and never below a half."""
    turn = np.cumsum(side != 0, axis=1, dtype=np.int32)
    first = np.arange(len(side)), above.argmax(1)
    before = turn[first][:, None] - turn
    recent = side * ((before > 0) & (before <= _MEMORY))
    share = ((recent < 0).sum(1) + 1) / ((recent != 0).sum(1) + 2)
    return np.where(above[first] & (side[first] < 0) & (side > 0).any(1), np.maximum(share, 0.5), 1.0)


def _chance_of_every_rise(side: np.ndarray, above: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """That the draws gave `U` all its returns in `above`. If the rule has none, 1 / this is an e-value."""
    return np.prod(shares, axis=1, where=above & (side < 0) & (side > 0).any(1, keepdims=True), dtype=float)


def draw_shares(probability: np.ndarray, *, rule: int, baseline: int) -> np.ndarray:
    """`float[R, E, K] -> float[R, E]`: the probability that `U` acts, given that it or the rule does."""
    return probability[..., baseline] / np.maximum(probability[..., [rule, baseline]].sum(-1), 1e-30)


def gather(
    side: np.ndarray,
    weights: np.ndarray,
    returns: np.ndarray,
    shares: np.ndarray | None = None,
    waves: np.ndarray | None = None,
) -> Evidence:
    """The evidence in `returns: float[R, E]`, given the `weights` of `balance` and any `draw_shares`."""

    def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.einsum("re,re->r", a, b)

    used, weights = side != 0, weights.astype(float)
    lowest = returns.min(1, where=used, initial=np.inf)
    # Measured from the lowest, returns that are all equal give exactly zero.
    excess = np.where(used, returns - lowest[:, None].astype(float), 0.0)
    trend, half = _Trend(used, excess, np.zeros(side.shape, int) if waves is None else waves), side / 2
    # What `balance` leaves uneven is spread over the other episodes, so that the trend cancels in full.
    contrast = trend.remove(weights * half)
    x, y, squares = trend.remove(half), trend.remove(excess), contrast**2
    even = weights * (squares.sum(1) / np.maximum(weights.sum(1), 1e-12))[:, None]
    terms = (x * x, -2 * x * y, y * y)
    noise = np.array([[dot(each, term) for term in terms] for each in (squares, even)])
    parts = (weights * (side == sign) for sign in (1, -1))
    episodes = np.min([each.sum(1) ** 2 / np.maximum(dot(each, each), 1e-12) for each in parts], axis=0)
    weight = dot(contrast, half)
    compares = (episodes > 0) & (weight > 1e-9)
    total = dot(contrast, excess) * compares
    residuals = contrast * (y - x * (total / np.maximum(weight, 1e-9))[:, None])
    return Evidence(
        total=total,
        skewness=dot(residuals**2, residuals) / np.maximum(dot(residuals, residuals), 1e-100) ** 1.5,
        weight=weight * compares,
        noise=noise.transpose(2, 0, 1) * compares[:, None, None],
        episodes=episodes,
        lowest=lowest,
        rule_highest=returns.max(1, where=side > 0, initial=-np.inf),
        chance=_chance_of_rising_first(side, excess > 0)
        if shares is None
        else _chance_of_every_rise(side, excess > 0, shares),
    )
