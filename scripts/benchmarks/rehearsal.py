"""A whole rehearsal on one core: three sizes over 30 days, 100 times each, from a pilot of 120 people."""

import time

from scripts.benchmarks import apart
from scripts.benchmarks.figures import Figures

PEOPLE, RUNS = (100, 200, 400), 100


def whole() -> dict[str, float]:
    """The time includes screening the pilot, fitting the simulator and compiling."""
    import csrl_jax as csrl
    from scripts.study_checks import checks, worlds

    log, started = worlds.read(worlds.pilot(worlds.WORLDS["fatigue"], 0)), time.process_time()
    found = csrl.rehearse(log, worlds.rules(), people=PEOPLE, runs=RUNS, entry=7, by=["mood"], **checks.PLAN)
    false = found.power()["none"]
    return {
        "cpu_seconds": time.process_time() - started,
        "studies": len(found.runs),
        "most_false_findings": false.max(),
        "mean_false_findings": false.mean(),
    }


def measure(figures: Figures) -> None:
    figures.add("ours", apart.run_one("rehearsal:whole", {}, apart.cores()[:1], seconds=3600))
