import numpy as np

from csrl_jax import DoubleDQN
from csrl_jax.tasks import methods
from scripts.reproduction import search

START = {name: ladder[2] for name, ladder in search.LADDERS.items()}


def scored_by(peak):
    def score(points):
        rungs = [
            sum(abs(search.LADDERS[name].index(point[name]) - rung) for name, rung in peak.items())
            for point in points
        ]
        return [-distance + np.array([-0.1, 0, 0.1]) for distance in rungs]

    return score


def test_the_climb_finds_a_far_peak_and_leaves_flat_settings_alone():
    best = search.climb(START, scored_by({"learning_rate": 9, "n_step": 0}), most_updates=1)
    assert best == START | {"learning_rate": 0.002, "n_step": 1}


def test_the_update_rate_stops_at_its_bound():
    assert search.climb(START, scored_by({"updates_per_step": 12}), most_updates=2)["updates_per_step"] == 2


def test_a_point_sets_the_rate_of_updates():
    for rate in (1 / 64, 1, 8):
        learner = methods.configured(DoubleDQN(), START | {"updates_per_step": rate})
        assert learner.updates / learner.train_every == rate
