import numpy as np

from scripts.reproduction import tables


def ramp(episodes_to_top, top, seeds=3):
    return np.tile(top * np.minimum(np.arange(200) / episodes_to_top, 1), (seeds, 1))


def test_one_highest_value_serves_all_methods():
    curves = {
        "csrl": ramp(49, 10),
        "ssbas": ramp(99, 9.5),
        "unconstrained": ramp(10, 8),
        "oracle": ramp(1e-9, 10),
    }
    reached = tables.reach(curves, window=1)
    assert [reached[name].episodes[0].tolist() for name in curves] == [
        [45, 48],
        [94, np.inf],
        [np.inf] * 2,
        [1, 1],
    ]
    text = tables.markdown({"hiv": reached}, "")
    assert "| hiv | ssbas | 2.1 | 27 | 4.2+ | 20+ |" in text
    assert "| hiv | unconstrained | 200+ | 1,600 | 200+ | 11K |" in text


def test_a_lucky_first_episode_does_not_count_as_reached():
    curve = ramp(100, 10)
    curve[:, 0] = 10
    assert tables.reach({"csrl": curve}, window=10)["csrl"].episodes[0, 0] == 91


def test_intervals_span_the_seeds():
    curves = np.vstack([ramp(19, 1, 1), ramp(99, 1, 1)])
    assert tables.episodes_cell(tables.reach({"csrl": curves}, window=1)["csrl"], 0) == "80 [18, 90]"


def test_a_ratio_says_which_side_did_not_get_there():
    never, soon = (tables.Reach(np.full((41, 2), count), 200) for count in (np.inf, 50))
    assert [tables.speedup_cell(*pair, 0) for pair in ((soon, never), (never, never))] == ["<0.2", "neither"]
