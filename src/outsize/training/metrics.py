"""What a run reports: `metrics.jsonl`, the plot of its loss, and TensorBoard's events."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from outsize.errors import InputError
from outsize.files import write_atomically
from outsize.training.plot import loss_plot

METRICS_FILE, PLOT_FILE, EVENTS_FOLDER = "metrics.jsonl", "loss.svg", "tensorboard"


def tensorboard_writer() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise InputError("--tensorboard needs `pip install tensorboard`.") from error
    return SummaryWriter


class Metrics:
    """Opening it drops the steps after `step`, since a resumed run takes those again."""

    def __init__(self, folder: Path, step: int, steps: int, writer_type: Any) -> None:
        self._folder, self._steps = folder, steps
        self._file = (folder / METRICS_FILE).open("a+b", buffering=0)
        self._file.truncate(
            max((end for r, end in self._records() if r["step"] <= step), default=0)
        )
        self._events = writer_type and writer_type(folder / EVENTS_FOLDER, purge_step=step + 1)

    def add(self, record: Mapping[str, float]) -> None:
        """JSON has no NaN, so what is not finite is null."""
        plain = {name: value if math.isfinite(value) else None for name, value in record.items()}
        line = json.dumps(plain).encode() + b"\n"
        while line:
            line = line[self._file.write(line) :]
        if self._events:
            for name in record.keys() - {"step"}:
                self._events.add_scalar(name, record[name], record["step"])

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def plot(self) -> None:
        drawing = loss_plot((record for record, _ in self._records()), self._steps)
        write_atomically(self._folder / PLOT_FILE, drawing.encode())

    def close(self) -> None:
        if self._events:
            self._events.close()
        self._file.close()

    def _records(self) -> Iterator[tuple[dict[str, Any], int]]:
        """Each whole line, and where it ends."""
        end = 0
        with (self._folder / METRICS_FILE).open("rb") as lines:
            for line in lines:
                end += len(line)
                with suppress(ValueError, TypeError, KeyError):
                    if line.endswith(b"\n") and (record := json.loads(line))["step"] > 0:
                        yield record, end
