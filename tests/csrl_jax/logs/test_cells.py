"""Cells that could be taken for something else."""

import numpy as np
import pandas as pd
import pytest

import csrl_jax as csrl


def read(actions=2, options=(), **columns):
    size = len(next(iter(columns.values())))
    usual = {"action": np.arange(size) % 2, "reward": np.arange(size)}
    return csrl.read_log(pd.DataFrame(usual | columns), actions, **dict(options))


@pytest.mark.parametrize(
    ("cells", "labels", "expected"),
    [
        (["5,000", "5"], ["5", "5,000"], [1, 0]),
        (["5,000", "10,000"], [10000, 5000], [1, 0]),
        ([1, 0], [True, False], [0, 1]),
        (["FALSE", "yes"], [True, False], [1, 0]),
        ([True, False], 2, [1, 0]),
        (["0,5", "1"], [1, 0.5], [1, 0]),
        (["NA", "Low  Dose"], ["low dose", "NA"], [1, 0]),
        (["a", "A"], ["A", "a"], [1, 0]),
    ],
)
def test_labels(cells, labels, expected):
    assert read(labels, action=cells).action.tolist() == expected


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["10", "2", "2.0"], (2, 10)),
        ([True, False, True], (False, True)),
        (["placebo", "Drug", "drug ", "drug", "None"], ("drug", "None", "placebo")),
        (["arm B", "arm A", "arm A"], ("arm A", "arm B")),
        (
            ["no message", "message", "untreated", "treated"] * 2,
            ("message", "no message", "treated", "untreated"),
        ),
        (pd.Categorical(["high", "low"], ["low", "unused", "high"]), ("low", "high")),
    ],
)
def test_labels_taken_from_the_log(cells, labels):
    assert read(None, action=cells).actions == read(None, action=cells[::-1]).actions == labels


@pytest.mark.parametrize(
    ("columns", "actions", "message"),
    [
        ({"action": ["5,000", "5"]}, [5, 5000], "`decimal`"),
        ({"action": ["drug", "placebo", "placebo", "plaecbo"]}, None, "Row 3.*slip for 'placebo'"),
        ({"action": [0, 1, 99]}, None, "Row 2.*none is known"),
        ({"action": ["0", "1", "lost"]}, None, "Row 2.*numbers and words"),
        ({"action": np.linspace(0, 1, 60)}, None, "60 distinct actions"),
        ({"action": ["drug", "drug"]}, None, "1 distinct"),
        ({"x": ["1", "2", "1", "3", "refused"]}, 2, "Row 4.*`na_values`"),
        ({"x": [*map(str, range(12)), *["<5"] * 20]}, 2, "Row 12"),
        ({"x": ["20%", "30"]}, 2, "Row 1.*% sign"),
        ({"x": ["1,234", "5"]}, 2, "Row 0.*`decimal`"),
        ({"x": [[1, 2], [3, 4]]}, 2, "lists or arrays"),
        ({"reward": [0.5, 2, -9999, 1]}, 2, r"Row 2.*na_values=\[-9999\]"),
        ({"reward": [0, 52000, -99, 800]}, 2, "Row 2.*code"),
        ({"reward": [0, 1, 999, 1]}, 2, "Row 2.*code"),
        ({"episode": ["7", "007", "7"], "step": [0, 1, 2]}, 2, "Row 1.*another way"),
        ({"episode": ["1.23457E+17"] * 2, "step": [0, 1]}, 2, "Row 0.*rounded this id"),
        ({"probability": [0.3] * 10}, 2, "cannot hold"),
        ({"episode": [1, 1]}, 2, "`step=None`"),
        ({"PatientID": [1, 2, 1], "visit_id": [1, 2, 3]}, 2, "ids repeat in 'PatientID'"),
        ({"step": [0, 1]}, 2, "the column 'step'"),
        ({"done": [0, 1]}, 2, "'done' says"),
        ({"mouse": list("abcd") * 3, "week": np.arange(12) // 4}, 2, "'mouse' repeats with another 'week'"),
    ],
)
def test_what_is_unclear_is_refused(columns, actions, message):
    with pytest.raises(csrl.InputError, match=message):
        read(actions, **columns)


def test_the_ways_on():
    assert read(options={"episode": None}, patient=[1, 2, 1]).episodes == 3
    assert read(options={"step": None}, episode=[2, 1, 2]).reward.tolist() == [1, 0, 2]
    assert read(options={"na_values": []}, reward=[0, 1, -9999]).reward.tolist() == [0, 1, -9999]
    options = {"na_values": [-9999, "Refused"], "drop_missing": True}
    log = read(options=options, reward=[0, 1, -9999], x=["refused", "-9999", "3"], y=[1, -9999, 2])
    np.testing.assert_array_equal(log.obs, [[np.nan, 1], [np.nan, np.nan]])


def test_numbers_that_only_look_like_codes():
    for reward in ([0, 99, 0, 99], [500, 999, 1200, 20], [-99, -80, -120, -100]):
        assert read(reward=reward, x=[-9999, 1, 2, 3]).reward.tolist() == reward


@pytest.mark.parametrize(
    ("cells", "values", "words"),
    [
        (["F", "F", "M"], [0, 0, 1], ("F", "M")),
        (["T", "N", "T"], [1, 0, 1], ("N", "T")),
        (["yes", "no", "maybe"], [2, 1, 0], ("maybe", "no", "yes")),
        (["+", "-", "?"], [0, 1, np.nan], ("+", "-")),
        (["3", "-", "4"], [3, np.nan, 4], None),
        (["Y", "n", "."], [1, 0, np.nan], None),
        (["none", "mild", "N/A"], [1, 0, np.nan], ("mild", "none")),
        (["New York", "newyork", "New York", "Bath."], [1, 1, 1, 0], ("Bath.", "New York")),
        (["2", "3a", "3b"] * 3, [0, 1, 2] * 3, ("2", "3a", "3b")),
        (["(3)", "4-", "$1,200.5", "\uff11\uff12"], [-3, -4, 1200.5, 12], None),
        (pd.Categorical(["high", "low"], ["low", "high"], ordered=True), [1, 0], ("low", "high")),
    ],
)
def test_words_and_numbers(cells, values, words):
    log = read(x=cells)
    np.testing.assert_array_equal(log.obs[:, 0], values)
    assert log.columns.categories.get("x") == words


def test_ids_are_text(read_text):
    rows = [f"{name},{step},0,1" for step in (0, 1) for name in ('"1,000"', "1", "1.10", "1.1", "01")]
    assert read_text("\n".join(["episode,step,action,reward", *rows]), 2).episodes == 5
    assert read(episode=[2**60, 2**60 + 1], step=[0, 1]).episodes == 2


def test_a_point_among_semicolons_needs_its_meaning(read_text):
    text = "action;reward\n0;12.000\n1;800\n"
    with pytest.raises(csrl.InputError, match=r"Row 2.*`decimal`"):
        read_text(text)
    assert read_text(text, decimal=",").reward.tolist() == [12000, 800]
    assert read_text(text + "1;1.200.000\n").reward.tolist() == [12000, 800, 1200000]


def test_a_lone_column_numbers_states_only_if_it_says_so():
    ages = read(age=[61, 30])
    assert (ages.states, ages.obs.tolist()) == (None, [[61], [30]])
    assert [read(State=[61, 30]).states, read(options={"states": 70}, cell=[61, 30]).states] == [62, 70]
    assert [read(ward=[0, 0]).states, read(reward=[1, 2]).states] == [1, 1]


@pytest.mark.parametrize(
    "steps",
    [
        ["31/12/2023", "02/01/2024", "01/02/2024"],
        ["12/31/23", "1/2/24", "2/1/24"],
        ["31.12.23 9:05", "31.12.23 10:00", "1.1.24 0:00"],
        ["23-12-31", "24-01-01", "24-01-15"],
        ["2023/12/31", "2024/1/2", "2024/02/01"],
        ["31 Dec 2023", "January 2, 2024", "1-Feb-24"],
        ["31DEC2023:23:00:00", "01JAN2024:01:00:00", "01JAN2024:13:00:00"],
        ["1/13/2024 12:30 AM", "1/13/2024 11:00 AM", "1/13/2024 1:00 PM"],
        ["2024-01-01T10:00+02:00", "2024-01-01T09:00Z", "2024-01-01T05:00-05:00"],
        ["13/01/2024 10:00 +0200", "13/01/2024 09:00 +0000", "13/01/2024 05:00 -05:00"],
        ["01/01/2024", "02/01/2024", "03/01/2024"],  # either reading gives this order
        ["2024-03-30 23:00:00 CET", "2024-03-31 09:00:00 CEST", "2024-04-01 08:00:00 CEST"],
        ["Sun Dec 31 23:00:00 UTC 2023", "Mon, 1 Jan 2024 09:00:00 GMT", "10:00 OCT 3 2024"],
        ["2023Q4", "2024Q1", "2024Q2"],
        ["2023-W52", "2024-W9", "2024-W10"],
        [31122023, 2012024, 1022024],
        [20231231, 20240102, 20240201],
        ["11am", "12pm", "1pm"],
        ["Dec 2023", "Jan 2024", "Feb 2024"],
        ["day -1", "Day 2", "day 10"],
        ["9:30 am", "12:00 pm", "1:15 pm"],
        ["9:30", "23:00", "25:00"],
        pd.Categorical(["start", "middle", "end"], ["start", "middle", "end"], ordered=True),
    ],
    ids=lambda steps: str(steps[0]),
)
def test_steps_in_any_usual_spelling(steps):
    shuffled = pd.DataFrame({"episode": 0, "step": steps, "action": 0, "reward": range(3)}).iloc[[2, 0, 1]]
    assert csrl.read_log(shuffled, 2).reward.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (["01/02/2024", "02/01/2024"], "'dmy' or 'mdy'"),
        (["13/01/2024", "01/13/2024"], "a date with its year"),
        (["31 Dec", "2 Jan"], "a date with its year"),
        (["Monday", "Friday"], "a date with its year"),
        (["day 3", "week 1"], "a date with its year"),
        (["23:10", "01:05"], "midnight"),
        (["01:05", "23:10"], "midnight"),
        (["20:00", "09:00"], "midnight"),
        (["11:00", "12:00", "1:00", "2:00"], "midnight"),
    ],
)
def test_steps_that_are_unclear(steps, message):
    with pytest.raises(csrl.InputError, match=message):
        read(episode=[0] * len(steps), step=steps)


@pytest.mark.parametrize("times", [[22, 23, 0], [2310, 105, 340], ["9:10", "8:50", "9:05"]])
def test_a_clock_that_starts_again(times):
    columns = {"episode": np.arange(18) // 3, "time": times * 6}
    with pytest.raises(csrl.InputError, match="midnight"):
        read(options={"step": "time"}, **columns)
    columns["time"] = [20, 0, 1, 0, 20, 10] * 3
    assert read(options={"step": "time"}, **columns).reward[:3].tolist() == [1, 2, 0]


def test_the_order_of_dates_can_be_given():
    for dates, expected in (("dmy", [1, 0]), ("mdy", [0, 1])):
        log = read(options={"dates": dates}, episode=[0, 0], step=["01/02/2024", "02/01/2024"])
        assert log.reward.tolist() == expected


def test_a_missing_action_or_reward_cuts_its_episode():
    columns = {
        "episode": [1, 1, 1, 2, 2, 3],
        "step": [0, 1, 2, 0, 1, 0],
        "x": [1.5, 2, 3, 4, 5, 6],
        "action": [0, 1, 1, None, 0, 1],
        "reward": [1, None, 3, 4, 5, 6],
    }
    with pytest.raises(csrl.InputError, match=r"0 of 2 after 0, 1 of 3 after 1.*`drop_missing=True`"):
        read(**columns)
    log = read(options={"drop_missing": True}, **columns)
    assert (log.reward.tolist(), log.episode.tolist(), log.dropped) == ([1, 6], [0, 1], 4)
    assert (log.next_obs[0, 0], log.last.tolist(), log.terminated.tolist()) == (
        2,
        [True, True],
        [False, True],
    )
    assert "missing action or reward: 4" in repr(log) and not log.censored.any()
