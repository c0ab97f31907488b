import bz2
import datetime
import gzip
import importlib.util
import io
import lzma
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import rdata

import csrl_jax as csrl

TEXT = "age,site,action,reward\n61.5,North side,drug,0.5\nNA,east,placebo,2\n30,east,drug,-1\n"


def frame():
    return pd.read_csv(io.StringIO(TEXT))


def check(log):
    np.testing.assert_array_equal(log.obs, [[61.5, 1], [np.nan, 0], [30, 0]])
    assert log.columns.categories == {"site": ("east", "North side")} and log.columns.optional == {"age"}
    assert [log.actions[n] for n in log.action] == ["drug", "placebo", "drug"]
    assert log.reward.tolist() == [0.5, 2, -1]


def zipped(*names):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, TEXT)
    return packed.getvalue()


SPACED = frame().to_csv(sep=" ", na_rep="NA", index=False)
FILES = {
    "gzip": gzip.compress(TEXT.encode()),
    "bzip2": bz2.compress(TEXT.encode(), 1),
    "xz": lzma.compress(TEXT.encode()),
    "zip": zipped("a/log.csv"),
    "spaces": SPACED,
    "aligned": "".join("  " + line.replace("t ", "t    ") + " \n" for line in SPACED.splitlines()),
    "NumPy's header": "# " + SPACED,
    "R's row names": frame().to_csv(sep=" ", na_rep="NA").lstrip(),
    "a title with a line break": '"Ward 7,\nby action and reward",,,\n' + TEXT,
    "a long preamble": "# These rows were exported, as they are, from the ward\n" * 50
    + TEXT.replace(",", "|"),
}


@pytest.mark.parametrize("name", FILES)
def test_text(read_text, name):
    check(read_text(FILES[name], name="[a]*.txt"))


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (SPACED.replace("NA ", ""), "log.txt", "Row 3 .* has 3 cells"),
        (TEXT + "91.5,Total,,1.5\n", "log.csv", "Row 5.*totals"),
        (TEXT.replace("east", '"east', 1), "log.csv", "Row 3"),
        (zipped("a.csv", "b.csv"), "log.zip", "archive of 2 files"),
        (gzip.compress(TEXT.encode())[:-12], "log.csv.gz", "Cannot read"),
        *((TEXT, f"log.{ending}", "Cannot read") for ending in ("dta", "sav", "xpt", "xlsx", "rds")),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_damaged_file(read_text, content, name, message):
    with pytest.raises(csrl.InputError, match=message):
        read_text(content, name=name)


def test_a_packed_file_is_measured_as_it_unpacks(read_text, monkeypatch):
    monkeypatch.setattr("csrl_jax.base.resources.host_bytes", lambda: 10**6)
    with pytest.raises(csrl.InputError, match="is free"):
        read_text(gzip.compress(TEXT.encode() * 10**4))


def test_short_rows_are_counted_before_they_are_read(read_text, monkeypatch):
    monkeypatch.setattr("csrl_jax.base.resources.host_bytes", lambda: 10**6)
    assert len(read_text("action,reward\n" + "0,1\n1,0\n" * 1000)) == 2000
    with pytest.raises(csrl.InputError, match="is free"):
        read_text("action,reward\n" + "0,1\n1,0\n" * 10**4)
    with pytest.raises(csrl.InputError, match="is free"):
        csrl.read_log(pd.DataFrame({"action": [0, 1] * 10**4, "reward": 0}))


def test_a_workbook(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "log.XLSX", engine="openpyxl") as book:
        pd.DataFrame({"Read me": ["age", "action", "reward"]}).to_excel(book, sheet_name="notes")
        frame().to_excel(book, sheet_name="2024", startrow=2, startcol=1, index=False)
    check(csrl.read_log(path))
    visits = frame().assign(episode=7, step=[datetime.datetime(2024, month, 1) for month in (3, 1, 2)])
    with pd.ExcelWriter(path, engine="openpyxl", mode="a") as book:
        visits.to_excel(book, sheet_name="visits", index=False)
        visits.assign(reward=[1, "lost", 2]).to_excel(book, sheet_name="slips", startrow=1, index=False)
    assert csrl.read_log(path, table="visits").reward.tolist() == [2, -1, 0.5]
    for table, message in ((None, "2024, visits, slips"), ("visit", "'visits'"), ("slips", "Row 4.*'lost'")):
        with pytest.raises(csrl.InputError, match=message):
            csrl.read_log(path, table=table)


@pytest.mark.parametrize("ending", ["dta", "sav", "xpt", "rds", "rda"])
def test_a_statistics_package(tmp_path, ending):
    path = tmp_path / f"log.{ending}"
    if ending in ("rds", "rda"):
        table = frame().astype({"action": "category", "site": "category"})
        getattr(rdata, f"write_{ending}")(
            path, table if ending == "rds" else {"a": table, "b": table[["age"]]}
        )
    else:
        getattr(pyreadstat, f"write_{ending.replace('xpt', 'xport')}")(frame(), str(path))
    check(csrl.read_log(path))


@pytest.mark.parametrize("ending", ["dta", "sav"])
def test_value_labels_and_special_missing_values(tmp_path, ending):
    special = "a" if ending == "dta" else -1
    table = pd.DataFrame(
        {"age": [61, special, 98], "pain": [3, 1, 9], "action": [2, 1, 2], "reward": [1, 2, 1]}
    )
    labels = {
        "age": {98: "Don't know"},
        "pain": {1: "mild", 2: "bad", 3: "awful", 9: "Refused"},
        "action": {1: "placebo", 2: "drug"},
        "reward": {1: "Yes", 2: "No"},
    }
    gaps = {"missing_user_values" if ending == "dta" else "missing_ranges": {"age": [special]}}
    write = getattr(pyreadstat, f"write_{ending}")
    write(table, path := str(tmp_path / f"log.{ending}"), variable_value_labels=labels, **gaps)
    log = csrl.read_log(path)
    np.testing.assert_array_equal(log.obs, [[61, 1], [np.nan, 0], [np.nan, np.nan]])
    assert log.columns.categories == {"pain": ("mild", "awful")}
    assert (log.actions, log.action.tolist(), log.reward.tolist()) == (
        ("placebo", "drug"),
        [1, 0, 1],
        [1, 0, 1],
    )
    assert csrl.read_log(path, [2, 1]).action.tolist() == [0, 1, 0]


def r_value(values, **attributes):
    """A vector of strings, numbers or other vectors, in R's serialisation as text."""
    kind = {str: 16, int: 14, list: 19}[type(values[0])]
    lines = [kind + 512 * bool(attributes) + 256 * ("class" in attributes), len(values)]
    for value in values:
        lines += [262153, len(value), value] if kind == 16 else value if kind == 19 else [value]
    for name, value in attributes.items():
        lines += [1026, 1, 262153, len(name), name, *value]
    return lines + [254] * bool(attributes)


def test_dates_and_labels_in_a_tibble(read_text):
    def classed(values, *classes, **attributes):
        return r_value(values, **{"class": r_value(classes)}, **attributes)

    arms = r_value([1, 2], names=r_value(["placebo", "drug"]))
    columns = {
        "episode": r_value([5, 5]),
        "step": classed([19800, 19790], "Date"),
        "born": classed([100, 100], "POSIXct", "POSIXt"),
        "action": classed([1, 2], "haven_labelled", "vctrs_vctr", "double", labels=arms),
        "reward": r_value([3, 4]),
    }
    names = {"names": r_value(list(columns)), "row.names": r_value(["a", "b"])}
    table = classed(list(columns.values()), "tbl_df", "tbl", "data.frame", **names)
    log = read_text("\n".join(map(str, ["A", 2, 262913, 131840, *table, ""])), name="log.rds")
    assert (log.actions, log.action.tolist(), log.reward.tolist()) == (("placebo", "drug"), [1, 0], [4, 3])
    assert list(log.left_out) == ["born"]


@pytest.mark.parametrize(
    ("file", "action", "reward", "options", "left_out"),
    [
        (
            "thornton_hiv/thornton_hiv.dta",
            "any",
            "got",
            {"leave_out": ["tinc"], "drop_missing": True},
            ["tinc"],
        ),
        ("nsw_mixtape/nsw_mixtape.dta", "treat", "re78", {}, ["data_id"]),
        ("social_insure/Cai_2015.csv", "intensive", "takeup_survey", {"probability": 0.5}, ["address"]),
        ("black_politicians/black_politicians.csv", "treat_out", "responded", {"probability": 0.5}, []),
    ],
)
def test_a_published_trial(file, action, reward, options, left_out):
    path = Path(importlib.util.find_spec("causaldata").origin).parent / file
    whole = pd.read_stata(path) if path.suffix == ".dta" else pd.read_csv(path)
    table, log = (
        whole.dropna(subset=[action, reward]),
        csrl.read_log(path, action=action, reward=reward, **options),
    )
    assert (list(log.left_out), log.dropped) == (left_out, len(whole) - len(table))
    assert list(log.columns) == list(table.columns.drop([action, reward, *left_out]))
    np.testing.assert_array_equal([log.action, log.reward], table[[action, reward]].T)
    numeric = [name not in log.columns.categories for name in log.columns]
    np.testing.assert_allclose(log.obs[:, numeric], table[list(log.columns)].loc[:, numeric], rtol=1e-6)
