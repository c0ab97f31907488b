"""What each rule did for learning, and why the dropped ones were dropped."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from csrl_jax.results import evidence, failures, gains
from csrl_jax.results.groups import Group
from csrl_jax.results.tables import Table, table
from csrl_jax.rules.sets import UNRESTRICTED

_VERDICT = (
    "verdict",
    "gain",
    "low",
    "high",
    "share",
    "mean_return",
    "dropped",
    "dropped_at",
    "seeds",
    "failed",
)
_DROP = ("episode", "max_delta", "threshold", "patience", "looser", "mean", "leader", "leader_mean")


def _is_randomised(group: Group) -> bool:
    return group.config["methods"][group.method].get("selector", {}).get("type") == "Randomised"


def _seed_weights(group: Group) -> np.ndarray:
    """`float[S]`: each of a seed's episodes counts for less, the more of them its steps hold. About 1."""
    played = group.played.sum(1)
    lengths = np.divide(played, group.progress, out=np.zeros(len(played)), where=played > 0)
    usual = lengths.sum() / max(1, np.count_nonzero(played))
    return np.divide(usual, lengths, out=np.ones(len(played)), where=played > 0)


def _despite_failures(found: dict[str, Any], group: Group, k: int, variable: str) -> dict[str, Any]:
    """Rule k's verdict, if it holds whatever the episodes that failed runs lost would have shown."""
    lost = ((1 - group.progress) * (group.data["dropped_at"].values[:, k] == 0)).mean()
    if not lost:
        return found
    low, high = failures.widened(found["low"], found["high"], lost=lost, width=np.ptp(group.span(variable)))
    return found | {
        "low": low,
        "high": high,
        "verdict": found["verdict"] if low > 0 or high < 0 else "unclear",
    }


def _judge(group: Group, variable: str) -> list[dict[str, Any]]:
    """Each rule's verdict, with its gain and interval where it has them."""
    if UNRESTRICTED not in group.rules:
        return [{"verdict": "no baseline"}] * len(group.rules)
    baseline = group.rules.index(UNRESTRICTED)
    found: list[dict[str, Any]] = [{"verdict": "unclear"}] * len(group.rules)
    found[baseline] = {"verdict": "baseline"}
    if not group.played.any():
        return found
    returns, scales = group.curves(variable), _seed_weights(group)
    chosen, dropped_at = group.data["chosen"].values, group.data["dropped_at"].values
    others = [k for k in range(len(group.rules)) if k != baseline]
    sides = np.stack([evidence.sides(chosen, dropped_at, rule=k, baseline=baseline) for k in others])
    sides *= np.isfinite(returns)
    if "led" in group.data:  # `U` is a fair baseline only where it borrowed from no rule
        sides *= ~group.data["led"].values
    terms = group.data["step"].values[..., None]  # episodes that were counted together were all open at once
    if _is_randomised(group):
        terms = np.nan_to_num(group.data["probability"].values)
    elif "deployment" in group.data and group.data["deployment"].any():
        terms = group.data["deployment"].values[..., None]
    waves = evidence.waves_of(sides, terms)
    for k, side, own, weights in zip(others, sides, waves, evidence.balance(sides, waves), strict=True):
        shares = (
            evidence.draw_shares(group.data["probability"].values, rule=k, baseline=baseline)
            if _is_randomised(group)
            else None
        )
        gathered = evidence.gather(side, weights, returns, shares, own).scaled(scales)
        gain = gains.estimate(gathered, drawn=shares is not None)
        found[k] = _despite_failures(
            {name: x.item() for name, x in gain._asdict().items()}, group, k, variable
        )
    return found


def verdicts(groups: Sequence[Group], variable: str) -> Table:
    """A row per rule of each group that has several."""
    rows = []
    for group in groups:
        if len(group.rules) < 2:
            continue
        returns, weights = group.curves(variable), group.played * _seed_weights(group)[:, None]
        for k, (rule, judged) in enumerate(zip(group.rules, _judge(group, variable), strict=True)):
            used, dropped_at = group.data["chosen"].values == k, group.data["dropped_at"].values[:, k]
            dropped_at = dropped_at[dropped_at > 0]
            usage = {
                "share": weights[used].sum() / weights.sum() if used.any() else 0.0,
                "mean_return": np.average(returns[used], weights=weights[used]) if used.any() else np.nan,
                "dropped": len(dropped_at),
                "dropped_at": np.median(dropped_at) if len(dropped_at) else np.nan,
                "seeds": len(group.seeds),
                "failed": int(group.failed.sum()),
            }
            rows.append({**group.key, "rule": rule, **judged, **usage})
    return table(rows, [*groups[0].key, "rule"], _VERDICT)


def _explain(group: Group, s: int, k: int) -> dict[str, object]:
    """The three conditions of `Elimination.drops`, as they stood when seed number s dropped rule k."""
    data, rules = group.data, group.rules
    dropped_at, patience = data["dropped_at"].values[s], int(group.elimination("patience"))
    episode = int(dropped_at[k])
    chosen = data["chosen"].values[s, :episode]
    active = [j for j, at in enumerate(dropped_at) if at == 0 or at > episode]

    if _is_randomised(group):
        returns = data["episode_return"].values[s, :episode]
        alone = (chosen == 0) & ~data["led"].values[s, :episode]
        means = {"mean": returns[chosen == k].mean(), "leader_mean": returns[alone].mean()}
        return {"episode": episode, "looser": UNRESTRICTED, "leader": UNRESTRICTED, **means}

    seen = data.get("shaped_return", data["episode_return"]).values[s, :episode].astype(float)
    seen = np.clip(seen, *(group.config["return_range"] or (-np.inf, np.inf)))
    tally = pd.Series(seen).groupby(chosen)
    means, errors = tally.mean(), tally.sem().fillna(0)
    bars = means - group.elimination("margin") * np.hypot(errors, errors[k])
    leader = bars[bars.index.isin(active)].idxmax()

    above = {UNRESTRICTED} | {looser for looser, tighter in group.config["order"] if tighter == rules[k]}
    return {
        "episode": episode,
        "max_delta": float(data["delta"].values[s, :episode][chosen == k][-patience:].max()),
        "threshold": group.elimination("threshold"),
        "patience": patience,
        "looser": ", ".join(rules[j] for j in active if rules[j] in above),
        "mean": means[k],
        "leader": rules[leader],
        "leader_mean": means[leader],
    }


def drops(groups: Sequence[Group]) -> Table:
    """A row per rule and seed in which it was dropped."""
    rows = [
        {**group.key, "rule": group.rules[k], "seed": group.seeds[s], **_explain(group, s, k)}
        for group in groups
        for k, s in np.argwhere(group.data["dropped_at"].values.T)
    ]
    return table(rows, [*groups[0].key, "rule", "seed"], _DROP)
