"""Effects on the next outcome: against plain means, and their error rates where the truth is known."""

import numpy as np
import pandas as pd
import pytest

import csrl_jax as csrl
from csrl_jax.base.columns import Columns
from csrl_jax.screening.proximal import OVERALL, SLOPE, Trial, notable
from scripts.study_checks import checks, worlds


def simulated(seed, kind, people=60, days=10):
    """The chance of treatment follows a person's hidden level and x0. The effect is 0.3 + 0.2 x1, or none."""
    rng, shape = np.random.default_rng(seed), (people, days)
    x, level, own = rng.normal(size=(*shape, 2)), *rng.normal(size=(2, people, 1))
    chance = np.full(shape, 0.04) if kind == "rare" else np.where(level + x[..., 0] > 0, 0.8, 0.2)
    action = rng.random(shape) < chance
    reward = {
        "effect": level
        + x[..., 0] ** 2
        + action * (0.3 + 0.2 * x[..., 1] + 0.4 * own)
        + rng.normal(size=shape),
        "none": level + x[..., 0] + rng.normal(size=shape),
        "rare": 1.0 * (rng.random(shape) < 0.01),
        "wild": rng.lognormal(0, 2, shape),
    }[kind]
    x[0, 0, 1] = -9999 if kind == "wild" else x[0, 0, 1]
    taken = 1 * action.ravel(), np.where(action, chance, 1 - chance).ravel(), np.ones((action.size, 2), bool)
    return Trial(
        x.reshape(-1, 2),
        Columns(["x0", "x1"]),
        (0, 1),
        *taken,
        reward.ravel(),
        np.tile(np.arange(days), people),
    )


@pytest.mark.parametrize("kind", ["effect", "none", "rare", "wild"])
def test_the_intervals_cover_and_false_findings_are_few(kind):
    effect, slope = (0.3, 0.2) if kind == "effect" else (0, 0)
    misses = []
    for seed in range(200):
        found = {x.level: x for x in simulated(seed, kind).effects(["x1"], 0)}
        overall, varies = found[OVERALL], found.get(SLOPE, found[OVERALL]._replace(low=np.nan, high=np.nan))
        differs = kind != "effect" and any(x.differs < 0.05 for x in found.values())
        misses.append(
            [
                overall.low > effect or overall.high < effect,
                varies.low > slope or varies.high < slope,
                differs,
                np.isnan(overall.effect),
            ]
        )
    assert (np.mean(misses, 0) <= [0.08, 0.08, 0.08, 0.05]).all(), np.mean(misses, 0)


def test_a_page_splits_an_effect_only_by_a_column_that_changes_it():
    assert np.mean([len(notable(simulated(seed, "none"), 0)) > 1 for seed in range(100)]) <= 0.08
    assert {x.column for x in notable(simulated(0, "effect", 400, 20), 0)} == {"", "x1"}


def test_an_eighth_of_the_noise_is_found_in_a_pilot_whose_people_differ():
    assert checks.on_pilots(checks.EFFECTS["An eighth, people differ"], 15)["finds an effect"] >= 0.8


def test_without_probabilities_it_allows_for_confounding_and_declines_a_fixed_protocol():
    def effect(seed, chance):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(1000, 2))
        action = 1 * ((np.abs(x[:, 0]) > 1) == (rng.random(1000) < chance))
        table = pd.DataFrame(x, columns=["a", "b"]).assign(
            action=action, reward=rng.normal(0.3 * action - x[:, 0] ** 2)
        )
        return checks.effects_of(csrl.read_log(table))[OVERALL]

    assert np.mean([x.low <= 0.3 <= x.high for x in (effect(seed, 0.8) for seed in range(30))]) >= 0.9
    assert effect(0, 1.0).verdict == "too little data"


def test_an_action_that_had_no_chance_for_some_people_is_not_compared():
    trial = simulated(0, "none", 200)
    confined = np.repeat(np.arange(200) < 100, 10)
    trial.action[confined], trial.chance[confined] = 0, 0.9
    assert trial.effects((), 0)[0].verdict == "too little data"


def test_words_gaps_a_reference_and_a_hard_mask_against_plain_means():
    rng, size = np.random.default_rng(0), 3000
    table = pd.DataFrame({"Site": rng.choice(["<b>", "south"], size), "age": rng.integers(20, 90, size)})
    table["score"] = np.where(rng.random(size) < 0.3, np.nan, rng.normal(size=size))
    old, doses = table["age"] > 70, ["low", "none", "high"]
    table["action"] = np.take(doses, rng.integers(3 - old))
    table["probability"] = 1 / (3 - old)
    table["reward"] = rng.normal(
        5 * old + (table["action"] == "high") * np.where(table["Site"] == "south", 1, -1)
    )
    log = csrl.read_log(table, doses)
    safe = csrl.by_name(log.columns, doses)(lambda obs: {"high": obs["age"] <= 70})
    screening = csrl.screen(log, csrl.restrictions(hard=safe))
    found = screening.effects(by=["site", "score"], reference="None").sort_index()
    means = table[~old].groupby(["action", "Site"])["reward"].mean()
    for site in ("<b>", "south"):
        assert found.loc["high", "Site", site]["effect"] == pytest.approx(
            means["high", site] - means["none", site], abs=0.02
        )
    assert (
        found.loc["high", "Site"]["differs"].max() < 1e-6 < found.loc["high", "score", "missing"]["differs"]
    )
    assert screening.effects().index.tolist() == ["none", "high"]
    with pytest.raises(csrl.InputError, match="has no 'height'"):
        screening.effects(by=["height"])


def test_a_report_with_nothing_to_recommend_gives_the_effects(tmp_path):
    screening = csrl.screen(worlds.read(worlds.pilot(checks.EFFECTS["People differ"], 1, 40, 20)))
    screening.report(tmp_path / "page.html")
    effect = screening.effects().loc["message"]
    assert screening.recommended is None and effect["verdict"] == "higher"
    assert f"Higher</b> {effect['effect']:+.2f}" in (tmp_path / "page.html").read_text()
