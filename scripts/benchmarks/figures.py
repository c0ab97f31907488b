"""A workload's figures, as metric -> contender -> value."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from scripts.benchmarks.apart import Failure


class Figures(dict[str, dict[str, Any]]):
    """A contender that fails has its message under the metric `failure`."""

    def add(self, contender: str, values: Mapping[str, Any]) -> None:
        for metric, value in values.items():
            self.setdefault(metric, {})[contender] = value

    @contextlib.contextmanager
    def trying(self, contender: str) -> Iterator[None]:
        """Record a failure in this block, and go on after it."""
        try:
            yield
        except Failure as failure:
            self.add(contender, {"failure": str(failure)})
            print(f"No figures for {contender}. {failure}", file=sys.stderr, flush=True)

    def markdown(self) -> str:
        """A table with a row for each contender, and then the failures."""
        metrics = [metric for metric in self if metric != "failure"]
        contenders = dict.fromkeys(name for metric in metrics for name in self[metric])
        rows = [
            ["", *(metric.replace("_", " ") for metric in metrics)],
            ["---", *["--:"] * len(metrics)],
            *([name, *(_cell(self[metric].get(name, "")) for metric in metrics)] for name in contenders),
        ]
        table = "\n".join(f"| {' | '.join(row)} |" for row in rows) if metrics else ""
        failures = (f"**{name} failed.** {message}" for name, message in self.get("failure", {}).items())
        return "\n\n".join(filter(None, [table, *failures]))


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
