"""The names of an observation's entries, and what those entries stand for."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence


def key(name: object) -> str:
    """A name without the differences that people do not mean: case, Unicode form, spaces or underscores."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", str(name)).strip()).casefold()


class Columns(tuple[str, ...]):
    """The names of a flat observation's entries, in order.

    Attributes:
        categories: by name, the words of each column that holds words. Its entry is the word's index.
        optional: the columns whose value may be missing. The entry is then NaN.
    """

    categories: dict[str, tuple[str, ...]]
    optional: frozenset[str]

    def __new__(
        cls,
        names: Iterable[str],
        categories: Mapping[str, Sequence[str]] | None = None,
        optional: Iterable[str] = (),
    ) -> "Columns":
        columns = super().__new__(cls, names)
        columns.categories = {name: tuple(words) for name, words in (categories or {}).items()}
        columns.optional = frozenset(optional)
        return columns
