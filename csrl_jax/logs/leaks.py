"""Columns that must not become features unasked: ids, and what was not known when the action was chosen."""

import re
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, NoReturn

import numpy as np
import pandas as pd
from scipy.special import fdtrc, gammaln

from csrl_jax.base.errors import InputError
from csrl_jax.base.names import listed
from csrl_jax.logs import cells
from csrl_jax.logs.episodes import Episodes, is_id
from csrl_jax.logs.table import spelt
from csrl_jax.logs.times import holds_dates

MOST_WORDS, MOST_SITES = 100, 1000
"""In a column. The second holds if ten episodes share each word, on average."""
_FEW, _ENOUGH = 8, 12
"""The rows that it takes to tell an exact copy, and a column that tells the action, from a coincidence."""
_MOST_TRIED = 12
_SAMPLE = 200_000
"""A longer log is judged by about this many rows, in whole episodes."""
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
    """A column's `float64[N]`, and the words that those stand for, if any."""

    values: np.ndarray
    words: tuple[str, ...]


class Decisions(NamedTuple):
    """In the order of `Episodes`. A missing action is -1, and a missing reward NaN."""

    action: np.ndarray
    reward: np.ndarray
    probability: np.ndarray | None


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
    most = max(MOST_WORDS, min(MOST_SITES, episodes // 10))
    if is_id(column) and not 1 < column.nunique() <= min(most, episodes / 5):
        return "is an id"
    if holds_dates(column):
        return "holds dates or times"
    if cells.holds_words(column.dropna().iloc[:: 1 + filled // _SAMPLE], decimal):
        text = cells.distinct(column)[1]
        count = text[~cells.is_missing(text)].str.lower().nunique()
        if count > most or (count >= 5 and count == filled) or (count >= 20 and count > episodes / 2):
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


def _in_step(feature: Feature, target: np.ndarray) -> bool:
    """Whether the two rise or fall together with no exception, if the words are put in the best order."""
    x = pd.Series(target).groupby(feature.values).transform("mean") if feature.words else feature.values
    pairs = pd.DataFrame({"x": x, "y": target}).drop_duplicates()
    counts = pairs.nunique()
    # Ties are put down to rounding only where both have many values.
    if len(pairs) > counts.max() and (feature.words or counts.min() < 10):
        return False
    return any(
        pairs.sort_values(["y", "x"], ascending=[True, up]).x.diff().mul(2 * up - 1).min() >= 0
        for up in (True, False)
    )


def _copies(feature: Feature, target: np.ndarray, where: np.ndarray | bool, rows: Episodes) -> bool:
    """Whether the feature is the target, maybe rescaled or cut into classes. Correlation is not enough."""
    both = np.flatnonzero(where & ~np.isnan(feature.values) & ~np.isnan(target))
    x, y = feature.values[both], target[both]
    if len(x) < _FEW or not np.ptp(x) or not np.ptp(y):
        return False
    if not feature.words and np.ptp(x - y) <= 0.02 * y.std():
        return True
    turns = np.sign(np.diff(x)) * np.sign(np.diff(y))
    if (not feature.words and turns.min() < 0 < turns.max()) or not _in_step(Feature(x, feature.words), y):
        return False
    whole = where is True and not np.diff(target)[~rows.last[:-1]].any()
    if len(np.unique(y)) < min(10, len(np.unique(x))) and not whole:
        return False  # a step's reward may well be set by the state in which it was taken
    # Of all the ways to deal the values out, few would be in step by chance.
    units = pd.DataFrame({"x": x, "y": y, "episode": rows.episode[both]}).drop_duplicates()
    ways = min(gammaln(len(units) + 1) - gammaln(units[z].value_counts() + 1).sum() for z in "xy")
    words = units.x.nunique() * np.log(min(units.x.nunique(), units.y.nunique())) if feature.words else 0
    return bool(ways - words > np.log(1e4))


def _averages_reward(feature: Feature, rows: Episodes, reward: np.ndarray) -> bool:
    """Whether the feature sums or averages the rewards so far, and has already taken in this row's."""
    if rows.last.all() or feature.words:
        return False
    x, so_far = feature.values, pd.Series(reward).groupby(rows.episode).cumsum().to_numpy()
    if _copies(feature, so_far, True, rows):
        return True
    # Whatever the window or the weights, the first value follows the sum. Gaps before it may hold zeros.
    for gap in (np.isnan(x), np.isnan(x) | (x == 0)):
        opening = ~gap & ((rows.step == 0) | np.roll(gap, 1))
        if _copies(feature, so_far, opening, rows) and not _copies(feature, so_far - reward, opening, rows):
            return True
    return _copies(Feature(x - np.roll(x, 1), ()), reward - np.roll(x, 1), rows.step > 0, rows)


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


def _targets(rows: Episodes, reward: np.ndarray) -> Iterator[tuple[str, np.ndarray, np.ndarray | bool]]:
    """What a column may copy: a reason, values, and the rows to compare."""
    yield "copies the reward", reward, True
    if not rows.last.all():
        length = np.bincount(rows.episode)[rows.episode].astype(float)
        yield "copies the episode's return", np.bincount(rows.episode, reward)[rows.episode], True
        yield "holds the rewards that are still to come", reward, rows.last
        yield "copies the next row's reward", np.roll(reward, -1), ~rows.last
        for word, extreme in (("highest", np.fmax), ("lowest", np.fmin)):
            each = extreme.reduceat(reward, np.flatnonzero(rows.step == 0))
            yield f"copies the episode's {word} reward", each[rows.episode], True
        yield "counts the steps that are left", length - rows.step, True
        yield "holds the episode's length", length, True


def _ask(name: str, doubt: str) -> NoReturn:
    """Leaving out a column that was known before the action could hide a confounder, so the user decides."""
    raise InputError(
        f"{doubt}. If {name!r} was not known before the action, give `leave_out=[{name!r}]`. If it was, "
        "list the observation's columns as `features`."
    )


def _moves(action: np.ndarray, x: np.ndarray, others: Sequence[np.ndarray]) -> bool:
    """Whether `x` clearly depends on the action, beyond a line through the `others`."""
    if len(x) < 2 * _ENOUGH:
        return False
    columns = np.column_stack([x, *others]).astype(float)
    left = []
    for groups in (np.zeros(len(x)), action):
        centred = columns - pd.DataFrame(columns).groupby(groups).transform("mean").to_numpy()
        fitted = centred[:, 1:] @ np.linalg.lstsq(centred[:, 1:], centred[:, 0])[0]
        left.append(np.square(centred[:, 0] - fitted).sum() + 1e-9 * len(x) * x.var())
    added, spare = len(np.unique(action)) - 1, len(x) - len(np.unique(action)) - len(others)
    clear = min(added, spare, left[1]) > 0
    return bool(clear and fdtrc(added, spare, (left[0] / left[1] - 1) * spare / added) < 1e-5)


def _may_be_state(feature: Feature, rows: Episodes, decisions: Decisions) -> bool:
    """Whether a copy of the reward may be the state that sets it, as a stock sets the cost of holding it.

    The action before moves a state. Its own row's action cannot, which only a plain randomisation shows.
    """
    (action, reward, chance), x = decisions, decisions.reward if feature.words else feature.values
    known = ~np.isnan(x) & ~np.isnan(reward) & (action >= 0)
    now = np.flatnonzero(known & np.roll(known, 1) & (rows.step > 0))
    plain = chance is not None and (pd.Series(chance).groupby(action).nunique() <= 1).all()
    if plain and _moves(action[known], x[known], []):
        return False
    return _moves(action[now - 1], x[now], [x[now - 1]])


def _check_balance(features: Mapping[str, Feature], rows: Episodes, decisions: Decisions) -> None:
    """Refuse a column that depends on its row's action by more than the logged chances explain."""
    action, _, chance = decisions
    if chance is None or not (known := (action >= 0) & (chance > 0)).any():
        return
    arms = pd.Series(chance[known]).groupby(action[known]).agg(["min", "max"])
    if np.allclose(arms["min"], arms["max"]) and abs(arms["max"].sum() - 1) < 0.02:
        expected = {arm: each / arms["max"].sum() for arm, each in arms["max"].items()}
    elif decisions.action.max() == 1:
        expected = {1: np.where(action == 1, chance, 1 - chance)}
    else:  # a row does not show the chances of the actions that were not taken
        return
    for arm, mean in list(expected.items())[:_MOST_TRIED]:
        surprise = np.where(known, (action == arm) - mean, 0)
        for name, (x, words) in features.items():
            centre = np.nanmedian(x)
            parts = [x == n for n in range(len(words[:_MOST_TRIED]))] or [x > centre, x < centre]
            for part in (*parts, np.isnan(x)):
                # Each episode's sum has a mean of 0, however the column came about before the action.
                sums = np.bincount(rows.episode, surprise * (part - part.mean()))
                # Chances that are rounded, or a little off, are let through.
                if abs(sums.sum()) > 6 * np.linalg.norm(sums) + 0.02 * part.var() * len(part):
                    _ask(
                        name,
                        f"The column {name!r} differs between the actions by more than their chances allow. "
                        "If those are not the chances of single rows, give `probability=None`",
                    )


def _check_parts(features: Mapping[str, Feature], rows: Episodes, reward: np.ndarray) -> None:
    """Refuse columns that add up to a lone decision's reward, as a before and an after do to a change."""
    names = [name for name, x in features.items() if not x.words and np.isnan(x.values).mean() < 0.3]
    if not rows.last.all() or len(names) < 2:
        return
    some = slice(None, None, 1 + len(reward) // 5000)
    sample = np.stack([*(features[name].values[some] for name in names), reward[some]], 1)
    if len(sample := sample[~np.isnan(sample).any(1)]) < len(names) + 2 * _ENOUGH or not sample[:, -1].std():
        return
    sample = (sample - sample.mean(0)) / np.maximum(sample.std(0), 1e-30)
    weights = np.linalg.lstsq(sample[:, :-1], sample[:, -1], rcond=1e-6)[0]
    parts = [name for name, weight in zip(names, weights, strict=True) if abs(weight) > 0.01]
    if len(parts) > 1 and np.std(sample[:, :-1] @ weights - sample[:, -1]) < 1e-3:
        _ask(parts[-1], f"Whatever the action, the reward can be worked out from {listed(parts)}")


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
                    _ask(name, f"Each row's {name!r} is the next row's {other!r}")
            yield name, other


def _sample(rows: Episodes, decisions: Decisions) -> tuple[Episodes, Decisions]:
    if (count := rows.episode[-1] + 1) < 1000 or len(rows.episode) <= _SAMPLE:
        return rows, decisions
    some = (np.random.default_rng(0).random(count) < _SAMPLE / len(rows.episode))[rows.episode]
    rows = Episodes(None, *(x[some] for x in rows[1:]))
    action, reward, chance = decisions
    decisions = Decisions(action[some], reward[some], None if chance is None else chance[some])
    return rows._replace(episode=np.cumsum(rows.last) - rows.last), decisions


def find(
    columns: Mapping[str, Feature], every: Episodes, decisions: Decisions, states: Collection[str]
) -> dict[str, str]:
    """By name, why a column's values show that it is no feature. Numbered `states` are let through.

    The `columns` are in the table's order. The checks above take them in the order of `Episodes`.
    """
    rows, decisions = _sample(every, decisions)
    features = {name: Feature(x[rows.order], words) for name, (x, words) in columns.items()}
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
        elif reason := next((why for why, y, where in targets if _copies(feature, y, where, rows)), ""):
            if reason == targets[0][0] and _may_be_state(feature, rows, decisions):
                _ask(name, f"The column {name!r} copies the reward, or is the state that sets it")
            found[name] = reason
        elif _averages_reward(feature, rows, decisions.reward):
            found[name] = "sums or averages the rewards, with this row's"
        elif _foretells_end(x, rows):
            found[name] = "shows that the episode ends"
        elif not feature.words and _numbers_rows(columns[name].values[every.order], every):
            found[name] = "numbers the rows or the episodes"
        elif (told := _tells_action(feature, rows, decisions.action)) is None:
            suspects[name] = feature
        elif decisions.probability is None:
            _ask(name, f"The column {name!r} tells which action was taken")
        elif (decisions.probability[told] < 1).any():
            found[name] = "tells which action was taken"
    if (~rows.last).sum() >= _FEW / 2:
        found |= {name: f"holds the next row's {other!r}" for name, other in _next_values(suspects, rows)}
    kept = {name: feature for name, feature in suspects.items() if name not in found and name not in states}
    _check_parts(kept, rows, decisions.reward)
    _check_balance(kept, rows, decisions)
    return found
