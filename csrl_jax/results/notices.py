"""What a finished sweep has to tell its user."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import xarray as xr

from csrl_jax.loop.evaluation import LONGEST_EPISODE
from csrl_jax.loop.methods import Run
from csrl_jax.results import axes


def failures(data: xr.Dataset, runs: Sequence[Run]) -> list[str]:
    """One line for each run that stopped early."""
    causes, chosen = data["failure"].values, data["chosen"].values
    return [
        f"{run} stopped in episode {(chosen[run.place] >= 0).sum() + 1}: {causes[run.place]}"
        for run in runs
        if causes[run.place]
    ]


def _uncounted(data: xr.Dataset, runs: Sequence[Run]) -> Iterator[str]:
    """The runs whose steps ran out long after their last counted episode."""
    counts, ends, causes = *(axes.reach(data, by) for by in axes.AXES), data["failure"].values
    found = defaultdict(list)
    for run in runs:
        count, end = counts[run.place], ends[run.place]
        if run.steps and not causes[run.place] and count < run.episodes and 2 * end < run.steps:
            late = "in the second half of their steps, so their final returns are old ones"
            found[late if count else "at all, so statistics of their returns are NaN"].append(run)
    for when, some in found.items():
        yield (
            f"{len(some)} of {len(runs)} runs counted no episode {when} ({some[0]} is one). An episode "
            "counts once it and all that started before it have ended. Give more `steps`, or lower "
            "`parallel` or the environment's time limit."
        )


def notices(data: xr.Dataset, runs: Sequence[Run], return_range: tuple[float, float] | None) -> Iterator[str]:
    if failed := failures(data, runs):
        more = f"; and {len(failed) - 3} more" if len(failed) > 3 else ""
        shown = "; ".join(failed[:3]) + more
        counted = "Statistics give them the lowest return from then on."
        yield f"{len(failed)} of {len(runs)} runs failed: {shown}. {counted}"

    yield from _uncounted(data, runs)

    totals: Mapping[str, int] = data["fallbacks"].to_series().groupby("restriction").sum().to_dict()
    for name, steps in totals.items():
        if steps:
            yield f"Rule {name!r} allowed no action at {steps:,} of its steps; all legal ones were used."

    if "evaluation" in data:
        missing = data["evaluation"].isnull() & data["member"] & (data["failure"] == "")
        if count := int(missing.sum()):
            yield (
                f"{count:,} learners have no evaluation. A greedy episode of theirs had a return that was "
                f"not finite, met a state with no legal action, or went on for {LONGEST_EPISODE:,} steps. "
                "Statistics give them the lowest return."
            )

    if return_range is not None:
        low, high = return_range
        seen = data.get("shaped_return", data["episode_return"]).values
        if outside := int(((seen < low) | (seen > high)).sum()):
            yield (
                f"{outside:,} returns fell outside return_range ({low:g}, {high:g}) and were clipped for the "
                f"selector. They span {np.nanmin(seen):g} to {np.nanmax(seen):g}."
            )
