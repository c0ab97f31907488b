"""What a finished sweep has to tell its user."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import xarray as xr

from csrl_jax.loop.evaluation import LONGEST_EPISODE
from csrl_jax.loop.methods import Run


def failures(data: xr.Dataset, runs: Sequence[Run]) -> list[str]:
    """One line for each run that stopped early."""
    causes, chosen = data["failure"].values, data["chosen"].values
    return [
        f"{run} stopped in episode {(chosen[run.place] >= 0).sum() + 1}: {causes[run.place]}"
        for run in runs
        if causes[run.place]
    ]


def notices(data: xr.Dataset, runs: Sequence[Run], return_range: tuple[float, float] | None) -> Iterator[str]:
    if failed := failures(data, runs):
        more = f"; and {len(failed) - 3} more" if len(failed) > 3 else ""
        shown = "; ".join(failed[:3]) + more
        counted = "Statistics give them the lowest return from then on."
        yield f"{len(failed)} of {len(runs)} runs failed: {shown}. {counted}"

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
