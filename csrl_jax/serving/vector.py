"""Playing a cohort in a vector environment with Gymnasium's interface."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from csrl_jax.base.errors import InputError
from csrl_jax.serving.reader import stack

_FINAL = ("final_obs", "final_observation")
_ADVICE = "Set the attribute `envs.unwrapped.autoreset_mode` to the AutoresetMode that it follows."


def play(cohort: Any, envs: Any, episodes: int, ids: Iterator[str], seed: int | None) -> None:
    """Play `episodes` episodes to their ends. If that fails, those under way are cut short."""
    names = np.full(envs.num_envs, "", object)
    try:
        _play(cohort, envs, episodes, ids, seed, names)
    except BaseException:
        with contextlib.suppress(InputError):  # none is open, or the journal is closed
            cohort.end(list(filter(cohort.open_episodes.__contains__, names)))
        raise


def _play(
    cohort: Any, envs: Any, episodes: int, ids: Iterator[str], seed: int | None, names: np.ndarray
) -> None:
    size, declared, started = envs.num_envs, _declared_mode(envs), 0
    (obs, _), starting, resetting = envs.reset(seed=seed), np.ones(size, bool), np.zeros(size, bool)
    while True:
        for i in np.flatnonzero(starting)[: episodes - started]:
            names[i], started = next(ids), started + 1
        live, actions = names != "", np.full(size, int(envs.single_action_space.start))
        if not live.any() and started == episodes:
            return
        if live.any():
            actions[live] = cohort.act(_rows(obs, live), episode=names[live])
        if (spare := ~live & ~resetting).any():  # it has no episode left to play, and is stepped all the same
            actions[spare] = cohort._legal(_rows(obs, spare), int(spare.sum()))
        obs, *signals, info = envs.step(actions)
        reward, terminated, truncated = map(np.asarray, signals)
        ended = np.logical_or(terminated, truncated)
        final = _final(obs, info, ended)
        if ended[resetting].any() or (declared is None and reward[resetting].any()):
            raise InputError(
                f"After an episode's end, the environment's next step was not a reset. {_ADVICE}"
            )
        if final is None and ended.any() and declared == "SameStep":
            raise InputError(f'The environment gave no info["final_obs"] at an episode\'s end. {_ADVICE}')
        if live.any():
            reached = _rows(obs if final is None else final, live)
            cohort.observe(reached, reward[live], terminated[live], truncated[live], episode=names[live])
        names[ended] = ""
        if final is None and declared == "Disabled" and ended.any():
            obs, _ = envs.reset(options={"reset_mask": ended})
        # In the mode `NextStep`, the step after an episode's end only resets its environment.
        waits = ended & (final is None and declared != "Disabled")
        starting, resetting = resetting | (ended & ~waits), waits


def _declared_mode(envs: Any) -> str | None:
    """Gymnasium's own classes share their `metadata`, so the instance's attribute comes first."""
    core = getattr(envs, "unwrapped", envs)
    mode = getattr(core, "autoreset_mode", None) or (getattr(core, "metadata", None) or {}).get(
        "autoreset_mode"
    )
    return getattr(mode, "value", mode)


def _final(obs: Any, info: Any, ended: np.ndarray) -> Any:
    """The true next observations, which only an environment that resets within the step gives."""
    given = [info[name] for name in _FINAL if isinstance(info, Mapping) and name in info]
    if not given:
        return None
    if getattr(given[0], "dtype", None) == np.dtype(object):  # Gymnasium fills only the places that ended
        return stack([given[0][i] if done else _rows(obs, i) for i, done in enumerate(ended)])
    pairs = zip(*(jax.tree.leaves(_rows(x, ~ended)) for x in (obs, given[0])), strict=True)
    if not all(np.array_equal(x, y, equal_nan=True) for x, y in pairs):
        raise InputError(
            'A wrapper changes the observations, but not info["final_observation"]. It must change both.'
        )
    return given[0]


def _rows(obs: Any, where: Any) -> Any:
    return jax.tree.map(lambda x: np.asarray(x)[where], obs)
