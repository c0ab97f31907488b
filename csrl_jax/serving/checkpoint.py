"""A cohort's checkpoint, which only spares a restart the learning. The journal holds everything."""

import itertools
from collections.abc import Hashable, Iterator
from pathlib import Path

from csrl_jax.base import files
from csrl_jax.serving import migrations
from csrl_jax.serving.database import make_private
from csrl_jax.serving.episodes import Transcript, add
from csrl_jax.serving.journal import Call, Journal
from csrl_jax.serving.live import Live

FORMAT_VERSION = 3


def _path(journal: Journal) -> Path:
    return Path(f"{journal.path}.npz")


def save(live: Live, journal: Journal) -> None:
    path, (arrays, meta) = _path(journal), live.stored()
    meta |= {"journal": journal.token, "call": journal.call}
    try:
        files.save_arrays(path, "cohort", FORMAT_VERSION, arrays, meta, private=True)
    except OSError as error:
        live.tell(f"Cannot write {path}: {error.strerror}. Nothing is lost, but a restart will be slower.")


def restore(
    live: Live, journal: Journal, calls: Iterator[Call], started: dict[Hashable, Transcript]
) -> int | None:
    """Go on from it, if there is a whole one that is this journal's and not ahead of it.

    The journal's `calls` that it has learned from are then used up, and their episodes are in `started`.
    Gives their number, or None if there is no such checkpoint.
    """
    if not (path := _path(journal)).exists():
        return None
    make_private(path)
    try:
        arrays, meta = files.load_arrays(path, "cohort", FORMAT_VERSION)
    except files.DamagedFile:
        return None
    if is_own := meta["journal"] == journal.token:
        arrays, meta = migrations.cohort(arrays, meta, live, journal)
    if not is_own or meta["call"] > journal.call:
        path.unlink()  # the journal might later catch up with it, by other episodes
        return None
    uncounted, heard = set(arrays[".slots.number"].tolist()), dict[int, int]()
    for episodes, steps, batch in itertools.islice(calls, meta["call"]):
        for episode in add(started, episodes, steps, batch):
            episode.forget()
        heard |= {each.number: len(started) for each in episodes if each.number in uncounted}
    known = list(started.values())
    for slot in live.restore(arrays, meta, path, [number for number in heard if known[number].is_complete]):
        if not slot.is_finished:
            known[slot.number].slot, slot.heard = slot, heard[slot.number]
    return meta["call"]
