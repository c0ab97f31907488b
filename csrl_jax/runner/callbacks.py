"""Ready-made values for the `callback` of `sweep`."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from csrl_jax.base.errors import InputError, check_count
from csrl_jax.runner.monitor import Update


class Writer(Protocol):
    def add_scalar(self, tag: str, value: float, step: int, /) -> object: ...


def log_scalars(writer: Writer, *, every: int = 1) -> Callable[[Update], None]:
    """A callback that logs each run to anything with `add_scalar(tag, value, step)`.

    Tags are `return/RUN`, `delta/RUN`, and `chosen/RUN/RULE`, `loss/RUN/RULE` and `q/RUN/RULE`, where
    RUN is the method, the grid point and the seed. The step is the episode.

    Args:
        writer: such as TensorBoard's `SummaryWriter`. Closing it is left to you.
        every: log only the episodes whose number is a multiple of this.
    """
    if not callable(getattr(writer, "add_scalar", None)):
        raise InputError(f"The writer needs a method add_scalar(tag, value, step), and {writer!r} has none.")
    check_count("every", every)

    def callback(update: Update) -> None:
        point = (f"{key}={value}" for key, value in update.point.items())
        run = "/".join([update.method, *point, f"seed{update.seed}"])
        series = {f"return/{run}": update.episode_return, f"delta/{run}": update.delta}
        trained = (update.loss != 0) | (update.q != 0)
        for k, rule in enumerate(update.restrictions):
            series[f"chosen/{run}/{rule}"] = update.chosen == k
            series[f"loss/{run}/{rule}"] = np.where(trained[:, k], update.loss[:, k], np.nan)
            series[f"q/{run}/{rule}"] = np.where(trained[:, k], update.q[:, k], np.nan)
        for tag, values in series.items():
            for i in np.flatnonzero((update.episode % every == 0) & np.isfinite(values)):
                writer.add_scalar(tag, float(values[i]), int(update.episode[i]))

    return callback
