"""What a cohort would start from, for a rehearsal of it."""

from typing import Any, NamedTuple

from csrl_jax.screening.screening import Screening
from csrl_jax.serving.cohort import Cohort
from csrl_jax.serving.live import Live
from csrl_jax.serving.reader import Reader


class Blueprint(NamedTuple):
    """A cohort's run before its first decision, and the settings that its result would record."""

    live: Live
    reader: Reader
    identity: dict[str, Any]

    @classmethod
    def of(cls, screening: Screening, warm: bool, **options: Any) -> "Blueprint":
        """`options` are those of `Cohort.warm_start`. A cold one takes no data from the log."""
        cohort = (Cohort.warm_start if warm else Cohort._after)(screening, **options)
        return cls(cohort._live, cohort._reader, cohort._identity)
