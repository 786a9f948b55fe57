"""What a run reports: `metrics.jsonl`, and the plot of its loss or reward."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from outsize.reporting.charts import Chart, svg
from outsize.system.files import write_atomically
from outsize.system.sizes import ceil_div

METRICS_FILE = "metrics.jsonl"
_MOST_POINTS = 1000


class JsonlLog:
    """A file with a line of JSON for each step. Opening it drops those after `step`, since a
    resumed run takes them again. With no step done, it drops step 0 too."""

    def __init__(self, path: Path, step: int) -> None:
        self._path, self._file = path, path.open("a+b", buffering=0)
        kept = (end for record, end in self.records() if step and record["step"] <= step)
        self._file.truncate(max(kept, default=0))

    def add(self, record: Mapping[str, Any]) -> None:
        line = json.dumps(record, default=str).encode() + b"\n"
        while line:
            line = line[self._file.write(line) :]

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def records(self) -> Iterator[tuple[dict[str, Any], int]]:
        """Each whole line, and where it ends."""
        end = 0
        with self._path.open("rb") as lines:
            for line in lines:
                end += len(line)
                with suppress(ValueError, TypeError, KeyError):
                    if line.endswith(b"\n") and (record := json.loads(line))["step"] >= 0:
                        yield record, end


class Metrics(JsonlLog):
    """The log of a run's metrics, which also plots one of them."""

    def __init__(self, folder: Path, step: int, steps: int, plotted: str) -> None:
        super().__init__(folder / METRICS_FILE, step)
        self._steps, self._plotted = steps, plotted

    def add(self, record: Mapping[str, float]) -> None:
        """JSON has no NaN, so what is not finite is null."""
        super().add({name: x if math.isfinite(x) else None for name, x in record.items()})

    def plot(self) -> None:
        """In a long run, each point is the mean of several steps."""
        names, span = (self._plotted, f"eval_{self._plotted}"), ceil_div(self._steps, _MOST_POINTS)
        sums = {name: defaultdict[int, list[float]](lambda: [0, 0, 0]) for name in names}
        for record, _ in self.records():
            for name in names:
                if record.get(name) is not None:
                    point = sums[name][ceil_div(record["step"], span)]
                    point[:] = point[0] + 1, point[1] + record["step"], point[2] + record[name]
        lines = {name: [(x / n, y / n) for n, x, y in sums[name].values()] for name in names}
        drawing = svg(Chart(lines, "step", self._steps, title=self._plotted))
        write_atomically(self._path.with_name(f"{self._plotted}.svg"), drawing.encode())
