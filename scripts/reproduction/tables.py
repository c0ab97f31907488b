"""Tables 1 and 2 of Mu et al. (2022): episodes to reach 90% and 97% of the highest value."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from csrl_jax.results import statistics

SHARES = (0.90, 0.97)
METHODS = ("csrl", "ssbas", "unconstrained", "unconstrained-tuned", "oracle", "overconstrained", "csrl-tuned")
_RESAMPLES, _POINTS = 1000, 3000

PAPER_EPISODES = {
    "education": {
        "csrl": ("790", "1,144"),
        "ssbas": ("2,410", "5,200"),
        "unconstrained": ("16K", "30K+"),
        "oracle": ("360", "932"),
    },
    "recommender": {
        "csrl": ("1,408", "14.4K"),
        "ssbas": ("1,402", "25.1K"),
        "unconstrained": ("2,160", "30K+"),
        "oracle": ("0", "0"),
    },
    "hiv": {
        "csrl": ("288", "940"),
        "ssbas": ("7,875", "15K+"),
        "unconstrained": ("1,600", "11K"),
        "oracle": ("0", "0"),
    },
    "lander": {
        "csrl": ("580", "1,330"),
        "ssbas": ("3,011", "misprinted"),
        "unconstrained": ("1,600", "2,145"),
        "oracle": ("201", "1,273"),
    },
}
PAPER_SPEEDUPS = {
    "education": {"ssbas": ("3.0", "4.54"), "unconstrained": ("20+", "20+")},
    "recommender": {"ssbas": ("1.0", "1.7"), "unconstrained": ("1.5", "2.1")},
    "hiv": {"ssbas": ("27", "20+"), "unconstrained": ("5.5", "15.3")},
    "lander": {"ssbas": ("5.2", "3.4"), "unconstrained": ("2.7", "1.6")},
}


class Reach(NamedTuple):
    """`episodes: float[1 + resamples, 2]`, for the data and each resample of it; infinite if never."""

    episodes: np.ndarray
    budget: int


def reach(curves: Mapping[str, np.ndarray], window: int, reference: str | None = None) -> dict[str, Reach]:
    """The middle episode of the first `window` whose mean reaches each share of the highest.

    `curves` are `float[S, E]` per method. One highest value, over all methods or else the `reference`
    one, serves them all. Seeds are resampled per method, and the highest is found anew in each resample.
    """
    rng, means, middles, budgets = np.random.default_rng(0), {}, {}, {}
    for method, samples in curves.items():
        samples = statistics.complete(samples)
        seeds, budgets[method] = samples.shape
        if samples.size:
            width = min(window, budgets[method])
            starts = np.arange(0, budgets[method] - width + 1, max(1, budgets[method] // _POINTS))
            counts = np.vstack(
                [np.ones(seeds), rng.multinomial(seeds, np.full(seeds, 1 / seeds), _RESAMPLES)]
            )
            means[method] = counts / seeds @ statistics.smooth(samples, width)[:, starts + width - 1]
            middles[method] = starts + width // 2
    highest = np.max([mean.max(1) for name, mean in means.items() if reference in (None, name)], axis=0)
    levels = highest[:, None] - (1 - np.array(SHARES)) * np.abs(highest[:, None])
    result = {}
    for method, mean in means.items():
        above = mean[:, None] >= levels[..., None]
        result[method] = Reach(
            np.where(above.any(-1), middles[method][above.argmax(-1)], np.inf), budgets[method]
        )
    return result


def _with_interval(values: np.ndarray, texts: np.ndarray) -> str:
    """The data's own text, and those of the resamples at the ends of the central 95%."""
    ranked = 1 + np.argsort(values[1:], kind="stable")
    low, high = ranked[[int(0.025 * len(ranked)), -1 - int(0.025 * len(ranked))]]
    return (
        str(texts[0])
        if texts[low] == texts[0] == texts[high]
        else f"{texts[0]} [{texts[low]}, {texts[high]}]"
    )


def episodes_cell(method: Reach, share: int) -> str:
    counts = method.episodes[:, share]
    texts = [f"{count:,.0f}" if np.isfinite(count) else f"{method.budget:,}+" for count in counts]
    return _with_interval(counts, np.array(texts))


def speedup_cell(baseline: Reach, ours: Reach, share: int) -> str:
    """The baseline's episodes over CSRL's. A count that was not reached makes the ratio a bound."""
    above, below = baseline.episodes[:, share], ours.episodes[:, share]
    ratios = np.clip(above, 1, baseline.budget) / np.clip(below, 1, ours.budget)
    forms = {(True, True): "{:.1f}", (False, True): "{:.1f}+", (True, False): "<{:.1f}", (False, False): "?"}
    known = zip(np.isfinite(above).tolist(), np.isfinite(below).tolist(), strict=True)
    texts = np.array([forms[form].format(ratio) for form, ratio in zip(known, ratios, strict=True)])
    return "neither" if texts[0] == "?" else _with_interval(ratios, texts)


def markdown(tasks: Mapping[str, Mapping[str, Reach]], notes: str) -> str:
    """Both tables, with the paper's numbers beside ours."""
    header = "| Task | {} | 90% | Paper | 97% | Paper |\n|---|---|--:|--:|--:|--:|"
    first = ["### Table 1: CSRL's speed-up\n", header.format("Over")]
    second = ["### Table 2: episodes to reach a share of the highest value\n", header.format("Method")]

    def row(
        task: str, method: str, cells: list[str], paper: Mapping[str, Mapping[str, tuple[str, str]]]
    ) -> str:
        theirs = paper.get(task, {}).get(method, ("", ""))
        return f"| {task} | {method} | {cells[0]} | {theirs[0]} | {cells[1]} | {theirs[1]} |"

    for task, methods in tasks.items():
        for name, method in methods.items():
            second.append(row(task, name, [episodes_cell(method, share) for share in (0, 1)], PAPER_EPISODES))
            ours = "csrl-tuned" if name == "unconstrained-tuned" and "csrl-tuned" in methods else "csrl"
            if name in ("ssbas", "unconstrained", "unconstrained-tuned") and ours in methods:
                cells = [speedup_cell(method, methods[ours], share) for share in (0, 1)]
                first.append(row(task, name, cells, PAPER_SPEEDUPS))
    key = (
        "A tuned baseline is set against the tuned CSRL, where there is one. "
        "A count is the middle of the first window to get there, so the least is half a window. "
        "Brackets are 95% bootstrap intervals over seeds. `+`: the method did not get there in its episodes. "
        "`<`: CSRL did not. `?` or `neither`: neither did."
    )
    return "\n".join([*first, "", *second, "", f"{key} {notes}", ""])
