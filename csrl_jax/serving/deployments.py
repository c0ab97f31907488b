"""A cohort's deployments, each with the policies that it froze."""

import io
import time
from typing import Any

import jax
import numpy as np

from csrl_jax.base import trees
from csrl_jax.base.errors import InputError, check_count
from csrl_jax.loop.state import State
from csrl_jax.serving.journal import Journal, Made
from csrl_jax.serving.live import Live


def _frozen(state: State) -> dict[str, object]:
    """All that decisions depend on, apart from the settings."""
    bandit: Any = state.bandit
    return {"acting": state.acting, "offer": bandit.selector.offer, "shares": bandit.deployment.shares}


class Deployments:
    """They are kept in the journal, or else in memory.

    Attributes:
        made: by number.
    """

    def __init__(self, live: Live, journal: Journal | None):
        self._live, self._journal, self._policies = live, journal, dict[int, bytes]()
        self.made = {each.deployment: each for each in (journal.deployments() if journal else ())}
        self._latest = 0

    def keep(self, call: int | None = None) -> None:
        """Record a deployment that has just been frozen. `call` is given while the journal is replayed.

        One that is recorded already acts by its stored policies. Learning them again, on another machine or
        with a later release, could give others.
        """
        live = self._live
        if (number := live.frozen) == self._latest:
            return
        self._latest = number
        if number in self.made:
            live.state = self.state(number)
            return
        arrays, file = trees.to_arrays(_frozen(live.state)), io.BytesIO()
        np.savez_compressed(file, allow_pickle=False, **arrays)
        when = (self._journal.call if self._journal else 0, time.time()) if call is None else (call, None)
        made = Made._make([number, *when, *self._progress(), arrays["['shares']"].tolist()])
        if self._journal:
            self._journal.add_deployment(made, file.getvalue())
        else:
            self._policies[number] = file.getvalue()
        self.made[number] = made

    def catch_up(self, call: int) -> None:
        """Make again those that `deploy` made before the journal's call that follows `call`."""
        while self._live.manual and (coming := self.made.get(self._live.frozen + 1)) and coming.call <= call:
            self._live.deploy()
            self.keep(call)

    def is_current(self) -> bool:
        """Whether nothing has happened since the latest. Moves that wait are stored first."""
        self._live.flush()
        latest = self.made.get(self._live.frozen)
        return latest is not None and (latest.decisions, latest.moves, latest.episodes) == self._progress()

    def state(self, number: int) -> State:
        """The run's state, with the policies and the shares of that deployment."""
        check_count("deployment", number)
        if number not in self.made:
            known = f"deployments {min(self.made)} to {max(self.made)}" if self.made else "no deployment"
            raise InputError(f"This cohort has a record of {known}, and none of number {number}.")
        stored, state = (
            self._journal.policies(number) if self._journal else self._policies[number],
            self._live.state,
        )
        with np.load(io.BytesIO(stored), allow_pickle=False) as arrays:
            found = jax.device_put(
                trees.from_arrays(arrays, _frozen(state), f"Deployment {number}"), may_alias=False
            )
        bandit = state.bandit._replace(
            selector=state.bandit.selector._replace(offer=found["offer"]),  # type: ignore[union-attr]
            deployment=state.bandit.deployment._replace(shares=found["shares"]),  # type: ignore[union-attr]
        )
        if state.copies is None:
            return state._replace(bandit=bandit, learners=state.learners._replace(states=found["acting"]))
        return state._replace(bandit=bandit, copies=found["acting"])

    def _progress(self) -> tuple[int, int, int]:
        return self._live.decisions, int(self._live.state.steps), self._live.finished
