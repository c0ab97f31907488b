"""Cross-fitting: each part of the episodes judges the policies that were chosen on the other parts."""

from collections.abc import Callable, Iterable

import numpy as np

from csrl_jax.rules.sets import Restrictions
from csrl_jax.screening import intervals
from csrl_jax.screening.findings import Findings, Masks, collect
from csrl_jax.screening.fold import Fold
from csrl_jax.screening.models import Ranking
from csrl_jax.screening.rows import Rows

FOLDS = 5
_SAMPLE = 10_000
"""The rows on which the final policies are described."""


def crossfit(
    rows: Rows,
    rules: Restrictions,
    masks: Masks,
    rng: np.random.Generator,
    track: Callable[[range], Iterable[int]],
) -> tuple[Findings, list[Ranking]]:
    """What the log says of each restriction, and each one's final ranking, which pools those of the folds."""
    enough = rows.episodes >= intervals.LEAST_EPISODES
    assigned = rng.permutation(rows.episodes) % FOLDS if enough else np.full(rows.episodes, -1)
    sample = np.sort(rng.permutation(len(rows))[:_SAMPLE])
    tests, trials, rankings = [], [], []
    for number in track(range(FOLDS if enough else 1)):
        fold = Fold(rows, assigned == number, rng)
        chosen = [fold.choose(allowed[fold.points]) for allowed in masks.allowed]
        rankings.append(tuple(each.effects.ranking for each in chosen))
        if enough:
            tests.append(fold.tested())
            trials.append([fold.judge(each.policy) for each in chosen])
        else:
            usual = fold.model.habit.argmax(1)[rows.point[sample]]
        pooled = fold.model.pooled
        del fold, chosen  # a fold is most of the memory

    # Restrictions often share their folds' models, and so share the work of evaluating them.
    final, scores, points = {}, {}, rows.point[sample]
    keys = [tuple(map(id, folds)) for folds in zip(*rankings, strict=True)]
    for key, folds in dict(zip(keys, zip(*rankings, strict=True), strict=True)).items():
        final[key] = pooled(folds)
        scores[key] = final[key](rows.obs[points])
    policies = np.where(masks.allowed[:, points], [scores[key] for key in keys], -np.inf).argmax(-1)

    estimates = [intervals.too_few(rows.episodes)] * len(rules)
    practice = rows.by_episode(rows.reward * rows.weight).mean()
    if enough:
        tested, judged = (
            intervals.joined(tests),
            [intervals.joined(each) for each in zip(*trials, strict=True)],
        )
        at = np.argsort(tested.row)[sample]
        changed = [
            np.mean(trial.action[at] != policy) for trial, policy in zip(judged, policies, strict=True)
        ]
        estimates = intervals.estimate(rows, tested, judged, masks.binds, changed)
        practice, usual = tested.practice.mean(), tested.usual[at]
    practice = float(rows.unit * practice + rows.centre * rows.horizon)
    found = collect(
        rows, rules, masks, estimates, practice=practice, sample=sample, usual=usual, policies=policies
    )
    return found, [final[key] for key in keys]
