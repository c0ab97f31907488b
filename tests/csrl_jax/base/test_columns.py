import json
from collections import OrderedDict, namedtuple

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from csrl_jax import InputError
from csrl_jax.base.columns import Columns

COLUMNS = Columns(["age", "sex", "body weight"], {"sex": ["female", "male"]}, ["body weight"])
ROW = {"Body_Weight": 70.5, "id": "p1", "SEX": "Male", "age": 40}
TABLE = {"body_weight": [70.5, None], "sex": ["male", "female"], "age": [40, 81]}


@pytest.mark.parametrize(
    "row",
    [
        ROW,
        OrderedDict(ROW),
        pd.Series(ROW),
        namedtuple("Row", ROW)(**ROW),
        pd.DataFrame([ROW]).to_records(index=False)[0],
        xr.Dataset(ROW),
        xr.DataArray([70.5, 1, 40], coords={"column": ["body weight", "sex", "age"]}),
        [40, "male", 70.5],
        pd.Series([40, "male", 70.5]),
        np.array([40, 1, 70.5]),
    ],
)
def test_one_row_is_read_by_its_names_or_else_in_order(row):
    read = COLUMNS.read(row)
    assert read.dtype == np.float32 and read.tolist() == [40, 1, 70.5]


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        pd.DataFrame(TABLE),
        pd.DataFrame(TABLE).convert_dtypes().astype({"sex": "category"}),
        pd.DataFrame(TABLE).to_dict("records"),
        pd.DataFrame(TABLE).to_records(),
        pd.DataFrame(TABLE).to_xarray(),
        xr.DataArray([[1, 0], [70.5, np.nan], [40, 81]], {"c": ["sex", "body weight", "age"], "row": [7, 8]}),
        [[40, "male", 70.5], [81, "female", pd.NA]],
    ],
)
def test_many_rows_are_read_alike(table):
    np.testing.assert_array_equal(COLUMNS.read(table), [[40, 1, 70.5], [81, 0, np.nan]])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"age": 1, "sex": "male"}, "has no 'body weight'"),
        (ROW | {"SEX": "mael"}, "Unknown 'sex' value 'mael'. Did you mean 'male'"),
        (ROW | {"SEX": 2}, "not the index of one of its words: female, male"),
        (ROW | {"age": None}, "'age' is missing"),
        (ROW | {"age": "old"}, "holds 'old' as 'age', which must be a number"),
        (ROW | {"Sex": "female"}, "has 'sex' twice"),
        (TABLE | {"age": [1, None]}, "in row 1 .* 'age' is missing"),
        (TABLE | {"age": [1]}, "must have one shape"),
        ([40, 1], "an entry for each of age, sex, body weight"),
    ],
)
def test_what_does_not_fit_is_refused(value, message):
    with pytest.raises(InputError, match=message):
        COLUMNS.read(value)


def test_traced_numbers_are_matched_and_judged():
    def read(row):
        return COLUMNS.read(row), COLUMNS.accepts(COLUMNS.read(row))

    rows = OrderedDict(
        sex=np.array([1, 2, 0]), body_weight=np.array([np.nan, 1, 2]), age=np.array([3, 4, np.nan])
    )
    obs, accepted = jax.jit(jax.vmap(read))(rows)
    np.testing.assert_array_equal(obs, [[3, 1, np.nan], [4, 2, 1], [np.nan, 0, 2]])
    assert accepted.tolist() == [True, False, False]


def test_columns_come_back_whole_from_json():
    back = Columns.from_stored(json.loads(json.dumps(COLUMNS.stored())))
    assert (back, back.categories, back.optional) == (tuple(COLUMNS), COLUMNS.categories, {"body weight"})
    assert back == COLUMNS != Columns(COLUMNS, {"sex": ["male", "female"]}, COLUMNS.optional)


def test_a_number_that_is_also_a_word_is_not_taken_for_an_index():
    children = Columns(["children"], {"children": ["1", "2", "3+"]})
    assert children.read({"children": "1"}).tolist() == children.read(np.zeros(1)).tolist() == [0]
    with pytest.raises(InputError, match="may be a word or a word's index"):
        children.read({"children": 1})
