import io
import pickle

import numpy as np
import pandas as pd
import pytest

import csrl_jax as csrl

ACTIONS = ["None", "low dose", "high"]
CLEAN = """episode,step,age,frail,action,reward,probability,truncated
2,0,61.5,1,low dose,0.5,0.25,0
2,1,62.5,0,None,-1250.5,0.5,0
10,0,30.25,0,high,0,1,0
10,1,31,0,None,2,0.5,0
10,2,32,1,high,3,0.75,1
"""


@pytest.fixture
def read(tmp_path):
    def read(text, actions=ACTIONS, **options):
        (tmp_path / "log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return csrl.read_log(tmp_path / "log.csv", actions, **options)

    return read


def frame():
    return pd.read_csv(io.StringIO(CLEAN), keep_default_na=False)


def check(log):
    assert log.obs.tolist() == [[61.5, 1], [62.5, 0], [30.25, 0], [31, 0], [32, 1]]
    assert log.next_obs.tolist() == [[62.5, 0], [62.5, 0], [31, 0], [32, 1], [32, 1]]
    assert log.obs.dtype == np.float32 and log.states is None
    assert log.action.tolist() == [1, 0, 2, 0, 2]
    assert log.reward.tolist() == [0.5, -1250.5, 0, 2, 3]
    assert log.probability.tolist() == [0.25, 0.5, 1, 0.5, 0.75]
    assert (log.episode.tolist(), log.step.tolist()) == ([0, 0, 1, 1, 1], [0, 1, 0, 1, 2])
    assert [np.flatnonzero(x).tolist() for x in (log.last, log.terminated, log.censored)] == [
        [1, 4],
        [1],
        [4],
    ]
    assert [name.lower() for name in log.columns] == ["age", "frail"]


HEADER, *ROWS = CLEAN.splitlines()
VARIANTS = {
    "clean": CLEAN,
    "reversed": "\n".join([HEADER, *ROWS[::-1]]),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "capitals": CLEAN.upper(),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1250", "1.250"),
    "thousands": CLEAN.replace("-1250.5", '"-1,250.5"'),
    "title": "Ward 7, by episode\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n10,0", "\n\n,,,,,,,\n10,0") + "  \n",
    "flags as text": CLEAN.replace(",0\n", ",no\n").replace(",1\n", ",TRUE\n").replace("61.5,1", "61.5,Yes"),
    "blank flags": CLEAN.replace(",0\n", ",\n"),
    "percent": CLEAN.replace(",0.25,", ",25%,"),
    "trailing separator": "\n".join([HEADER, *(row + "," for row in ROWS)]),
    "row numbers": frame().to_csv(),
    "dates": frame().assign(step=lambda x: [f"2024-03-0{n + 1} 08:00" for n in x.step]).to_csv(index=False),
    "clock": frame().assign(step=lambda x: [f"{n + 9}:30" for n in x.step]).to_csv(index=False),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_as_people_keep_it_reads_like_the_clean_one(read, name):
    check(read(VARIANTS[name]))


def test_frames_and_parquet(tmp_path):
    nullable = frame().convert_dtypes().astype({"action": "category", "truncated": "boolean"})
    padded = nullable.reindex([4, 9, 2, 0, 3, 1])
    padded.to_parquet(tmp_path / "log.parquet")
    for source in (frame(), padded, frame().set_index(["episode", "step"]), tmp_path / "log.parquet"):
        check(csrl.read_log(source, ACTIONS))


def test_other_names_and_encodings(read):
    text = frame().rename(columns={"episode": "Patient ID", "probability": "p"}).assign(note="é").to_csv()
    options = {"episode": "patient_id", "probability": "p", "features": ["age", "frail"]}
    check(read(text.encode("cp1252"), encoding="cp1252", **options))
    with pytest.raises(csrl.InputError, match="give its `encoding`"):
        read(text.encode("cp1252"), **options)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("31,0,None", "old,0,None", "Row 7, column 'age', holds 'old'"),
        ("31,0,None", "1e99,0,None", "Row 7, column 'age'"),
        ("31,0,None", '"3,1",0,None', "Row 7, column 'age', holds '3,1'.*decimal points"),
        ("31,0,None", "no,0,None", "Row 7, column 'age', holds 'no'"),
        ("31,0,None", "0,None", "Row 7 .* has 7 cells, and the header has 8"),
        ("low dose", "lo dose", "Row 4, column 'action'.*nearest is 'low dose'"),
        ("None,2,", "None,,", "Row 7, column 'reward', is empty"),
        ("0.75", "0", "Row 8, column 'probability'"),
        ("0.25,0\n", "0.25,1\n", "Row 4, column 'truncated'.*later rows"),
        ("0.25,0\n", "0.25,maybe\n", "Row 4, column 'truncated'.*true or false"),
        ("10,2,", "10,1,", "Row 8, column 'step'.*row 7 is the same step"),
        ("10,2,", "10,01/02/2024,", "Row 8, column 'step'"),
        ("10,2,", ",2,", "Row 8, column 'episode', is empty"),
        ("0.75,1", "0.75,1,7", "Row 8, column 9"),
        ("0.75,1", "0.75,1,7,7", "Row 8 .* has 10 cells"),
        ("reward", "score", "no column 'reward'.*score"),
        ("frail", "Age", "two columns named"),
    ],
)
def test_an_error_names_the_row_and_the_column(read, old, new, message):
    with pytest.raises(csrl.InputError, match=message):
        read("A title\n\n" + CLEAN.replace(old, new))


def test_words_gaps_and_one_row_per_person(read):
    rows = ["North,61,0,1", "south ,,1,2", "NORTH,NA,1,3", ",30,0,4", "east,40,0,5"]
    for order in (1, -1):
        log = read("\n".join(["site,age,action,reward", *rows[::order]]), 2)
        assert [word.lower() for word in log.columns.categories["site"]] == ["east", "north", "south"]
        assert log.columns.optional == {"site", "age"} and log.episodes == 5 and log.terminated.all()
        expected = [[1, 61], [2, np.nan], [1, np.nan], [np.nan, 30], [0, 40]]
        np.testing.assert_array_equal(log.obs[::order], expected)


def test_a_point_is_not_guessed_beside_decimal_commas(read):
    text = "episode;step;x;action;reward\n1;0;0,5;0;1.250\n"
    assert read(text, 2).reward.tolist() == [1250]
    assert read(text.replace("0,5", "0.5"), 2).reward.tolist() == [1.25]
    with pytest.raises(csrl.InputError, match=r"Row 2, column 'reward'.*decimal commas"):
        read(text.replace("1.250", "1.25"), 2)


def test_numbered_states_and_next_columns(read):
    text = "episode,step,s,action,reward,terminated,next_s\na,0,3,1.0,1,0,\na,1,4,0,1,0,7\nb,0,0,0,1,0,\n"
    log = read(text, 2)
    assert (log.obs.dtype, log.states, log.columns, log.probability) == (np.int32, 8, ("s",), None)
    assert (log.next_obs.tolist(), log.censored.tolist()) == ([4, 7, 0], [False, False, True])
    assert not log.terminated.any()
    assert read(text, 2, states=20).states == 20
    assert read(text, 2, states=False).obs.tolist() == [[3], [4], [0]]
    with pytest.raises(csrl.InputError, match=r"Row 3, column 'next_s'.*from 0 to 4"):
        read(text, 2, states=5)
    with pytest.raises(csrl.InputError, match="'frail' has none"):
        csrl.read_log(frame().assign(next_age=1), ACTIONS)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset(tmp_path, monkeypatch):
    import minari
    from gymnasium import spaces
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    seen = np.arange(6, dtype=np.float32).reshape(3, 2)
    common = {"observations": seen, "actions": np.array([3, 2]), "rewards": [1.0, 2.0]}
    episodes = [
        EpisodeBuffer(id=n, terminations=[False, n == 0], truncations=[False, n == 1], infos={}, **common)
        for n in range(2)
    ]
    dataset = minari.create_dataset_from_buffers(
        "toy-v0", episodes, observation_space=spaces.Box(0, 9, (2,)), action_space=spaces.Discrete(3, start=1)
    )
    for labels in (None, [1, 2, 3], [3, 1, 2]):
        log = csrl.read_log(dataset, labels)
        assert [log.actions[n] for n in log.action] == [3, 2, 3, 2]
    for log in (csrl.read_log(dataset), csrl.read_log(tmp_path / "toy-v0", ["left", "stay", "right"])):
        assert (log.obs.tolist(), log.next_obs.tolist()) == (seen[:2].tolist() * 2, seen[1:].tolist() * 2)
        assert (log.action.tolist(), log.returns.tolist()) == ([2, 1, 2, 1], [3, 3])
        assert log.terminated.tolist() == [False, True, False, False] and not log.censored.any()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (HEADER, "no rows"),
        ("a,b\n1,2", "no header"),
        (pickle.dumps([1]), "pickle"),
        (b"PAR1 and no more", "not a whole Parquet"),
        (b"SQLite format 3\0" + bytes(200), "Cannot read the journal"),
    ],
)
def test_what_is_no_log(read, content, message):
    with pytest.raises(csrl.InputError, match=message):
        read(content)


@pytest.mark.parametrize("actions", ["ab", [], ["a", "a"], 0, 10**9, {"a", "b"}])
def test_bad_actions(actions):
    with pytest.raises(csrl.InputError, match="actions"):
        csrl.read_log(frame(), actions)


def test_a_file_that_would_not_fit_is_refused(read, monkeypatch):
    monkeypatch.setattr("csrl_jax.base.resources.host_bytes", lambda: 100)
    with pytest.raises(csrl.InputError, match="is free"):
        read(CLEAN)
