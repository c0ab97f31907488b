"""Whether a stored sweep, agent or cohort has the same problem as the one that would go on from it.

Code cannot be compared. So a stored run holds some states and what the user's functions made of them.
When the run goes on, the functions are asked again, and must give the same answers.
"""

import itertools
import platform
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from csrl_jax.base import contexts, trees
from csrl_jax.base.errors import InputError
from csrl_jax.loop import migrations, trials
from csrl_jax.loop.problem import Problem
from csrl_jax.rules.check import Samples
from csrl_jax.rules.rule import View
from csrl_jax.rules.sets import Restrictions

Arrays = Mapping[str, np.ndarray]
Refuse = Callable[[str, Iterable[str]], None]
HAS_HARD = "has_hard"
_BEHAVED = "whose functions behaved differently"
_NUDGE, _NUDGES = 1e-4, 24
_MOVES, _BYTES = 2000, 2**22
_LENIENCY = 0.02
"""The share of moves that may differ on another platform, where rounding can tip a threshold."""


def _changed(now: np.ndarray, before: np.ndarray | None) -> np.ndarray:
    """`bool[N]`: the states at which two stacks of answers differ by more than rounding."""
    if before is None or before.shape != now.shape:
        return np.ones(len(now), bool)
    now, before = (np.asarray(x, float).reshape(len(x), -1) for x in (now, before))
    scale = np.max(np.abs(before), where=np.isfinite(before), initial=0)
    return np.any(~np.isclose(now, before, rtol=1e-3, atol=1e-5 * scale, equal_nan=True), axis=1)


def _count(changed: np.ndarray, where: str = "stored states") -> str:
    return f"{changed.sum():,} of {len(changed):,} {where}"


def flat(obs: Any) -> np.ndarray:
    """N stacked observations as `float[N, D]`."""
    return np.concatenate([np.reshape(x, (len(x), -1)) for x in jax.tree.leaves(obs)], axis=1)


def shaped(rows: Any, spec: Any) -> Any:
    """The inverse of `flat`, with any leading axes, for observations like `spec`. It can be traced."""
    leaves, tree = jax.tree.flatten(spec)
    ends = np.cumsum([x.size for x in leaves])
    parts = [
        rows[..., end - x.size : end].astype(x.dtype).reshape((*rows.shape[:-1], *x.shape))
        for x, end in zip(leaves, ends, strict=True)
    ]
    return jax.tree.unflatten(tree, parts)


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """What a stored sweep, agent or cohort must share with the one that goes on from it.

    *Probes* are N stacked views and rewards that a run has met, or None.

    Attributes:
        settings: as JSON data.
        obs: the shapes and types of one observation.
    """

    settings: Any
    problem: Problem
    rules: Restrictions
    num_actions: int
    obs: Any
    domain: trials.Domain = field(default_factory=trials.Domain)

    def take(self, probes: Any) -> dict[str, np.ndarray]:
        """Named arrays to store."""
        arrays = {} if probes is None else trees.to_arrays({"probes": probes}) | self._answers(*probes)
        return arrays | self.trials(probes)

    def trials(self, probes: Any) -> dict[str, np.ndarray]:
        """The part of `take` that holds the masks at made-up observations."""
        arrays = {HAS_HARD: np.array(self.rules.hard is not None)}
        if not any((*self.rules.rules, self.rules.hard)) or (probes is None and self.rules.reads != {"obs"}):
            return arrays
        leaves = jax.tree.leaves(self.obs)
        whole = np.concatenate([np.full(x.size, not jnp.issubdtype(x.dtype, jnp.inexact)) for x in leaves])
        program = self._traced(self.rules, self._views(np.zeros((1, len(whole))), probes))
        if not trials.is_harmless(program):
            return arrays
        rows = trials.make(program, lambda rows: self.masks(self._views(rows, probes)), whole, self.domain)
        masks = self.masks(self._views(rows, probes))
        return arrays | {"trials": rows, "trial_masks": np.packbits(masks, axis=-1)}

    def check_settings(self, stored: Any, refuse: Refuse) -> None:
        refuse("with other settings", migrations.differences(stored, self.settings))

    def check_functions(self, stored: Arrays, probes: Any, refuse: Refuse) -> None:
        """Refuse rules, scaling or shaping that no longer give the `stored` answers."""
        refuse(_BEHAVED, self._differences(stored, probes))

    def check_masks(self, obs: Any, stored: np.ndarray, narrowed: Any, refuse: Refuse) -> np.ndarray:
        """The same for masks that were obeyed at N observations. Gives today's.

        Where the stored hard mask was perhaps `narrowed: bool[N]` by hand, today's may allow more.
        """
        views = View(obs)
        now = self.masks(views)
        refuse(_BEHAVED, self._changed_masks(views, now, stored, narrowed, "stored states"))
        return now

    def masks(self, views: View) -> np.ndarray:
        """`bool[N, K + 1, A]`: each rule as written, and then the hard mask."""
        width = sum(x.size for x in jax.tree.leaves(self.obs))
        return in_chunks(self._masks, views, int(np.clip(2**18 // width, 8, 256)))

    @cached_property
    def _masks(self) -> Callable[[View], Any]:
        written = contexts.true_float32()(lambda view: self.rules.written(view, self.num_actions))
        return jax.jit(jax.vmap(lambda view: jnp.vstack(written(view))))

    def _traced(self, rules: Restrictions, views: View) -> Any:
        one = jax.tree.map(lambda x: x[0], views)
        return jax.make_jaxpr(lambda view: rules.unguarded(view, self.num_actions)[:2])(one)

    def _views(self, rows: np.ndarray, probes: Any) -> View:
        """At these flat observations, with the state and `info` of the first probe."""
        others = View(None) if probes is None else probes[0]._replace(obs=None)
        with np.errstate(invalid="ignore", over="ignore"):
            obs = shaped(rows, self.obs)
        return jax.tree.map(lambda x: x[np.zeros(len(rows), int)], others)._replace(obs=obs)

    def _answers(self, views: View, rewards: Any) -> dict[str, np.ndarray]:
        @contexts.true_float32()
        def answer(view: View, reward: Any) -> dict[str, Any]:
            return {
                "masks": jnp.vstack(self.rules.unguarded(view, self.num_actions)[:2]),
                "scale_observation": self.problem.perceive(view.obs),
                "shape_reward": self.problem.shaped(reward),
            }

        return trees.to_arrays(jax.jit(jax.vmap(answer))(views, rewards))

    def _differences(self, stored: Arrays, probes: Any) -> Iterator[str]:
        if stored.get(HAS_HARD, False) and self.rules.hard is None:
            yield "it had a hard mask, and this has none"
        found: list[str] = []
        if probes is not None:
            try:
                answers = self._answers(*probes)
            except KeyError as error:
                yield f"a rule reads {error} from `info` here and not there"
                return
            found += self._in_words(
                (answers.pop("['masks']") != stored["['masks']"]).any(-1), "stored states"
            )
            changes = (x.split("'")[1] for x, now in answers.items() if _changed(now, stored.get(x)).any())
            found += (f"`{function}` gives other values" for function in dict.fromkeys(changes))
        yield from found
        if "trials" in stored and not found:
            views = self._views(stored["trials"], probes)
            before = np.unpackbits(stored["trial_masks"], axis=-1, count=self.num_actions) > 0
            yield from self._changed_masks(views, self.masks(views), before, False, "made-up states")

    def _changed_masks(
        self, views: View, now: np.ndarray, stored: np.ndarray, narrowed: Any, where: str
    ) -> Iterator[str]:
        """A rule that computes its answer may give another on this machine, right at its boundary."""
        free = np.zeros(now.shape, bool)
        free[:, -1] = np.reshape(narrowed, (-1, 1)) & ~stored[:, -1]
        changed = ((now != stored) & ~free).any(-1)
        rules, rng = self.rules, np.random.default_rng(0)
        for k in np.flatnonzero(changed.any(0)):
            alone = replace(rules, names=("",), rules=((*rules.rules, rules.hard)[k],), hard=None)
            if not trials.rounds(self._traced(alone, views)):
                continue
            rows = np.flatnonzero(changed[:, k])
            at = jax.tree.map(lambda x, rows=rows: x[rows], views)
            for _ in range(_NUDGES):
                masks = self.masks(at._replace(obs=jax.tree.map(partial(_nudged, rng), at.obs)))
                changed[rows, k] &= ((masks[:, k] != stored[rows, k]) & ~free[rows, k]).any(-1)
        yield from self._in_words(changed, where)

    def _in_words(self, changed: np.ndarray, where: str) -> Iterator[str]:
        labels = [*(f"rule {name!r}" for name in self.rules.names), "the hard mask"]
        for label, states in zip(labels, changed.T, strict=True):
            if states.any():
                yield f"{label} allows other actions in {_count(states, where)}"


def _nudged(rng: np.random.Generator, x: np.ndarray) -> np.ndarray:
    return (x * rng.uniform(1 - _NUDGE, 1 + _NUDGE, x.shape)).astype(x.dtype) if x.dtype.kind == "f" else x


def in_chunks(function: Callable[[Any], Any], rows: Any, chunk: int = 256) -> Any:
    """A batched `function` of stacked `rows`. Chunks of one size compile once, and bound the memory."""
    size = len(jax.tree.leaves(rows)[0])
    places = np.resize(np.arange(size), (-(-size // chunk), chunk))
    parts = [function(jax.tree.map(lambda x, at=at: x[at], rows)) for at in places]
    return jax.tree.map(lambda *chunks: np.concatenate(chunks)[:size], *parts)


def refusal(start: str, advice: str = "Nothing was changed.") -> Refuse:
    """Raises an `InputError` that begins with `start` and lists the differences, if there are any."""

    def refuse(what: str, differences: Iterable[str]) -> None:
        if found := list(itertools.islice(differences, 3)):
            raise InputError(f"{start} {what}: {'; '.join(found)}. {advice}")

    return refuse


def _platform() -> str:
    return f"{contexts.backend()} {platform.machine()} jax {jax.__version__}"


def _some_moves(samples: Samples) -> Any:
    size, all_bytes = len(samples.owner), trees.size_in_bytes((samples.moves, samples.obs, samples.obs))
    count = min(size, _MOVES, max(8, size * _BYTES // all_bytes))
    places = np.random.default_rng(0).choice(size, count, replace=False)
    return jax.tree.map(lambda x: x[places], samples.moves)


def environment_answers(samples: Samples) -> dict[str, np.ndarray]:
    """Named arrays to store: some of the sampled moves, and what the environment made of them."""
    moves = _some_moves(samples)
    return trees.to_arrays({"moves": moves, "answers": samples.replay(moves), "platform": _platform()})


def environment_differences(samples: Samples, stored: Arrays, source: object) -> Iterator[str]:
    """How the environment of `samples` differs from the one whose answers are `stored`, in words."""
    answers = samples.replay(trees.from_arrays(stored, {"moves": _some_moves(samples)}, source)["moves"])
    allowed = 0.0 if stored["['platform']"] == _platform() else _LENIENCY
    for name, now in trees.to_arrays({"answers": answers}).items():
        if (changed := _changed(now, stored.get(name))).mean() > allowed:
            yield f"the environment's {name.split(chr(39))[3]} differs at {_count(changed)}"
