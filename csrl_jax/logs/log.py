"""A log of past episodes, from a table as people keep it."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from csrl_jax.base.columns import Columns, key
from csrl_jax.base.errors import InputError, check_choice, check_count
from csrl_jax.logs import cells
from csrl_jax.logs.sources import open_source

MOST_ACTIONS = 10_000
_REQUIRED = ("episode", "step", "action", "reward")
_RESERVED = ("terminated", "truncated", "rule", "deployment")
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """N decisions as NumPy arrays, sorted by episode and step. `read_log` makes one.

    Attributes:
        obs: `float32[N, D]`, or `int32[N]` for numbered states.
        action: `int32[N]`, an index into `actions`.
        reward: `float64[N]`.
        next_obs: like `obs`. Where the log does not give it, it repeats `obs`.
        terminated: `bool[N]`, the episode ended here and no reward follows.
        last: `bool[N]`, the episode's last row. If it is not terminated, it is truncated.
        censored: `bool[N]`, truncated with no next observation. Do not bootstrap from these rows.
        step: `int32[N]`, from 0 in each episode.
        episode: `int32[N]`, from 0.
        probability: `float64[N]`, that of the action taken; or None.
        logger: `int32[N]`, which pair of `rule` and `deployment` acted; 0 if the log has neither.
        columns: the names of the observation's entries.
        actions: the actions' labels.
        states: the number of numbered states; or None.
        left_out: by name, why each column that has no role is not in the observation.
        dropped: the number of rows that were left out.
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
    actions: tuple[Any, ...]
    states: int | None
    left_out: dict[str, str] = field(default_factory=dict)
    dropped: int = 0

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
        seen = f"{self.states:,} numbered states" if self.states else f"columns {', '.join(self.columns)}"
        return f"Log({len(self):,} rows, {self.episodes:,} episodes, {len(self.actions)} actions, {seen})"


def as_names(what: str, names: Any) -> tuple[Any, ...]:
    """A list of distinct names or labels, checked."""
    if isinstance(names, str | bytes | set | frozenset) or not isinstance(names, Iterable):
        raise InputError(f"`{what}` must be a list, in order, not {names!r:.80}.")
    listed = tuple(name.item() if isinstance(name, np.generic) else name for name in names)
    if not listed:
        raise InputError(f"`{what}` is empty.")
    if (text := pd.Index(map(str, listed))).has_duplicates:
        raise InputError(f"`{what}` lists {text[text.duplicated()][0]!r} twice.")
    return listed


def as_labels(actions: Any) -> tuple[Any, ...]:
    """The actions' labels, from a list of them or from their count."""
    if isinstance(actions, numbers.Integral):
        check_count("actions", actions)
        labels: Sequence[Any] = range(int(actions))
    else:
        labels = as_names("actions", actions)
    if len(labels) > MOST_ACTIONS:
        raise InputError(f"A log can have {MOST_ACTIONS:,} actions at most, not {len(labels):,}.")
    return tuple(labels)


def _columns(frame: pd.DataFrame) -> dict[str, pd.Series]:
    """The named columns by key, without empty rows. A first column with no name numbers the rows."""
    raw = [frame.iloc[:, place].rename(str(name).strip()) for place, name in enumerate(frame.columns)]
    filled = np.zeros(len(frame), bool)
    columns: dict[str, pd.Series] = {}
    for place, column in enumerate(raw):
        if not column.name or column.name.startswith("Unnamed: "):
            if place:
                cells.refuse(column.rename(place + 1), ~cells.is_blank(column), "the header does not name it")
            continue
        if key(column.name) in columns:
            raise InputError(f"The log has two columns named {column.name!r}.")
        columns[key(column.name)] = column
        if not filled.all():
            filled |= ~cells.is_blank(column)
    if not filled.any():
        raise InputError("The log has no rows.")
    return columns if filled.all() else {name: column[filled] for name, column in columns.items()}


def _take(columns: dict[str, pd.Series], name: str, what: str, listed: Sequence[str]) -> pd.Series:
    if key(name) not in columns:
        raise InputError(
            f"The log has no column {name!r} to use as `{what}`. Its columns are: {', '.join(listed)}. "
            f"Give the right name as `{what}`."
        )
    return columns.pop(key(name))


def _features(
    columns: dict[str, pd.Series], chosen: Sequence[str] | None, listed: Sequence[str]
) -> tuple[list[pd.Series], list[pd.Series]]:
    """The observation's columns, and their `next_` twins if each has one."""
    if chosen is None:
        twins = {f"next_{name}" for name in columns} & set(columns)
        features = [column for name, column in columns.items() if name not in twins]
    else:
        features = [_take(columns, name, "features", listed) for name in as_names("features", chosen)]
    if not features:
        raise InputError(
            "The log has no column for the observation. If nothing is observed, add one of zeros."
        )
    following = [columns.get(f"next_{key(column.name)}") for column in features]
    lacking = [column.name for column, twin in zip(features, following, strict=True) if twin is None]
    if chosen is None and 0 < len(lacking) < len(features):
        raise InputError(
            f"Some columns have a `next_` twin, but {lacking[0]!r} has none. Add it, or list the "
            "observation's columns as `features`."
        )
    return features, [] if lacking else following


def _finite(column: pd.Series, decimal: str | None, need: str, optional: Any = False) -> np.ndarray:
    values = cells.numbers(column, decimal, need)
    cells.refuse(column, ~(np.abs(values) <= _LARGEST) & ~(optional & np.isnan(values)), need)
    return values


def _order(roles: Mapping[str, pd.Series], decimal: str | None) -> tuple[np.ndarray, np.ndarray]:
    """The rows in order of episode and step, and the episode of each of those."""
    cells.refuse(roles["episode"], cells.is_blank(roles["episode"]), "each row needs its episode's id")
    episode, time = cells.identities(roles["episode"]), cells.times(roles["step"], decimal)
    order = np.lexsort((time, episode))
    if (repeats := np.flatnonzero((np.diff(episode[order]) == 0) & (np.diff(time[order]) == 0))).size:
        first, second = order[repeats[0] : repeats[0] + 2]
        need = f"row {roles['step'].index[first]} is the same step of episode {roles['episode'].iloc[first]}"
        cells.refuse(roles["step"], np.arange(len(order)) == second, need)
    return order, episode[order]


def _terminated(roles: Mapping[str, pd.Series], last: np.ndarray, decimal: str | None) -> np.ndarray:
    marks = {}
    for name in ("terminated", "truncated"):
        marks[name] = cells.flags(roles[name], decimal) if name in roles else np.full(len(last), np.nan)
        if name in roles:
            cells.refuse(roles[name], (marks[name] == 1) & ~last, "its episode has later rows")
    return last & np.where(np.isnan(marks["terminated"]), marks["truncated"] != 1, marks["terminated"] == 1)


def _probability(column: pd.Series | None, decimal: str | None) -> np.ndarray | None:
    if column is None or np.isnan(values := cells.numbers(column, decimal)).all():
        return None
    need = "the probability of an action that was taken is above 0 and at most 1"
    cells.refuse(column, ~((values > 0) & (values <= 1 + 1e-6)), need)
    return np.minimum(values, 1)


def _count_states(columns: Sequence[pd.Series], values: Sequence[np.ndarray], states: Any) -> int | None:
    """The number of states, if the observation is a numbered one. `values` are of one column and its twin."""
    limit = 2**31 - 1 if states is None else states
    wrong = [~np.isnan(x) & ((x != np.floor(x)) | (x < 0) | (x >= limit)) for x in values]
    if states is None:
        return None if wrong[0].any() or wrong[-1].any() else int(np.nanmax(values)) + 1
    for column, where in zip(columns, wrong, strict=True):
        cells.refuse(column, where, f"a state is a whole number from 0 to {states - 1}")
    return int(states)


def _observations(
    features: Sequence[pd.Series],
    twins: Sequence[pd.Series],
    last: np.ndarray,
    decimal: str | None,
    states: Any,
    told: Columns | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int | None, Columns]:
    """The observations, the next ones, where those are known, the number of states, and the columns."""
    need = "an observation is a finite number or a flag. Correct it, or leave the column out of `features`"
    names = [str(column.name) for column in features]
    words = [
        told.categories.get(name) if told else cells.words([features[n], *twins[n : n + 1]], decimal)
        for n, name in enumerate(names)
    ]
    now, given = (
        [
            cells.places(column, own) if own else _finite(column, decimal, need, optional=True)
            for column, own in zip(group, words, strict=False)
        ]
        for group in (features, twins)
    )
    if states and len(features) > 1:
        raise InputError(f"`states` is for a log with one feature column, and this has {len(features)}.")
    if states:
        cells.refuse(features[0], np.isnan(now[0]), "each row needs its state")
    numbered = len(features) == 1 and states is not False and not words[0] and not np.isnan(now[0]).any()
    count = _count_states([*features, *twins], now + given, states) if numbered else None

    def stack(values: Sequence[np.ndarray]) -> np.ndarray:
        return np.nan_to_num(values[0]).astype(np.int32) if count else np.stack(values, 1, dtype=np.float32)

    obs = stack(now)
    next_obs, known = obs[np.arange(len(obs)) + ~last], ~last
    if twins:
        present = ~np.isnan(given).all(0)
        next_obs[present], known = stack(given)[present], known | present
    gaps = np.atleast_1d(np.isnan(obs).any(0) | np.isnan(next_obs).any(0))
    optional = [
        name for name, gap in zip(names, gaps, strict=True) if gap or (told and name in told.optional)
    ]
    categories = {name: own for name, own in zip(names, words, strict=True) if own}
    return obs, next_obs, known, count, Columns(names, categories, optional)


def read_log(
    source: Any,
    actions: Sequence[Any] | int | None = None,
    *,
    episode: str = "episode",
    step: str = "step",
    action: str = "action",
    reward: str = "reward",
    probability: str | None = "probability",
    features: Sequence[str] | None = None,
    states: int | bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> Log:
    """Read past episodes, a row per decision, in any order.

    An episode's last row terminates it, unless `truncated` is true or `terminated` is false there.
    The next observation is in the columns `next_<name>` if the log has them, and else in the next row.

    Args:
        source: a CSV or Parquet file, an agent's journal, a pandas data frame, or a Minari dataset
            or its directory.
        actions: every action's label, in the order of the masks; or their count, if the log numbers
            them from 0. A Minari dataset needs neither.
        episode, step, action, reward: the names of these columns. A step may be a date or a time.
        probability: the column, if there is one, with the probability of the action that was taken.
            None leaves the column `probability` unused.
        features: the observation's columns. By default they are all the others, in order, apart
            from `terminated`, `truncated`, `rule` and `deployment`.
        states: a single feature column of whole numbers is a numbered state. This is their count,
            by default the largest plus one. False reads such a column as a measurement.
        decimal: "," or ".", for text in which a number such as 1,234 could be read either way.
        encoding: of a CSV file.
    """
    labels = None if actions is None else as_labels(actions)
    if states is not None and states is not False:
        check_count("states", states)
    if decimal is not None:
        check_choice("decimal mark", decimal, (".", ","))
    names = dict(zip(_REQUIRED, (episode, step, action, reward), strict=True))
    opened = open_source(source, names, encoding, decimal)
    if labels is None and opened.actions is None:
        raise InputError("Give `actions`: a list of every action's label, or their count.")
    labels = labels or as_labels(opened.actions)

    columns = _columns(opened.frame)
    listed = [str(column.name) for column in columns.values()]
    if probability not in (None, "probability"):
        names["probability"] = str(probability)
    for role, default in (("episode", np.arange(len(next(iter(columns.values()))))), ("step", 0)):
        if names[role] == role and role not in columns:
            columns[role] = pd.Series(default, next(iter(columns.values())).index, name=role)
    roles = {role: _take(columns, name, role, listed) for role, name in names.items()}
    reserved = {name: columns.pop(name) for name in (*_RESERVED, "probability") if name in columns}
    roles = reserved | roles
    observed, twins = _features(columns, opened.columns if features is None else features, listed)
    decimal = decimal or cells.decimal_mark(
        [roles[role] for role in ("step", "reward", "probability") if role in roles] + observed + twins
    )

    order, episodes = _order(roles, decimal)
    if (np.diff(order) != 1).any():
        roles = {role: column.iloc[order] for role, column in roles.items()}
        observed, twins = ([column.iloc[order] for column in group] for group in (observed, twins))
    last = np.append(np.diff(episodes) != 0, True)
    terminated = _terminated(roles, last, decimal)
    obs, next_obs, known, count, described = _observations(
        observed, twins, last, decimal, opened.states if states is None else states, opened.columns
    )
    logger = np.zeros(len(order), np.int64)
    for name in ("rule", "deployment"):
        logger = logger * len(order) + (cells.identities(roles[name]) if name in roles else 0)
    return Log(
        obs=obs,
        action=cells.labels(roles["action"], labels, numbered=opened.numbered).astype(np.int32),
        reward=_finite(roles["reward"], decimal, "a reward is a finite number; write 0 for none"),
        next_obs=next_obs,
        terminated=terminated,
        last=last,
        censored=~terminated & ~known,
        step=(np.arange(len(order)) - np.flatnonzero(np.roll(last, 1))[episodes]).astype(np.int32),
        episode=episodes.astype(np.int32),
        probability=None if probability is None else _probability(roles.get("probability"), decimal),
        logger=pd.factorize(logger)[0].astype(np.int32),
        columns=described,
        actions=labels,
        states=count,
    )
