"""Columns that must not become features unasked: ids, and what was not known when the action was chosen."""

import re
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from csrl_jax.base.errors import InputError
from csrl_jax.logs import cells
from csrl_jax.logs.episodes import Episodes, is_id
from csrl_jax.logs.table import spelt

MOST_WORDS = 100
_FEW, _ENOUGH = 8, 12
"""The rows that it takes to tell an exact copy, and one in other units, from a coincidence."""
_EARLIER = re.compile(
    r"(?:^|_)(?:prev|previous|prior|last|lag|lagged|before|pre|baseline|old|yesterday)\d*(?=_|$)"
)
_LATER = re.compile(r"(?:^|_)(?:next|after|post|new|final|follow_?up|endline|tomorrow)(?=_|$)")
_BY_NAME = {
    r"(?:next_)?reward|outcome|return|next_action": "is named like an outcome",
    r"(?:action_|treatment_|log_)?(?:prob|propensity|propensity_score|pscore)|action_probability": (
        "is named like the action's chance, and is not used as `probability`"
    ),
    r"notes?|comments?|remarks?|(?:first_|last_|full_|sur)?name|e_?mail": "is named like free text",
}


class Feature(NamedTuple):
    """A column's `float64[N]` in the order of `Episodes`, and the words that those stand for, if any."""

    values: np.ndarray
    words: tuple[str, ...]


class Decisions(NamedTuple):
    """In the order of `Episodes`. A missing action is -1, and a missing reward NaN."""

    action: np.ndarray
    reward: np.ndarray
    probability: np.ndarray | None


def holds_dates(column: pd.Series) -> bool:
    if column.dtype.kind in "biufmM":
        return column.dtype.kind in "mM"
    text = cells.distinct(column)[1]
    dated = text.str.match(
        r"\d{4}[-/.]\d\d?[-/.]\d\d?\b|\d{4}-\d\d-\d\dT|\d\d?[-/. ](?:\d\d?|[A-Za-z]{3})[-/. ](?:\d\d){1,2}\b"
    )
    return bool(dated.any() and (dated | cells.is_missing(text)).all())


def _stem(name: str) -> str:
    return _LATER.sub("", _EARLIER.sub("", name)).strip("_")


def unfit(column: pd.Series, names: Sequence[str], episodes: int, decimal: str | None) -> str | None:
    """Why a column is no feature, by its name or its kind of cells. `names` are those of all the columns."""
    name = spelt(column.name)
    if not (filled := int((~cells.is_blank(column)).sum())):
        return "is empty"
    for pattern, reason in _BY_NAME.items():
        if re.fullmatch(pattern, name):
            return reason
    if _LATER.search(name) and not name.startswith("next_"):
        for other in names:
            if not _LATER.search(spelt(other)) and _stem(spelt(other)) == _stem(name):
                return f"is named like a later value of {other!r}"
    # The id of a site or a ward, which many people share, can be a confounder.
    if is_id(column) and not 1 < column.nunique() <= min(MOST_WORDS, episodes / 5):
        return "is an id"
    if holds_dates(column):
        return "holds dates or times"
    if cells.holds_words(column, decimal):
        text = cells.distinct(column)[1]
        count = text[~cells.is_missing(text)].str.lower().nunique()
        if count > MOST_WORDS or (count >= 5 and count == filled) or (count >= 20 and count > episodes / 2):
            return f"has {count:,} different texts, like an id or free text"
    return None


def _numbers_rows(x: np.ndarray, rows: Episodes) -> bool:
    """Whether whole numbers count the rows or the episodes, or are long serial numbers."""
    place = rows.order
    if (np.diff(x) == 0)[~rows.last[:-1]].all():
        x, place = x[rows.last], place[rows.last]
    if len(x) < _FEW or (x != np.floor(x)).any() or pd.Series(x).duplicated().any():
        return False
    counts, rises = np.ptp(x) == len(x) - 1, (np.diff(x[np.argsort(place)]) > 0).all()
    serial = x.min() >= 1e6 and len(f"{x.min():.0f}") == len(f"{x.max():.0f}")
    # A short run such as 20, 21, 22... may be ages.
    return bool((counts and not 1 < x.min() < 100) or (len(x) > 120 and (counts or rises or serial)))


def _copies(feature: Feature, target: np.ndarray, where: np.ndarray | bool, units: int) -> bool:
    """Whether the feature is the target, maybe rounded, recoded or rescaled. Correlation is not enough."""
    both = where & ~np.isnan(feature.values) & ~np.isnan(target)
    x, y = feature.values[both], target[both]
    if len(x) < _FEW or not np.ptp(x) or not np.ptp(y):
        return False
    if not feature.words and np.ptp(x - y) <= 0.02 * y.std():
        return True
    turns = np.sign(np.diff(x)) * np.sign(np.diff(y))
    if min(units, len(x)) < _ENOUGH or (not feature.words and turns.min() < 0 < turns.max()):
        return False
    pairs = pd.DataFrame({"x": x, "y": y}).drop_duplicates().sort_values(["y", "x"])
    least = pairs.nunique().min()
    if feature.words:
        return bool(len(pairs) == least <= len(x) / 2)
    monotone = pairs.x.is_monotonic_increasing or (
        pairs.sort_values(["y", "x"], ascending=[True, False]).x.is_monotonic_decreasing
    )
    return bool(monotone and (least >= 10 or least == len(pairs)))


def _foretells_end(x: np.ndarray, rows: Episodes) -> bool:
    """Whether some values occur only in last rows, more often than the step alone would explain."""
    if rows.last.all():
        return False
    inner, final = x[~rows.last], x[rows.last]
    if (inner == inner[0]).all():
        marked = x != inner[0]
    elif (final == final[0]).all() and (inner != final[0]).all():
        marked = rows.last
    else:
        return False
    hazard = np.bincount(rows.step, rows.last) / np.bincount(rows.step)
    return bool(np.log(hazard[rows.step[marked]]).sum() < np.log(1e-4))


def _tells_action(feature: Feature, rows: Episodes, action: np.ndarray) -> np.ndarray | None:
    """The rows whose action can be read off the feature, if it is a copy, a dummy or a dose."""
    x, known = feature.values, action >= 0
    if known.sum() < _ENOUGH or np.isnan(x[rows.step == 0]).all():
        return None
    arms = pd.Series(x[known]).groupby(action[known]).agg(["min", "max", "count", "size"])
    seen = arms[arms["count"] > 0]
    total, varied = seen["count"].sum(), (seen["min"] == seen["max"]).all() and seen["min"].nunique() > 1
    if varied and total >= max(_ENOUGH, 3 * len(seen), seen["count"].max() + 4):
        return known
    for place, low, high, count, size in arms.itertuples():
        if 4 <= size <= known.sum() - 4 and (not count or (low == high and count == size)):
            here = known & (x == low if count else np.isnan(x))
            if here.sum() == size and len(np.unique(rows.episode[here])) >= min(4, rows.episode[-1] + 1):
                return action == place
    return None


def _targets(rows: Episodes, reward: np.ndarray) -> Iterator[tuple[str, np.ndarray, np.ndarray | bool, int]]:
    """What a column may copy: a reason, values, the rows to compare, and how many are independent."""
    episodes = int(rows.episode[-1]) + 1
    yield "copies the reward", reward, True, len(reward)
    if not rows.last.all():
        length = np.bincount(rows.episode)[rows.episode].astype(float)
        yield "copies the episode's return", np.bincount(rows.episode, reward)[rows.episode], True, episodes
        so_far = pd.Series(reward).groupby(rows.episode).cumsum().to_numpy()
        yield "sums the rewards, with this row's", so_far, True, episodes
        yield "holds the rewards that are still to come", reward, rows.last, episodes
        yield "counts the steps that are left", length - rows.step, True, episodes
        yield "holds the episode's length", length, True, episodes


def _next_values(features: Mapping[str, Feature], rows: Episodes) -> Iterator[tuple[str, str]]:
    """Each column that holds another's next value, and that other, unless it is the other that lags."""

    def comparable(name: str) -> np.ndarray:
        x, words = features[name]
        if words:
            marks = [zlib.crc32(cells.spelling(word).encode()) for word in words]
            x = np.array([*marks, np.nan])[np.nan_to_num(x, nan=-1).astype(int)]
        return np.nan_to_num(x, nan=np.inf, posinf=np.inf).astype(np.float32)

    first = rows.step == 0
    following: dict[int, list[str]] = {}
    for name in features:
        following.setdefault(hash(comparable(name)[~first].tobytes()), []).append(name)
    for name in features:
        x = comparable(name)
        for other in following.get(hash(x[~rows.last].tobytes()), ()):
            y = comparable(other)
            if (x != y)[~rows.last].sum() < 4:
                continue
            if not _LATER.search(spelt(name)):
                if _EARLIER.search(spelt(other)) or np.isinf(y[first]).all() or (x == y)[first].all():
                    continue
                if len(np.unique(y[first])) == 1 and not np.isinf(x[rows.last]).all():
                    raise InputError(
                        f"Each row's {name!r} is the next row's {other!r}. If {name!r} was known before the "
                        f"action, list the observation's columns as `features`. If not, give "
                        f"`leave_out=[{name!r}]`."
                    )
            yield name, other


def find(
    features: Mapping[str, Feature], rows: Episodes, decisions: Decisions, states: Collection[str]
) -> dict[str, str]:
    """By name, why a column's values show that it is no feature. Numbered `states` are let through."""
    found, targets, suspects = {}, list(_targets(rows, decisions.reward)), {}
    example = np.unique(rows.step, return_index=True)[1][rows.step]
    for name, feature in features.items():
        x = np.nan_to_num(feature.values, nan=np.inf)
        # What depends on the step alone, such as a day counter, is known beforehand.
        planned = (x == x[example]).all() and (
            rows.episode[-1] > 0 or (np.diff(x) == x[-1] - x[-2 % len(x)]).all()
        )
        is_last = len(x) >= _FEW and not rows.last.all() and ((x == x[-1]) == rows.last).all()
        if name in states:
            suspects[name] = feature
        elif is_last and len(np.unique(x)) == 2 and not (planned and rows.step.max() == 1):
            found[name] = "marks the episode's last row"
        elif planned:
            continue
        elif reason := next((reason for reason, *target in targets if _copies(feature, *target)), None):
            found[name] = reason
        elif _foretells_end(x, rows):
            found[name] = "shows that the episode ends"
        elif not feature.words and _numbers_rows(feature.values, rows):
            found[name] = "numbers the rows or the episodes"
        elif (told := _tells_action(feature, rows, decisions.action)) is None:
            suspects[name] = feature
        elif decisions.probability is None:
            # Leaving out a column that decided the action would hide a confounder.
            raise InputError(
                f"The column {name!r} tells which action was taken. If it records the action, or follows "
                f"from it, give `leave_out=[{name!r}]`. If it was known before, list the observation's "
                "columns as `features`."
            )
        elif (decisions.probability[told] < 1).any():
            found[name] = "tells which action was taken"
    if (~rows.last).sum() >= _FEW / 2:
        found |= {name: f"holds the next row's {other!r}" for name, other in _next_values(suspects, rows)}
    return found
