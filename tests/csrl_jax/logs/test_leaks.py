import itertools

import numpy as np
import pandas as pd
import pytest

import csrl_jax as csrl

USUAL = ["x", "mood"]


def study(lengths=(2, 7), people=150):
    """Episodes with a fair coin, and the values that a column could give away."""
    rng = np.random.default_rng(0)
    episode = np.repeat(np.arange(people), rng.integers(*lengths, people))
    size = len(episode)
    frame = pd.DataFrame({"episode": episode, "x": rng.normal(size=size), "probability": 0.5})
    frame["mood"], frame["action"] = rng.choice(["low", "fair", "good"], size), rng.integers(2, size=size)
    frame["step"], frame["reward"] = frame.groupby("episode").cumcount(), frame.action + rng.normal(size=size)
    by = frame.groupby("episode")
    return frame, by, by.cumcount(ascending=False), rng


def average(rewards, start):
    """A moving average before each reward, and after the last."""
    return list(itertools.accumulate(rewards, lambda old, new: 0.7 * old + 0.3 * new, initial=start))


def read(frame, **options):
    return csrl.read_log(frame.sample(frac=1, random_state=0), **options)


def test_leaks_under_any_name_are_left_out_and_shown():
    frame, by, left, rng = study()
    final = left == 0
    leaks = {
        "last row": [final, np.where(final, "closed", "open")],
        "that the episode ends": [
            final & (rng.random(len(frame)) < 0.3),
            (frame.step + 1) / (frame.step + left + 1),
            by.x.shift(-1),
        ],
        "steps that are left": [left, 24.0 * left + 3],
        "length": [frame.step + left],
        "the reward": [frame.reward, -100 * frame.reward, np.exp(frame.reward), frame.reward.round(1)],
        "copies the reward": [
            frame.reward > 1,
            pd.cut(frame.reward, [-9, 0, 1, 9], labels=["b", "c", "a"]).astype(str),
        ],
        "return": [by.reward.transform("sum")],
        "with this row's": [
            by.reward.cumsum(),
            by.reward.cummax(),
            by.reward.transform(lambda x: x.rolling(3).sum()).fillna(0),
            by.reward.transform(lambda x: x.rolling(2).mean()),
            by.reward.transform(lambda x: x.ewm(alpha=0.3).mean()).round(2),
            by.reward.transform(lambda x: average(x, rng.normal())[1:]),
        ],
        "still to come": [frame.reward + 0.9 * by.reward.shift(-1, fill_value=0)],
        "next row's reward": [by.reward.shift(-1, fill_value=0) + 0.001 * frame.x],
        "lowest reward": [by.reward.transform("min")],
        "which action": [
            frame.action.map({0: "usual care", 1: "call"}),
            frame.action * rng.uniform(1, 5, len(frame)),
            frame.x.where(frame.action == 1),
        ],
        "next row's 'x'": [by.x.shift(-1).fillna(frame.x + 1)],
        "next row's 'mood'": [by.mood.shift(-1, fill_value="good")],
        "numbers the": [np.arange(len(frame)), frame.episode + 1001],
        "different texts": [[f"seen by nurse {n}" for n in range(len(frame))]],
        "dates": [pd.Timestamp(2024, 1, 1) + pd.to_timedelta(frame.episode % 9, "D")],
    }
    listed = [(reason, column) for reason, columns in leaks.items() for column in columns]
    frame = frame.assign(**{f"c{n}": column for n, (_, column) in enumerate(listed)})
    log = read(frame)
    assert list(log.columns) == USUAL
    for n, (reason, _) in enumerate(listed):
        assert reason in log.left_out[f"c{n}"], n
    assert "before each action: x, mood (3 words)" in repr(log) and "c0, c1 (marks the" in repr(log)
    asked = read(frame, features=["c0", "step"])
    assert asked.obs.tolist() == np.stack([final, frame.step], 1).tolist() and "x" in asked.left_out


@pytest.mark.parametrize("lengths", [(2, 7), (2, 3), (5, 6), (1, 2)])
def test_honest_features_are_kept(lengths):
    frame, by, _, rng = study(lengths)
    honest = {
        "day": frame.step + 1,
        "days_to_day_ten": 10 - frame.step,
        "baseline": frame.reward - frame.action + rng.normal(0, 0.05, len(frame)),
        "average": by.reward.transform(lambda x: average(x, 0)[:-1]),
        "own_average": by.reward.transform(lambda x: average(x, rng.normal())[:-1]),
        "recent": by.reward.transform(lambda x: x.shift().rolling(2, min_periods=1).mean()).fillna(0),
        "earlier_reward": by.reward.shift(fill_value=0),
        "earlier_action": by.action.shift(fill_value=0),
        "earned": by.reward.cumsum() - frame.reward,
        "prev_x": by.x.shift(fill_value=0),
        "rare": frame.index == len(frame) - 1,
        "site_id": frame.episode % 5,
        "student": frame.episode % 2,
    }
    assert read(frame.assign(**honest)).left_out == {}


def test_a_lag_is_told_from_a_lead_or_else_refused():
    frame, by, _, _ = study()
    assert read(frame.assign(z=by.x.shift())).left_out == {}
    with pytest.raises(csrl.InputError, match="'x' is the next row's 'z'"):
        read(frame.assign(z=by.x.shift(fill_value=0)))


def test_a_column_that_may_have_decided_the_action_is_not_dropped_quietly():
    frame = study()[0].assign(sick=lambda x: x.action, dose=lambda x: x.x + 9 * x.action)
    with pytest.raises(csrl.InputError, match=r"leave_out=\['sick'\]"):
        read(frame, probability=None)
    assert list(read(frame, probability=None, leave_out=["Sick"]).columns) == [*USUAL, "dose"]
    assert list(read(frame.assign(probability=1)).columns) == [*USUAL, "sick", "dose"]


@pytest.mark.parametrize("lengths", [(1, 2), (2, 7)])
def test_a_noisy_trace_of_the_outcome_is_shown_up_by_the_randomisation(lengths):
    frame, _, _, rng = study(lengths, 1000)
    frame["score"] = frame.reward + rng.normal(0, 0.5, len(frame))
    with pytest.raises(csrl.InputError, match=r"'score' differs between the actions.*leave_out=\['score'\]"):
        read(frame)
    assert list(read(frame, leave_out=["score"]).columns) == USUAL


def test_a_long_log_is_judged_by_a_sample(monkeypatch):
    monkeypatch.setattr("csrl_jax.logs.leaks._SAMPLE", 1000)
    frame, by, left, _ = study(people=1500)
    log = read(frame.assign(a=left, b=by.reward.cumsum(), c=frame.episode + 7, d=by.reward.shift()))
    assert (list(log.columns), len(log)) == ([*USUAL, "d"], len(frame))


def test_a_column_that_sets_the_chances_is_kept():
    frame, _, _, rng = study(people=3000)
    chance = np.where(frame.x > 1, 0, np.where(frame.mood == "low", 0.9, 0.25))
    frame["action"] = 1 * (rng.random(len(frame)) < chance)
    frame["probability"] = np.where(frame.action, chance, 1 - chance)
    assert list(read(frame).columns) == USUAL


def test_a_state_that_sets_its_steps_reward_is_kept():
    frame = study()[0]
    assert list(read(frame.assign(reward=frame.x > 0.5)).columns) == USUAL


@pytest.mark.parametrize("probability", [0.5, None])
def test_a_state_whose_cost_is_the_reward_is_not_dropped_quietly(probability):
    frame, by, _, rng = study()
    stock = 3 * (by.action.cumsum() - frame.action) + rng.integers(9, size=len(frame))
    with pytest.raises(csrl.InputError, match="'stock' copies the reward, or is the state"):
        read(frame.assign(stock=stock, reward=-0.1 * stock), probability=probability)


def test_an_outcome_that_its_own_randomised_action_moves_is_no_state():
    frame, by, _, _ = study()
    score = frame.reward + by.action.shift(fill_value=0)
    assert read(frame.assign(score=score, reward=score)).left_out == {"score": "copies the reward"}


def test_the_measure_behind_the_outcome():
    frame, _, _, rng = study((1, 2))
    frame["bp0"] = rng.normal(140, 15, len(frame)).round()
    frame["bp6"] = (frame.bp0 + 5 * frame.reward).round()
    with pytest.raises(csrl.InputError, match=r"from bp0, bp6.*leave_out=\['bp6'\]"):
        read(frame.assign(reward=frame.bp0 - frame.bp6), probability=None)
    assert list(read(frame.assign(reward=frame.bp6 < 140)).columns) == [*USUAL, "bp0"]
    status = rng.choice(["home", "ward", "died"], len(frame))
    assert list(read(frame.assign(status=status, reward=status != "died")).left_out) == ["status"]


def test_names_that_give_a_column_away():
    frame = study((1, 2))[0].drop(columns=["episode", "step"])
    names = ["subjectId", "x_after", "outcome", "propensity", "notes"]
    rng = np.random.default_rng(1)
    log = read(frame.assign(**{name: rng.random(len(frame)) for name in [*names, "post_code"]}, blank=None))
    assert list(log.left_out) == [*names, "blank"]


@pytest.mark.parametrize(
    ("ends", "terminated"),
    [
        ({"done": [0, 1, 0, 0]}, [1]),
        ({"isTerminal": ["no", "no", "no", "yes"]}, [3]),
        ({"done": [0, 1, 0, 1], "timeout": [0, 0, 0, 1]}, [1]),
        ({"is_last": [0, 1, 0, 1], "is_terminal": [0, 1, 0, 0]}, [1]),
        ({"terminated": [0, 1, 0, 1], "truncated": [0, 1, 0, 0]}, [1, 3]),
        ({"done": [1, 0, 0, 0]}, [1, 3]),
    ],
)
def test_done_and_its_synonyms(ends, terminated):
    columns = {"episode": [0, 0, 1, 1], "step": [0, 1, 0, 1], "x": 0.5, "action": 0, "reward": 1}
    log = csrl.read_log(pd.DataFrame(columns | ends), 2)
    assert (np.flatnonzero(log.terminated).tolist(), list(log.columns)) == (terminated, ["x"])
