"""What Outsize reports while it works: log lines, and bars if standard error is a terminal."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from outsize.system.sizes import format_duration

LOG_SECONDS = 30

log = logging.getLogger("outsize")


def bar(
    title: str, total: int | None, unit: str = "B", done: int = 0, shown: bool = True
) -> "tqdm[Any]":
    return tqdm(
        desc=title,
        total=total,
        initial=done,
        unit=unit,
        unit_scale=unit == "B",
        unit_divisor=1024,
        disable=None if shown and _speaks() else True,
        leave=False,
        delay=0.5,
        dynamic_ncols=True,
    )


def _speaks() -> bool:
    """Among ranks, only the first does."""
    return log.level < logging.CRITICAL


class StepBar:
    """A run's progress bar, which moves within a step too. With no terminal it logs at times."""

    def __init__(self, done: int, steps: int) -> None:
        self._first = self._done = done
        self._steps = steps
        self._started, self._logged = time.monotonic(), float("-inf")
        self._figures = ""
        self._bar = tqdm(
            total=steps,
            disable=None if _speaks() else True,
            dynamic_ncols=True,
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
        )

    def advance(self, share: float) -> None:
        if not self._bar.disable:
            self._bar.set_description_str(self._status(share), refresh=False)
            self._bar.update(self._done + share - self._bar.n)

    def start_from(self, scores: Mapping[str, float]) -> None:
        """Logs the evaluation that comes before the first step."""
        name = "eval_reward" if "eval_reward" in scores else "eval_loss"
        log.info("%s, %s %.4f", self._status(0), name, scores[name])
        self._started = time.monotonic()

    def finish_step(self, record: Mapping[str, float]) -> None:
        self._done += 1
        names = ("reward", "eval_reward") if "reward" in record else ("loss", "eval_loss")
        losses = [f"{name} {record[name]:.4f}" for name in names if name in record]
        rate = record["tokens"] / record["seconds"]
        self._figures = f", {', '.join(losses)}, {rate:.0f} tokens/s"
        self.advance(0)
        due = self._done == self._steps or time.monotonic() - self._logged >= LOG_SECONDS
        if names[1] in record or (self._bar.disable and due):
            self._logged = time.monotonic()
            log.info("%s", self._status(0))

    def close(self) -> None:
        self._bar.close()

    def _status(self, share: float) -> str:
        status = f"Step {self._done:,} of {self._steps:,}{self._figures}"
        taken = self._done - self._first
        if taken + share < 0.2 or self._done == self._steps:
            return status
        step_time = (time.monotonic() - self._started) / (taken + share)
        return f"{status}, {format_duration(step_time * (self._steps - self._done - share))} left"
