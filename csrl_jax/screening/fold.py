"""One split of the episodes: the training ones choose policies, and the test ones judge them.

A policy's gain is the sum of its advantages over current practice, in the situations that it leads to
(Kakade and Langford, 2002). There are two estimates of it.

The *narrow* one takes an advantage from one reward and the next row's value. That is the doubly robust
estimate of Kallus and Uehara (2020), and it holds only if a row sums up the person's past.

The *wide* one takes it from the rewards that really followed, less what the past foretold. It is a
contrast between randomised arms (Robins, 1994; Boruvka et al., 2018), and needs no such assumption.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from csrl_jax.screening.measurements import Measurements
from csrl_jax.screening.models import Effects, Matrix, Model
from csrl_jax.screening.rows import Rows
from csrl_jax.screening.states import States
from csrl_jax.screening.strata import with_levels
from csrl_jax.screening.values import Linear, solve

REFUTED = 4.0
"""Standard errors of evidence that the rows do not sum up the past, from which that is taken as shown."""
_SHORT = 0.6
"""The decay, as in TD(lambda), of the returns that look for delayed effects."""
_DISCOUNT = 0.9
"""Of the rewards by which a policy is chosen where the rows' values cannot be trusted."""
_MOST_CANCELLING = 1.3
"""Beyond this `cancelling` of the rows' weights, fewer features serve."""
_ANCHOR = 0.5
"""The weight of current practice in the values of a policy that is still being chosen."""
_MOST_TRAINING_ROWS, _LEAST_MATCHES = 100_000, 50


class Choice(NamedTuple):
    """A `policy: int[P]`, and the `effects` and the rows' `errors: float[N]` that it was chosen by."""

    policy: np.ndarray
    effects: Effects
    errors: np.ndarray


class Trial(NamedTuple):
    """What each test episode says of a policy, and how its rows stand to that policy.

    Attributes:
        narrow, wide: `float[episodes]`, the estimates of its gain.
        delayed: `float[2, episodes]`, effects that the narrow estimate misses: soon, and at any time.
        imbalance: `float[episodes]`, of mean zero if the weights follow the policy from step to step.
        agreement: `float[rows]`, one over the action's chance if the policy takes it, or else 0.
        weight: `float[rows]`, how many of the policy's decisions the row stands for.
        action: `int[rows]`, the policy's.
        thin, leads_to_thin: `[rows]`, whether its action has almost no support there, and at the next step.
    """

    narrow: np.ndarray
    wide: np.ndarray
    delayed: np.ndarray
    imbalance: np.ndarray
    agreement: np.ndarray
    weight: np.ndarray
    action: np.ndarray
    thin: np.ndarray
    leads_to_thin: np.ndarray


class Tested(NamedTuple):
    """What the test episodes show, whichever the policy.

    Attributes:
        practice: `float[episodes]`, their returns, with what drop-out hid filled in.
        memory: `float[tests, episodes]`, of mean zero unless the past foretells more than the row does.
        row: `int[rows]`, their rows' indices in the whole log.
        residual: `float[rows]`, what the models leave unexplained.
        usual: `int[rows]`, the most usual action.
        choice: `bool[rows]`, whether practice might have taken another action.
    """

    practice: np.ndarray
    memory: np.ndarray
    row: np.ndarray
    residual: np.ndarray
    usual: np.ndarray
    choice: np.ndarray


def z_scores(terms: np.ndarray) -> np.ndarray:
    """How many standard errors the means over the last axis are from zero. Rounding counts for nothing."""
    return terms.sum(-1) / np.sqrt((terms**2).sum(-1) + 1e-6)


def cancelling(weights: np.ndarray) -> float:
    """The sum of the absolute weights over their sum. It is 1 for an average, and more beyond the data."""
    return float(np.abs(weights).sum() / max(weights.sum(), 1e-9))


def _clipped(residuals: np.ndarray) -> np.ndarray:
    return np.clip(residuals, -4 * residuals.std(), 4 * residuals.std())


class Fold:
    """`test: bool[episodes]` splits `whole`. Its masks and policies are over `points`, which index those."""

    def __init__(self, whole: Rows, test: np.ndarray, rng: np.random.Generator):
        kept = np.ones(len(whole), bool)
        self.rows, self.points = whole, np.arange(len(whole.obs))
        if not whole.log.states and (share := _MOST_TRAINING_ROWS / max((~test)[whole.episode].sum(), 1)) < 1:
            kept = (test | (rng.permutation(len(test)) < share * len(test) + 20))[whole.episode]
            self.rows, self.points = whole.only(kept)
        rows, self._row = self.rows, np.flatnonzero(kept)
        self.test = test[whole.episode][kept]
        self.train = ~self.test
        kind: Callable[..., Model] = States if rows.log.states else Measurements
        self.model = kind(rows, self.train, rng)

        self._linear, weights = (
            Linear(rows, with_levels(self.model.features, rows.groups)),
            rows.weight * self.train,
        )
        self._practice = self._linear.moments(weights)
        values = solve(self._practice, self._linear.total(weights * rows.tamed))
        self._value, self._next_value = self._linear.at(values), self._linear.after(values, guessed=True)
        self._after = self._linear.after(values)
        self._errors = rows.tamed + self._after - self._value
        self._wild = rows.reward - rows.tamed

        self._chosen_by, self._rounds = self._errors, self.model.rounds
        self.effects = self.model.effects(self._errors)
        self._own = self.effects.advantages[rows.point, rows.action]
        self._residual = self._errors - self._own
        if z_scores(self._memory(self.train)).max() > REFUTED or self._has_delayed_effects():
            now, later = self._errors_without_values()
            self._chosen_by, self._rounds = now + later, 1
            self.effects = self.model.effects(self._chosen_by)
            self._own = self.effects.advantages[rows.point, rows.action] - later

    def _over(self, features: Matrix) -> Linear:
        same = features is self.model.features
        return self._linear if same else Linear(self.rows, with_levels(features, self.rows.groups))

    @cached_property
    def _plain(self) -> Linear:
        return self._over(self.model.plain)

    def _sums(self, values: np.ndarray, where: np.ndarray) -> np.ndarray:
        return self.rows.by_episode(values)[where[self.rows.last]]

    @cached_property
    def _echoes(self) -> list[np.ndarray]:
        """Products by row that average zero if the past foretells no more than the row does.

        They are of a residual and the earlier ones of its episode, all and recent; and of a reward and the
        episode's mean reward so far, beyond what the row says of both.
        """
        rows = self.rows
        if rows.horizon == 1:
            return [np.zeros(len(rows))]
        residual, level = _clipped(self._residual), rows.before(rows.so_far(rows.tamed) / (rows.step + 4))
        past = rows.so_far(residual) / np.sqrt(rows.step + 1), rows.so_far(residual, 0.5)
        echoes = [residual * rows.before(each) for each in past]
        if np.ptp(level):
            reward, level = (_clipped(x - self._usual(x)) for x in (rows.tamed, level))
            echoes.append(reward * level * (rows.step > 0))
        return echoes

    def _memory(self, where: np.ndarray) -> np.ndarray:
        return np.stack([self._sums(each, where) for each in self._echoes])

    @cached_property
    def _usual(self) -> Callable[[np.ndarray], np.ndarray]:
        return self._linear.projector(self.rows.weight * self.train)

    def _has_delayed_effects(self) -> bool:
        """Whether one of the commonest actions goes on acting in a way that the rows do not show."""
        rows = self.rows
        for action in np.argsort(-np.bincount(rows.action))[: 3 * (rows.horizon > 1)]:
            surprise = (rows.action == action) - self.model.habit[rows.point, action]
            terms = self._residual * rows.before(rows.so_far(surprise, _SHORT))
            if abs(z_scores(self._sums(terms, self.train))) > REFUTED:
                return True
        return False

    @cached_property
    def _foretold(self) -> Callable[[np.ndarray], np.ndarray]:
        """What a row and those before it foretell of the rest of the episode, such as the person's level."""
        rows, count = self.rows, self.rows.step + 1
        sums = [rows.so_far(x) / (count + prior) for x in (rows.tamed, self._residual) for prior in (1, 8)]
        features = np.stack([np.ones(len(rows)), *sums, self._residual, self._next_value], 1)
        features[:, 1:] = (features - features.mean(0))[:, 1:] / np.maximum(features.std(0)[1:], 1e-6)
        return Linear(rows, features, np.arange(len(rows))).projector(self.train * rows.onward)

    def _returns(self, decay: float, tamed: np.ndarray, wild: np.ndarray | int = 0) -> np.ndarray:
        """`float[N]`: the decaying sum of `tamed + wild` from each row on, less what the past foretold."""
        rows = self.rows
        if rows.horizon == 1:
            return tamed + wild
        later = np.roll(rows.to_come(rows.weight * tamed, decay) / rows.weight, -1)
        foretold = self._foretold(later) * ~rows.ends
        terms = rows.weight * (tamed + wild) + decay * (rows.weight - rows.onward) * foretold
        return rows.to_come(terms, decay) / rows.weight - rows.before(foretold)

    def _errors_without_values(self) -> tuple[np.ndarray, np.ndarray]:
        """The reward, and the action's effect on later ones. That is far noisier, so it is fitted apart."""
        rows = self.rows
        now = self._returns(0.0, rows.tamed)
        now, later = (x - self._usual(x) for x in (now, self._returns(_DISCOUNT, rows.tamed) - now))
        return now, self.model.effects(later).advantages[rows.point, rows.action]

    @cached_property
    def _followed(self) -> list[np.ndarray]:
        """Returns without the effects of the later actions, which may go with this one, as under a rule."""
        own = self._own
        return [own + self._returns(decay, self._errors - own, self._wild) for decay in (_SHORT, 1.0)]

    def _agreement(self, policy: np.ndarray) -> np.ndarray:
        return (policy[self.rows.point] == self.rows.action) / self.model.chance

    def choose(self, allowed: np.ndarray) -> Choice:
        """The best policy found inside `allowed: bool[P, A]`."""
        errors, effects, linear = self._chosen_by, self.effects, self._linear
        policy = np.where(allowed, effects.scores, -np.inf).argmax(1)
        for _ in range(self._rounds - 1):
            weights = self._agreement(policy) * self.rows.weight * self.train
            moments = linear.moments(weights) + _ANCHOR * self._practice
            gains = solve(moments, linear.total(weights * self._errors))
            effects = self.model.effects(errors := self._errors + linear.after(gains) - linear.at(gains))
            policy, before = np.where(allowed, effects.scores, -np.inf).argmax(1), policy
            if (policy == before).all():
                break
        return Choice(policy, effects, errors)

    def _calibrated(self, weights: np.ndarray) -> np.ndarray:
        """One step's weights, which also balance the `confounders` among the rows that they never saw."""
        if self.model.confounders is None or np.count_nonzero(weights[self.test]) < _LEAST_MATCHES:
            return weights
        linear = Linear(self.rows, self.model.confounders)
        wanted = linear.total(self.test * weights[self.test].mean())
        return weights * linear.at(solve(linear.moments(weights * self.test), wanted))

    def judge(self, policy: np.ndarray) -> Trial:
        rows, test, start = self.rows, self.test, self.rows.step == 0
        agreement, errors = self._agreement(policy), self._errors + self._wild
        matched = agreement * rows.weight

        def weighed(linear: Linear, trained: np.ndarray) -> np.ndarray:
            """The weights, given the training moments. Test episodes alone would miss many situations."""
            whole = trained + linear.moments(matched * test)
            return matched * linear.at(solve(whole.T, linear.total(1.0 * start)))

        linear, plain = self._over(self.model.features_for(policy, self.effects)), self._plain
        trained = linear.moments(matched * self.train)
        if linear is not plain and rows.horizon == 1:
            # A fitted feature knows which training rows took the better action, and would bias the weights.
            weights = self._calibrated(weighed(plain, plain.moments(matched * self.train)))
        else:
            weights = weighed(linear, trained)
            if linear is not plain and cancelling(weights) > _MOST_CANCELLING:
                linear, trained = plain, plain.moments(matched * self.train)
                weights = weighed(linear, trained)

        def visits(advantages: np.ndarray) -> np.ndarray:
            """What chance in the episodes' starts and moves does to the sum of some advantages."""
            gains = solve(trained, linear.total(matched * self.train * advantages))
            return (start - weights) * linear.at(gains) + weights * linear.after(gains)

        narrow = wide = self._sums(visits(self._errors) + (weights - rows.weight) * errors, test)
        delayed = np.zeros((2, len(narrow)))
        if rows.horizon > 1:
            contrast = weights - rows.weight * linear.projector(rows.weight)(weights / rows.weight)
            expected = self.effects.advantages[rows.point, rows.action]
            wide = self._sums(visits(expected) + contrast * self._followed[1], test)
            delayed = np.stack([self._sums(contrast * (each - errors), test) for each in self._followed])
        thin = self.model.support[np.arange(len(policy)), policy] < 3
        # One step with logged chances needs no precedent in its own state. The weights show what lacks.
        thin &= not (rows.horizon == 1 and rows.probability is not None and rows.log.states)
        by_row = agreement, weights, policy[rows.point], thin[rows.point], thin[rows.guess] & ~rows.ends
        imbalance = self._sums((start - weights) * self._value + weights * self._after, test)
        return Trial(narrow, wide, delayed, imbalance, *(each[test] for each in by_row))

    def tested(self) -> Tested:
        rows, test = self.rows, self.test
        practice = (self._value + self._returns(1.0, self._errors, self._wild))[test & (rows.step == 0)]
        choice = ((self.model.support >= 3).sum(1) > 1)[rows.point]
        if rows.probability is not None or rows.log.states:
            choice = self.model.chance < 0.999
        by_row = self._row, self._residual + self._wild, self.model.habit.argmax(1)[rows.point], choice
        return Tested(practice, self._memory(test), *(each[test] for each in by_row))
