"""A log of past episodes, from a table as people keep it."""

import numbers
import textwrap
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from csrl_jax.base.columns import Columns
from csrl_jax.base.errors import InputError, check_choice, check_count
from csrl_jax.base.names import key, listed
from csrl_jax.logs import actions as labelling
from csrl_jax.logs import cells, chances, episodes, grids, journal, observations, outcomes, times
from csrl_jax.logs.leaks import Decisions
from csrl_jax.logs.raw import Request
from csrl_jax.logs.sources import open_source
from csrl_jax.logs.table import Table

MOST_ACTIONS = 10_000


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """N decisions as NumPy arrays, sorted by episode and step. `read_log` makes one.

    Attributes:
        obs: `float32[N, D]`, or `int32[N]` for numbered states. A word is its index, and a gap is NaN.
        action: `int32[N]`, an index into `actions`.
        reward: `float64[N]`.
        next_obs: like `obs`. Where the log does not give it, it repeats `obs`.
        terminated: `bool[N]`, the episode ended here and no reward follows.
        last: `bool[N]`, the episode's last row. If it is not terminated, it is truncated.
        censored: `bool[N]`, truncated with no next observation. Do not bootstrap from these rows.
        step: `int32[N]`, from 0 in each episode.
        episode: `int32[N]`, from 0.
        probability: `float64[N]`, that of the action taken; or None.
        logger: `int32[N]`, which pair of `rule` and `deployment` acted; 0 if the log has neither. If
            rules were `drawn`, it tells only the deployments apart.
        columns: the names of the observation's entries, with their `categories` and the `optional` ones.
        actions: the actions' labels.
        states: the number of numbered states; or None.
        left_out: by name, why a column is not in the observation.
        dropped: the number of rows that were left out because an action or a reward is missing.
        alphabetical: the labels are words that were taken from the log, so nobody chose their order.
        drawn: each episode's rule is known to have been drawn at random, as in a cohort's journal.
        entry: `[N]`, numbers in the order of the episodes' first dates; or None if the log has no dates.
        action_column: the name of the column that held the actions.
    """

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    last: np.ndarray
    censored: np.ndarray
    step: np.ndarray
    episode: np.ndarray
    probability: np.ndarray | None
    logger: np.ndarray
    columns: Columns
    actions: tuple[Hashable, ...]
    states: int | None
    left_out: dict[str, str] = field(default_factory=dict)
    dropped: int = 0
    alphabetical: bool = False
    drawn: bool = False
    entry: np.ndarray | None = None
    action_column: str = "action"

    def __len__(self) -> int:
        return len(self.action)

    @property
    def episodes(self) -> int:
        """The number of episodes."""
        return int(self.episode[-1]) + 1

    @property
    def returns(self) -> np.ndarray:
        """`float64[episodes]`: the sum of each episode's rewards."""
        return np.bincount(self.episode, self.reward)

    def __repr__(self) -> str:
        def described(name: str) -> str:
            notes = [f"{self.states:,} numbered states"] if self.states else []
            notes += [f"{len(words)} words"] if (words := self.columns.categories.get(name)) else []
            return f"{name} ({', '.join(notes)})" if notes else name

        chance = "without" if self.probability is None else "with"
        lines = [
            f"Actions: {listed(self.actions)} ({chance} probabilities)",
            f"Taken as known before each action: {', '.join(map(described, self.columns))}",
        ]
        if optional := [name for name in self.columns if name in self.columns.optional]:
            lines.append(f"Missing in some rows: {', '.join(optional)}")
        for reason in dict.fromkeys(self.left_out.values()):
            names = [name for name in self.left_out if self.left_out[name] == reason]
            lines.append(f"Left out: {', '.join(names)} ({reason})")
        if self.dropped:
            lines.append(f"Rows dropped for a missing action or reward: {self.dropped:,}")
        wrapped = (textwrap.fill(line, 110, initial_indent="  ", subsequent_indent="    ") for line in lines)
        return "\n".join([f"Log({len(self):,} rows, {self.episodes:,} episodes)", *wrapped])


def as_names(what: str, names: object) -> tuple[Any, ...]:
    """A list of distinct names or labels, checked."""
    if isinstance(names, str | bytes | set | frozenset) or not isinstance(names, Iterable):
        raise InputError(f"`{what}` must be a list, in order, not {names!r:.80}.")
    listed = tuple(name.item() if isinstance(name, np.generic) else name for name in names)
    if not listed:
        raise InputError(f"`{what}` is empty.")
    if (text := pd.Index(map(str, listed))).has_duplicates:
        raise InputError(f"`{what}` lists {text[text.duplicated()][0]!r} twice.")
    return listed


def as_labels(actions: object) -> tuple[Hashable, ...]:
    """The actions' labels, from a list of them or from their count."""
    if isinstance(actions, numbers.Integral):
        check_count("actions", actions)
        labels: Sequence[Hashable] = range(int(actions))
    else:
        labels = as_names("actions", actions)
    if len(labels) > MOST_ACTIONS:
        raise InputError(f"A log can have {MOST_ACTIONS:,} actions at most, not {len(labels):,}.")
    return tuple(labels)


def _optional_names(what: str, names: object) -> tuple[Any, ...]:
    return () if names is None or (isinstance(names, list | tuple) and not names) else as_names(what, names)


def _logger(table: Table) -> np.ndarray:
    logger = np.zeros(table.size, np.int64)
    for name in ("rule", "deployment"):
        logger = logger * table.size + (cells.identities(table.take(name, name)) if name in table else 0)
    return logger


def read_log(
    source: Any,
    actions: Sequence[Hashable] | int | None = None,
    *,
    episode: str | None = "episode",
    step: str | None = "step",
    action: str = "action",
    reward: str = "reward",
    probability: str | float | Mapping[Any, str | float] | None = "probability",
    features: Sequence[str] | None = None,
    leave_out: Sequence[str] = (),
    states: int | bool | None = None,
    drop_missing: bool = False,
    na_values: Sequence[Hashable] | None = None,
    table: str | None = None,
    dates: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> Log:
    """Read past episodes, a row per decision, in any order. Print the log to see which columns it uses.

    An episode's last row terminates it, unless `truncated` is true or `terminated` is false there.
    The next observation is in the columns `next_<name>` if the log has them, and else in the next row.

    Args:
        source: a file of text, Parquet, Excel, Stata, SPSS, SAS or R; a cohort's journal; a pandas data
            frame; or a Minari dataset or its directory.
        actions: every action's label, in the order of the masks; or their count, if the log numbers
            them from 0. By default they are those in the log, sorted.
        episode: the column of ids. A log with one row per person needs none, and None says so.
        step: the column that orders an episode's rows: numbers, dates or times. None keeps their order.
        action, reward: the names of these columns.
        probability: the column, if there is one, with the probability of the action that was taken.
            Or the chance of each action but one, as a number or a column: `{"drug": 0.25}`. Or the
            chance that all actions share. None uses no probabilities.
        features: the observation's columns. By default they are all the others, in order, apart from
            ids, free text, dates and those that give away the action, the outcome or the episode's end.
        leave_out: further columns that are no features, such as those measured after the action.
        states: the count of states, if a single feature column numbers them. A column named `state`
            does so by default. False reads it as a measurement.
        drop_missing: leave out each row that lacks its action or reward, and the rest of its episode.
        na_values: numbers or words that stand for a missing value, such as `[-999]`. An empty list
            says that there are none, so that such a reward is real.
        table: the sheet of a workbook, or the data frame in an R file, if several hold a log.
        dates: "dmy", "mdy" or "ymd", for dates such as 01/02/2024 that could be read in several ways.
        separator: of a text file's cells, in case it is not found.
        decimal: "," or ".", for text in which a number such as 1,234 could be read either way.
        encoding: of the file's text. A text file is UTF-8 by default.
    """
    given = None if actions is None else as_labels(actions)
    asked = None if features is None else as_names("features", features)
    if states is not None and states is not False:
        check_count("states", states)
    if not isinstance(drop_missing, bool | np.bool_):
        raise InputError(f"`drop_missing` must be True or False, not {drop_missing!r:.80}.")
    for what, value, valid in (
        ("decimal mark", decimal, (".", ",")),
        ("order of dates", dates, times.DATES),
        ("separator", separator, grids.SEPARATORS),
    ):
        if value is not None:
            check_choice(what, value, valid)
    roles = {"episode": episode, "step": step, "action": action, "reward": reward}
    names = {
        role: str(name) for role, name in roles.items() if name is not None or role in ("action", "reward")
    }
    if journal.is_journal(source):  # first, since opening a live journal in any other way cancels its locks
        others: dict[str, object] = {role: name for role, name in roles.items() if name != role}
        others |= {
            "drop_missing": drop_missing or None,
            "na_values": na_values,
            "table": table,
            "dates": dates,
        }
        others |= {"separator": separator, "decimal": decimal, "encoding": encoding}
        unwanted = _optional_names("leave_out", leave_out)
        return Log(**journal.read(source, given, asked, unwanted, states, probability, others))
    opened = open_source(source, Request(names, table, separator, decimal, encoding))
    columns = Table(opened, decimal, _optional_names("na_values", na_values))

    counted = isinstance(actions, numbers.Integral)
    acted, taken, labels = labelling.read(columns, action, opened.actions, given, counted)
    paid, rewards = outcomes.rewards(columns, reward, na_values is None)
    for name in _optional_names("leave_out", leave_out):
        if key(name) not in map(key, columns.left_out):  # a twin goes with its column
            columns.leave_out(columns.find(name, "leave_out").name, "is in `leave_out`")
    rows = episodes.read(columns, episode, step, dates, set(map(key, asked or ())))
    kept = outcomes.complete(acted, taken, labels, paid, rewards, rows, drop_missing)
    chance = chances.read(columns, probability, acted, labels, taken, kept)
    logger = _logger(columns)[rows.order]
    decisions = Decisions(
        taken[rows.order], rewards[rows.order], None if chance is None else chance[rows.order]
    )
    seen = observations.read(columns, asked, opened.states if states is None else states, rows, decisions)

    kept = kept[rows.order]
    dropped, last = int((~kept).sum()), (rows.last | ~np.roll(kept, -1))[kept]
    obs, next_obs = (x[kept] if dropped else x for x in (seen.obs, seen.next_obs))
    return Log(
        obs=obs,
        action=decisions.action[kept],
        reward=decisions.reward[kept],
        next_obs=next_obs,
        terminated=rows.terminated[kept],
        last=last,
        censored=(~rows.terminated & ~seen.known)[kept],
        step=rows.step[kept].astype(np.int32),
        episode=(np.cumsum(last) - last).astype(np.int32),
        probability=None if decisions.probability is None else decisions.probability[kept],
        logger=pd.factorize(logger[kept])[0].astype(np.int32),
        columns=seen.columns,
        actions=labels,
        states=seen.states,
        left_out={
            name: columns.left_out[name] for name in ("column 1", *columns.names) if name in columns.left_out
        },
        dropped=dropped,
        alphabetical=given is None and opened.actions is None and isinstance(labels[0], str),
        entry=None if rows.entry is None else rows.entry[kept],
        action_column=str(acted.name),
    )
