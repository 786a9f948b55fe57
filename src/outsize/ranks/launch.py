"""What `torchrun`, or any launcher like it, tells a process about its job."""

import os
from dataclasses import dataclass

from outsize.errors import InputError
from outsize.system.sizes import parse_duration

MAX_RANKS = 32
SILENCE = "30s"
EXAMPLE = "torchrun --nproc-per-node 2 -m outsize -- VERB MODEL --parallel auto"


@dataclass(frozen=True)
class Launch:
    """This process's place in its job."""

    rank: int
    size: int
    local_rank: int  # These two are for this machine.
    local_size: int
    silence: float  # The seconds after which a rank counts as lost.

    @classmethod
    def read(cls) -> "Launch":
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            raise InputError(f"--parallel needs a launcher, like this: {EXAMPLE}")
        size = _count("WORLD_SIZE", range(1, MAX_RANKS + 1))
        local_size = _count("LOCAL_WORLD_SIZE", range(1, size + 1))
        silence = os.environ.get("OUTSIZE_RANK_TIMEOUT", SILENCE)
        return cls(
            _count("RANK", range(size)),
            size,
            _count("LOCAL_RANK", range(local_size)),
            local_size,
            parse_duration(silence, "OUTSIZE_RANK_TIMEOUT"),
        )

    def claim_gpu(self) -> None:
        """Hides the others, before CUDA starts, since each thread would have to choose again."""
        if self.local_size == 1:
            return
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = listed.split(",") if listed else list(map(str, range(self.local_size)))
        if len(names) < self.local_size:
            raise InputError(
                f"{self.local_size} ranks need a GPU each, and CUDA_VISIBLE_DEVICES names "
                f"{len(names)}. Lower --nproc-per-node."
            )
        os.environ["CUDA_VISIBLE_DEVICES"] = names[self.local_rank]


def _count(name: str, allowed: range) -> int:
    text = os.environ.get(name, str(allowed.start)).strip()
    if not (text.isdecimal() and len(text) < 9 and int(text) in allowed):
        raise InputError(f"{name} must be from {allowed.start} to {allowed[-1]}, not {text!r}.")
    return int(text)
