"""Many simulated studies of one case, judged by the estimator behind `Result.verdicts`."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from csrl_jax.results import evidence, gains
from csrl_jax.selection.randomised import Randomised
from scripts.verdict_studies.cases import RULE, Case, U
from scripts.verdict_studies.simulation import Contender, simulate

BATCH = 500


class Rates(NamedTuple):
    """Shares of the studies of one selector with one number of seeds.

    Attributes:
        answered: those with an interval.
        missed: those whose interval excludes the true gain; NaN if that is not one number.
        dropped: the share of the runs, not of the studies, that dropped the rule.
    """

    selector: str
    seeds: int
    helpful: float
    harmful: float
    answered: float
    missed: float
    dropped: float


def _pools(
    case: Case, selectors: Mapping[str, Contender], runs: int, parallel: int, rng: np.random.Generator
) -> dict[str, tuple[evidence.Evidence, float]]:
    """Each selector's evidence from whole batches of independent runs, and the share that dropped it."""
    count = case.waves(parallel)  # the learners improve only between them
    time = np.linspace(0, 1, count, dtype=np.float32).repeat(parallel)[:, None, None]
    batches: dict[str, list[evidence.Evidence]] = {name: [] for name in selectors}
    drops: dict[str, list[np.ndarray]] = {name: [] for name in selectors}
    for _ in range(math.ceil(runs / BATCH)):
        offers, seed = (
            case.draw(rng, BATCH, time).reshape(count, parallel, BATCH, -1),
            int(rng.integers(2**31)),
        )
        for name, selector in selectors.items():
            chosen, returns, dropped_at, drawn = simulate(selector, offers, drops=case.drops, seed=seed)
            drops[name].append(dropped_at[:, RULE] > 0)
            terms = np.arange(chosen.shape[1])[None, :, None] // parallel if drawn is None else drawn
            side = evidence.sides(chosen, dropped_at, rule=RULE, baseline=U)
            waves = evidence.waves_of(side, terms)
            shares = None if drawn is None else evidence.draw_shares(drawn, rule=RULE, baseline=U)
            batches[name].append(evidence.gather(side, evidence.balance(side, waves), returns, shares, waves))
    return {
        name: (evidence.Evidence(*map(np.concatenate, zip(*each, strict=True))), float(np.mean(drops[name])))
        for name, each in batches.items()
    }


def deal(runs: int, studies: int, seeds: int, rng: np.random.Generator) -> np.ndarray:
    """Each study's runs, `int[studies, seeds]`, dealt like cards: reshuffled only when the pack runs out."""
    hands = runs // seeds
    packs = [rng.permutation(runs)[: hands * seeds] for _ in range(math.ceil(studies / hands))]
    return np.concatenate(packs).reshape(-1, seeds)[:studies]


def measure(
    case: Case, selectors: Mapping[str, Contender], *, studies: int, runs: int, seed: int, parallel: int = 1
) -> Iterator[Rates]:
    """The rates for each selector and each of the case's numbers of seeds, with `parallel` episodes open."""
    rng = np.random.default_rng(seed)
    pools = _pools(case, selectors, min(runs, studies * max(case.seeds)), parallel, rng)
    for name, (pool, dropped) in pools.items():
        for seeds in case.seeds:
            dealt = pool.take(deal(len(pool.total), studies, seeds, rng))
            found = gains.estimate(dealt, drawn=isinstance(selectors[name].selector, Randomised))
            missed = np.nan if case.gain is None else (found.low > case.gain) | (found.high < case.gain)
            events = found.verdict == "helpful", found.verdict == "harmful", np.isfinite(found.low), missed
            yield Rates._make([name, seeds, *(float(np.mean(event)) for event in events), dropped])
