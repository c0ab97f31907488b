"""The cores and the memory that this process may use, within any container's limits."""

from collections.abc import Iterator
from pathlib import Path

import psutil

from csrl_jax.base import contexts
from csrl_jax.base.errors import InputError

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _memory_groups() -> Iterator[Path]:
    """The folders of this process's control groups and all that enclose them, in Linux's two layouts."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.is_file() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (_GROUPS / controllers / part for part in (group, *group.parents))


def _numbers(*paths: Path) -> list[int]:
    """The whole numbers in some files. No limit is written as `max` or -1, which are left out."""
    return [
        int(word) for path in paths if path.is_file() for word in path.read_text().split() if word.isdigit()
    ]


def cores() -> int:
    """Those that the process's affinity and its container's quota allow."""
    import joblib  # only a sweep asks, so only it pays for the import

    return joblib.cpu_count()


def host_bytes() -> int:
    """Free memory. Under a limit, other processes' memory counts, and cached files do not."""
    free = psutil.virtual_memory().available
    for group in _memory_groups():
        for limit in _numbers(group / "memory.max", group / "memory.limit_in_bytes"):
            words = (group / "memory.stat").read_text().split() if (group / "memory.stat").is_file() else []
            usage = dict(zip(words[::2], words[1::2], strict=True))
            used = int(usage.get("anon", usage.get("total_rss", psutil.Process().memory_info().rss)))
            free = min(free, limit - used)
    return free


def device_bytes() -> int | None:
    """The free memory of the fullest accelerator. A CPU has none of its own."""
    stats = [device.memory_stats() for device in contexts.devices()]
    return min((x["bytes_limit"] - x["bytes_in_use"] for x in stats if x), default=None)


def gibibytes(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB"


def require(task: str, size: float, advice: str) -> None:
    """Refuse a `task` that would take more than the host's free memory."""
    if size > (free := host_bytes()):
        raise InputError(f"{task} needs about {gibibytes(size)}, and {gibibytes(free)} is free. {advice}")
