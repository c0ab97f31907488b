"""PQN on four MinAtar games: with no rules, with a rule of thumb, and with its opposite."""

import sys
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import csrl_jax as csrl
from csrl_jax.base.errors import SweepWarning
from csrl_jax.base.masks import uniform_choice
from csrl_jax.results import plots, statistics
from csrl_jax.results.result import FILE_NAME, Result
from csrl_jax.tasks import minatar
from csrl_jax.tasks.task import Preset, Task
from scripts import flags
from scripts.reproduction import output

PUBLISHED = {"asterix": 17.0, "breakout": 10.0, "freeway": 50.0, "space-invaders": 45.0}
"""DQN's scores, read from the learning curves of Young and Tian (2019)."""
REJAX = {"asterix": 1.26, "breakout": 19.96, "freeway": 7.53, "space-invaders": 76.9}
"""The scores of rejax's PQN after a million steps, from `benchmark.py --only minatar`."""
_STOPS = 4
"""A run is scored after each of this many equal parts."""
_STYLES = {"none": {"color": "C0"}, "good": {"color": "C2"}, "bad": {"color": "C3"}}
_RESAMPLES, _RANDOM_EPISODES = 2000, 32


class Scores(NamedTuple):
    """A game's scores.

    Attributes:
        curves: for each set of rules, the greedy `float[seeds, stops]` after `steps: int[stops]`.
        random: for each set, that of random actions within its rule.
        long: the greedy `float[seeds]` of the long runs, which have no rules.
    """

    steps: np.ndarray
    curves: Mapping[str, np.ndarray]
    random: Mapping[str, float]
    long: np.ndarray


def greedy(result: Result, method: str) -> np.ndarray:
    """Of the learner that each run would deploy. A run that failed scores 0, the least there is."""
    data = result.data.sel(method_name=method)
    return data["evaluation"].isel(restriction=data["best"]).fillna(0).values.astype(float)


def at_random(task: Task) -> dict[str, float]:
    """What each set's rule earns with no learning."""
    env, params, rules = (task.arguments[name] for name in ("env", "env_params", "rules"))

    def episode(k: jax.Array, key: jax.Array) -> jax.Array:
        def step(carry: tuple[Any, ...], key: jax.Array) -> tuple[tuple[Any, ...], jax.Array]:
            (obs, state, over), (choice, move) = carry, jax.random.split(key)
            action = uniform_choice(choice, rules.at_observation(obs, env.num_actions)[k])
            obs, state, reward, ends, _ = env.step_env(move, state, action, params)
            return (obs, state, over | ends), reward * ~over

        keys = jax.random.split(key, 1 + params.max_steps_in_episode)
        return jax.lax.scan(step, (*env.reset(keys[0], params), False), keys[1:])[1].sum()

    places = [rules.names.index(only[-1]) for only in minatar.RULE_SETS.values()]
    keys = jax.random.split(jax.random.key(0), len(places) * _RANDOM_EPISODES)
    returns = jax.jit(jax.vmap(episode))(np.repeat(places, _RANDOM_EPISODES), keys)
    return dict(zip(minatar.RULE_SETS, np.reshape(returns, (len(places), -1)).mean(1).tolist(), strict=True))


def climb(task: Task, seeds: int | None, out: Path, batch: int | None) -> dict[int, Result]:
    """Extend one sweep from stop to stop. A sweep cannot be shortened, so each stop's result is kept."""
    # Seeds that were added later could not be scored at the stops that the others have passed.
    task, results = replace(task, name=f"{task.name}-{seeds or task.arguments['seeds']}-seeds"), {}
    *stops, end = (task.arguments["steps"] * (i + 1) // _STOPS for i in range(_STOPS))
    for stop in stops:
        if not (path := out / task.name / f"after-{stop}" / FILE_NAME).exists():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".* counted no episode", SweepWarning)
                task.run(out, steps=stop, seeds=seeds, batch=batch).save(path.parent)
        results[stop] = csrl.load(path)
    return results | {end: task.run(out, seeds=seeds, batch=batch)}


def collect(task: Task, stops: Mapping[int, Result], long: Result) -> Scores:
    curves = {name: np.transpose([greedy(x, name) for x in stops.values()]) for name in minatar.RULE_SETS}
    return Scores(np.array(list(stops)), curves, at_random(task), greedy(long, "none"))


def steps_to(level: float, steps: np.ndarray, curve: np.ndarray) -> float:
    """Where a curve, in straight lines from the origin, first reaches `level`; infinity if it never does."""
    if not (curve >= level).any():
        return np.inf
    first = np.argmax(curve >= level)
    scores, at = (np.append(0, x)[first : first + 2] for x in (curve, steps))
    return float(np.interp(level, scores, at))


def steps_ratio(level: float, steps: np.ndarray, curve: np.ndarray, other: np.ndarray) -> float:
    """Of the steps to `level`, or else to the highest score that both reach. NaN if that is 0."""
    if not (level := min(level, curve.max(), other.max())):
        return np.nan
    return steps_to(level, steps, curve) / steps_to(level, steps, other)


def _cells(name: str, values: tuple[float, ...]) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))


def _resampled(first: float, *others: float) -> tuple[float, float, float]:
    """The first value, and the middle 95% of the others, which a NaN widens at both ends."""
    low = np.quantile(np.where(np.isnan(others), 0, others), 0.025, method="lower")
    return first, low, np.quantile(np.where(np.isnan(others), np.inf, others), 0.975, method="higher")


def table(scores: Scores, level: float) -> pd.DataFrame:
    """Per set of rules: scores, the steps that the mean curve takes to `level`, and their ratio to none's.

    The 95% intervals are Student's for scores, and from resampling the seeds for steps.
    """
    random, steps, rows = np.random.default_rng(0), scores.steps, {}
    means = {
        name: [x.mean(0), *random.choice(x, (_RESAMPLES, len(x))).mean(1)]
        for name, x in scores.curves.items()
    }
    for name, curves in scores.curves.items():
        row = {"seeds": len(curves), "at_random": scores.random[name]}
        row |= _cells("halfway", statistics.trimmed_interval(curves[:, _STOPS // 2 - 1], 0))
        row |= _cells("final", statistics.trimmed_interval(curves[:, -1], 0)) | {"rejax": level}
        row |= _cells("steps_to_rejax", _resampled(*(steps_to(level, steps, x) for x in means[name])))
        if name == "none":
            row |= _cells("long", statistics.trimmed_interval(scores.long, 0)) | {
                "long_seeds": len(scores.long)
            }
        else:
            pairs = zip(means[name], means["none"], strict=True)
            row |= _cells("over_none", _resampled(*(steps_ratio(level, steps, *pair) for pair in pairs)))
        rows[name] = row
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("rules")


def draw(games: Mapping[str, Scores], preset: Preset) -> Figure:
    """A panel per game. The long runs are at its right edge."""
    figure = Figure(figsize=(4.2 * len(games), 4), layout="constrained")
    for i, (game, scores) in enumerate(games.items()):
        axes, edge = figure.add_subplot(1, len(games), i + 1), 1.1 * scores.steps[-1]
        mean, low, _ = statistics.mean_interval(scores.long)
        axes.axhline(REJAX[game], color="black", linestyle="--", linewidth=1, label="rejax at a million")
        axes.plot(edge, PUBLISHED[game], "kx", label="published DQN")
        axes.errorbar(edge, mean, mean - low, fmt="C0o", label="none, long run")
        steps = dict.fromkeys(scores.curves, scores.steps)
        plots.draw_curves(axes, scores.curves, window=1, styles=_STYLES, steps=steps)
        axes.set_title(f"{game}\n{preset} preset, {len(scores.curves['none'])} seeds", fontsize=10)
        axes.set(ylabel="Greedy score", ylim=(0, None), xticks=scores.steps)
    return figure


def present(games: Mapping[str, Scores], results: Mapping[str, Result], preset: Preset, out: Path) -> None:
    tables = {game: table(x, REJAX[game]).assign(published=PUBLISHED[game]) for game, x in games.items()}
    stem = out / f"minatar{flags.suffix(games, minatar.GAMES)}"
    output.write(stem, draw(games, preset), pd.concat(tables, names=["game"]))
    across = csrl.aggregate(results, reference=PUBLISHED, measure="evaluation")
    across.save(folder := stem.with_name(f"{stem.name}-aggregate"))
    print(f"\n{across}\nWrote {folder}.")


def main(
    preset: flags.PresetFlag = Preset.QUICK,
    seeds: flags.SeedsFlag = None,
    out: flags.OutFlag = None,
    only: flags.OnlyFlag = None,
    batch: flags.BatchFlag = None,
) -> None:
    """Compare PQN under no, good and bad rules with rejax's and published scores. Run it again to resume.

    The parts are asterix, breakout, freeway and space-invaders.
    """
    out, names, games, results = flags.directory(out, preset), flags.parts(only, minatar.GAMES), {}, {}
    for game in names:
        stops = climb(task := minatar.task(game, preset), seeds, out, batch)
        long = minatar.long_task(game, preset).run(out, seeds=seeds, batch=batch)
        games[game], results[game] = collect(task, stops, long), stops[max(stops)]
    present(games, results, preset, out)


if __name__ == "__main__":
    flags.run_script(main)
