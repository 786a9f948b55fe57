"""What Outsize reports while it works: log lines, and bars if standard error is a terminal."""

import logging
from typing import Any

from tqdm import tqdm

log = logging.getLogger("outsize")


def bar(title: str, total: int, unit: str = "B", done: int = 0, shown: bool = True) -> "tqdm[Any]":
    return tqdm(
        desc=title,
        total=total,
        initial=done,
        unit=unit,
        unit_scale=unit == "B",
        unit_divisor=1024,
        disable=None if shown else True,
        leave=False,
        delay=0.5,
        dynamic_ncols=True,
    )
