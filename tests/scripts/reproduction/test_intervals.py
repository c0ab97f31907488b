import numpy as np
import pytest

from scripts.reproduction import intervals


def missed(found, truth):
    return np.mean([not low <= truth <= high for _, low, high in found])


@pytest.mark.parametrize(("ratio", "spread"), [(1, 1), (0.3, 0.2), (2, 3)])
def test_ratios_and_differences_of_two_methods(ratio, spread):
    draws = np.random.default_rng(0).normal(size=(2000, 2, 10)) * [[spread], [1]] + [[5 * ratio], [5]]
    pair = np.moveaxis(draws, 0, -1)
    assert 0.03 < missed(np.transpose(intervals.ratio_interval(*pair)), ratio) < 0.07
    assert 0.03 < missed(np.transpose(intervals.difference_interval(*pair)), 5 * ratio - 5) < 0.07


@pytest.mark.filterwarnings("error")
def test_seeds_that_all_agree_give_intervals_of_no_width_and_one_seed_gives_none():
    a, b = np.full(3, 500.0), np.full(4, 250.0)
    assert intervals.difference_interval(a, b) == (250,) * 3 and intervals.ratio_interval(a, b) == (2,) * 3
    np.testing.assert_equal(intervals.ratio_interval(a[:1], b), (2, np.nan, np.nan))
