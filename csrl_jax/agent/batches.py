"""Reading a cohort's calls, which are about one episode or a list of them."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from csrl_jax.agent.limits import Limits
from csrl_jax.agent.reader import Reader, read_column
from csrl_jax.agent.steps import Observation
from csrl_jax.base.errors import InputError
from csrl_jax.base.inputs import as_array, fields_of
from csrl_jax.logs.log import as_names
from csrl_jax.rules.rule import View

_RESERVED = {
    "episode",
    "step",
    "action",
    "reward",
    "probability",
    "terminated",
    "truncated",
    "rule",
    "deployment",
}


class Call(NamedTuple):
    """A call about N episodes. `obs` has a leading axis of N, or is None. `hard` is `bool[N, A]`."""

    names: list[Hashable]
    is_batch: bool
    steps: list[Any]
    obs: Any
    hard: np.ndarray

    def column(self, name: str, value: Any, dtype: Any) -> np.ndarray:
        """One value for each episode. A single one stands for all."""
        shape = (len(self.names),) if self.is_batch and np.ndim(value) else ()
        return np.broadcast_to(as_array(name, value, shape, dtype), len(self.names))


def _names(episode: Any) -> tuple[list[Any], bool]:
    given = episode.tolist() if hasattr(episode, "tolist") else episode
    is_batch = isinstance(given, list | tuple | range)
    names = list(given) if is_batch else [given]
    if not set(map(type, names)) <= {int, str}:
        names = [name.item() if isinstance(name, np.generic) else name for name in names]
    for name in names:
        if type(name) is not str and not (type(name) is int and abs(name) < 2**63):
            raise InputError(f"An episode's id must be text or a whole number below 2**63, not {name!r:.60}.")
    if not names or len(set(names)) < len(names):
        raise InputError("`episode` must list at least one id, and each only once.")
    return names, is_batch


def read(reader: Reader, limits: Limits, episode: Any, step: Any, obs: Any, mask: Any) -> Call:
    names, is_batch = _names(episode)
    shape = len(names), reader.num_actions
    if obs is not None:
        single = None if is_batch else reader.view(obs, None, None).obs
        obs = reader.column("obs", obs, len(names)) if is_batch else jax.tree.map(lambda x: x[None], single)
    limits.check_masks(mask is not None)
    hard = np.ones(shape, bool) if mask is None else read_column("mask", mask, shape[not is_batch :], bool)
    call = Call(names, is_batch, [None] * len(names), obs, hard.reshape(shape))
    return call if step is None else call._replace(steps=call.column("step", step, np.int32).tolist())


def refuse(episodes: Sequence[Any], wrong: Any, cause: str) -> None:
    """Name the first of some episodes, or of their ids, for which something is `wrong`."""
    if wrong.any():
        first = episodes[int(wrong.argmax())]
        raise InputError(f"Episode {getattr(first, 'name', first)!r}: {cause}.")


def column_names(reader: Reader, given: Sequence[str] | None) -> list[str]:
    """A name for each entry of the observation, as in `obs_0` or `obs_speed`."""
    usual = [
        "_".join(map(str, (*field.path, *index)))
        for field in fields_of({"obs": reader.spec.obs})
        for index in np.ndindex(field.shape)
    ]
    names = usual if given is None else list(map(str, as_names("columns", given)))
    if len(names) != len(usual):
        raise InputError(f"`columns` has {len(names)} names, and an observation has {len(usual)} entries.")
    if taken := [name for name in names if name.lower() in _RESERVED]:
        raise InputError(f"`columns` has {taken[0]!r}, which is the name of one of a log's own columns.")
    return names


def check_rules_unchanged(reader: Reader, seen: Observation, source: object) -> None:
    """Refuse rules that no longer give the masks of stored decisions. A hard mask may have been narrowed."""
    masks = reader.respond(View(seen.obs))[0]
    changed = [*(masks != seen.masks)[:, :-1].any((0, 2)), (seen.masks > masks)[:, -1].any()]
    for label, differs in zip(
        [*(f"rule {name!r}" for name in reader.rules.names), "the hard mask"], changed, strict=True
    ):
        if differs:
            raise InputError(
                f"{source} is another cohort's: {label} allows other actions. Nothing was changed."
            )
