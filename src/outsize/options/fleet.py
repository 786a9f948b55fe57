"""The options of work on a Ray cluster."""

import re
from typing import NamedTuple

from outsize.errors import InputError
from outsize.options.declaring import Default, OptionGroup, Parsed, declared, flag, option
from outsize.options.kinds import DURATION, Kind, integer

MAX_REPLICAS, MAX_WORKERS = 1024, 256


class Count(NamedTuple):
    """How many replicas there may be."""

    least: int
    most: int

    @property
    def scales(self) -> bool:
        return self.least < self.most


def _count(value: object, name: str) -> Count:
    text = "{}:{}".format(*value) if isinstance(value, Count) else str(value)
    given = re.fullmatch(r"\s*([0-9]{1,4})\s*(?::\s*([0-9]{1,4})\s*)?", text)
    count = Count(int(given[1]), int(given[2] or given[1])) if given else Count(0, 0)
    if not 1 <= count.least <= count.most <= MAX_REPLICAS:
        raise InputError(
            f"{name} must be a number from 1 to {MAX_REPLICAS:,}, or a range like 2:8, "
            f"not {text[:40]!r}."
        )
    return count


_COUNT = Kind("N|MIN:MAX", str, _count)


class RayOptions(OptionGroup):
    """The options of all that may run on Ray."""

    ray_address: str | None = option(
        Default("a local Ray, started for this"), Kind("HOST:PORT|auto"), "A Ray cluster to run on."
    )

    def _refuse_without(self, needed: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) != (own := declared(self)[name]).parse(own.initial, name):
                raise InputError(f"{flag(name)} needs {needed}.")


class FleetOptions(RayOptions):
    """The options of serving through replicas."""

    replicas: Parsed[str | int | None, Count | None] = option(
        None, _COUNT, "Serve through replicas on Ray. With a range, they follow the load."
    )
    prefill_replicas: Parsed[str | int | None, Count | None] = option(
        None, _COUNT, "More replicas, which only read prompts for the others."
    )
    ranks: int | None = option(None, integer(2, 32), "With --parallel, those of each replica.")
    target_ttft: Parsed[str, float] = option(
        "3s", DURATION, "Replicas are added while first tokens take longer."
    )
    downscale_delay: Parsed[str, float] = option(
        "120s", DURATION, "How long it must be quiet before each replica is removed."
    )

    def _check(self) -> None:
        super()._check()
        if not self.replicas:
            self._refuse_without("--replicas", "prefill_replicas", "ranks", "ray_address")
        if not any(each and each.scales for each in (self.replicas, self.prefill_replicas)):
            self._refuse_without("--replicas MIN:MAX", "target_ttft", "downscale_delay")
