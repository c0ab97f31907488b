"""Studies of the effects per decision, of bounded cohorts and of rehearsals, where the truth is known."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import csrl_jax as csrl
from csrl_jax.screening.proximal import OVERALL, SLOPE, Trial
from csrl_jax.screening.rows import arrange
from csrl_jax.serving.warm_start import WarmStart
from scripts.study_checks import worlds
from scripts.study_checks.worlds import ENV, NO_EFFECT, WORLDS, Truth

BOUNDS = (0.1, 0.8)
PLAN: dict[str, Any] = {"update_every": 7, "probability_range": BOUNDS, "gamma": 0.9, "progress": False}
EFFECTS = {
    "Alike": WORLDS["fatigue"],
    "People differ": WORLDS["traits"],
    "No effect, people differ": replace(NO_EFFECT, baselines=1.0, responses=0.3),
    "An eighth of the noise": replace(NO_EFFECT, effect=0.125),
    "An eighth, people differ": replace(NO_EFFECT, effect=0.125, baselines=1.0),
}
POWER = {
    "Small effects": (replace(NO_EFFECT, effect=0.2, by_mood=0.2), worlds.rules()),
    "A harmful rule": (replace(NO_EFFECT, effect=0.6, by_mood=0.4), worlds.rules("silence")),
}


def effects_of(log: Any, by: tuple[str, ...] = ()) -> dict[str, Any]:
    """What `screen(log).effects(by)` gives, by level, without the rest of the screening."""
    rows = arrange(log, np.random.default_rng(0))
    trial = Trial.of(rows, np.ones((len(rows.obs), len(log.actions)), bool), 0)
    return {x.level: x for x in trial.effects(by, 0)}


def _judged(log: Any, truth: Truth) -> dict[str, float]:
    """A study with too few people for a slope does not count toward its coverage."""
    found = effects_of(log, ("mood",))
    overall, slope = found[OVERALL], found.get(SLOPE)
    return {
        "covers the effect": overall.low <= truth.effect <= overall.high,
        "covers its slope": float(slope.low <= truth.by_mood <= slope.high) if slope else np.nan,
        "has a slope": slope is not None,
        "finds an effect": overall.verdict != "unclear",
        "finds that it varies": any(x.differs < 0.05 for x in found.values()),
    }


def on_pilots(truth: Truth, count: int, people: int = 120, days: int = 30) -> pd.Series:
    logs = (worlds.read(worlds.pilot(truth, seed, people, days)) for seed in range(count))
    return pd.DataFrame([_judged(log, truth) for log in logs]).mean()


def on_journals(truth: Truth, count: int, people: int = 60, days: int = 15) -> pd.Series:
    """Of cold cohorts with bounds, which are deployed every three days. They share one cohort's programs."""
    rows, budget, programs = [], csrl.Budget(manual=True), None
    learner = csrl.AutoDQN(gamma=0.9, hidden=(16,), replay_size=people * days)
    for seed in range(count):
        with tempfile.TemporaryDirectory() as folder:
            given: dict[str, Any] = {
                "learner": learner,
                "budget": budget,
                "probability_range": BOUNDS,
                "seed": seed,
            }
            with _Sharing(programs, columns=worlds.COLUMNS, journal=Path(folder) / "j", **given) as cohort:
                worlds.serve(cohort, truth, seed, people, days, 3)
            programs = cohort.shared
            rows.append(_judged(csrl.read_log(Path(folder) / "j"), truth))
    return pd.DataFrame(rows).mean()


class _Sharing(csrl.Cohort):
    """A cohort that takes over the compiled programs of one that differs only in its seed."""

    def __init__(self, shared: Any, rules: Any = None, **options: Any):
        self.shared = shared
        super().__init__(np.zeros(len(worlds.COLUMNS)), worlds.ACTIONS, rules, **options)

    def _programs(self, settings: Any) -> Any:
        self.shared = self.shared or super()._programs(settings)
        return self.shared


def coverage(name: str, pilots: int, runs: int = 30, people: int = 100) -> dict[str, float]:
    """How often the 90% range from a pilot holds the gains of three real cohorts that follow it."""
    truth, rows, first = WORLDS[name], [], 1000 * list(WORLDS).index(name) + 1000
    for seed in range(first, first + pilots):
        screening = csrl.screen(worlds.read(worlds.pilot(truth, seed)), seed=seed)
        foreseen = csrl.rehearse(screening, people=people, runs=runs, seed=seed, **PLAN)
        (gain, low, high, _), gains, programs = foreseen.summary().loc[people, "full"], [], None
        for later in range(10_000 + 3 * seed, 10_003 + 3 * seed):
            given = {"gamma": PLAN["gamma"], "probability_range": BOUNDS, "budget": csrl.Budget(manual=True)}
            cohort = _Sharing(
                programs,
                columns=screening.log.columns,
                seed=later,
                _warm_start=WarmStart(screening),
                **given,
            )
            usual = worlds.pilot(truth, later, people)["reward"].sum() / people  # the same people and luck
            gains.append(worlds.serve(cohort, truth, later, people) - usual)
            programs = cohort.shared
        covered = np.mean([low <= each <= high for each in gains])
        rows.append([covered, gain, np.mean(gains), high - low, foreseen.fit["fits"].mean()])
        print(name, seed, np.round(rows[-1], 2), flush=True)
    return dict(zip(("covered", "foreseen", "true", "width", "fit"), np.mean(rows, 0).tolist(), strict=True))


def power(truth: Truth, rules: Any, runs: int, people: int = 60, days: int = 10) -> pd.DataFrame:
    """Of a rehearsal that is given the true simulator, beside that of real cohorts. There is one rule."""
    rows, programs = [], None
    learner, log = (
        csrl.AutoDQN(gamma=0.9, replay_size=people * days),
        worlds.read(worlds.pilot(truth, 0, days=days)),
    )
    common: dict[str, Any] = {"learner": learner, "probability_range": BOUNDS}
    given = {"simulator": ENV, "env_params": truth, "update_every": 3, "warm_start": False, "by": ["mood"]}
    foreseen = csrl.rehearse(log, rules, people=people, runs=runs, progress=False, **common, **given)  # type: ignore[arg-type]
    for seed in range(runs):
        with tempfile.TemporaryDirectory() as folder:
            path, budget = Path(folder) / "j", csrl.Budget(manual=True)
            with _Sharing(
                programs, rules, columns=worlds.COLUMNS, journal=path, budget=budget, seed=seed, **common
            ) as cohort:
                worlds.serve(cohort, truth, 10_000 + seed, people, days, 3)
                verdict = cohort.result().verdicts()["verdict"].iloc[1]
            programs, found = cohort.shared, _judged(csrl.read_log(path), truth)
        rows.append([found["finds an effect"], found["finds that it varies"], verdict != "unclear"])
    return pd.DataFrame(foreseen.power()).assign(cohorts=np.mean(rows, 0))
