import numpy as np
import pytest

from csrl_jax import InputError, log_scalars
from csrl_jax.runner.monitor import Update

UPDATE = Update(
    method="csrl",
    point={"selector.c": 0.5},
    seed=3,
    restrictions=("U", "a"),
    episode=np.array([5, 6]),
    episode_return=np.float32([10, 20]),
    chosen=np.array([1, 0]),
    delta=np.float32([np.nan, 0.5]),
    loss=np.float32([[0, 1], [2, 3]]),
    q=np.float32([[0, 4], [0, 6]]),
    steps=40,
)


class Writer(dict):
    def add_scalar(self, tag, value, step):
        assert type(value) is float and type(step) is int
        self.setdefault(tag.replace("csrl/selector.c=0.5/seed3", "RUN"), {})[step] = value


def test_logs_all_but_blanks():
    log_scalars(writer := Writer())(UPDATE)
    assert writer == {
        "return/RUN": {5: 10, 6: 20},
        "delta/RUN": {6: 0.5},
        "chosen/RUN/U": {5: 0, 6: 1},
        "chosen/RUN/a": {5: 1, 6: 0},
        "loss/RUN/U": {6: 2},
        "loss/RUN/a": {5: 1, 6: 3},
        "q/RUN/U": {6: 0},
        "q/RUN/a": {5: 4, 6: 6},
    }


def test_every_counts_from_the_start_of_the_run():
    log_scalars(writer := Writer(), every=3)(UPDATE)
    assert writer["return/RUN"] == {6: 20}


def test_bad_input():
    with pytest.raises(InputError, match="add_scalar"):
        log_scalars("runs/logs")
    with pytest.raises(InputError, match="every"):
        log_scalars(Writer(), every=0)
