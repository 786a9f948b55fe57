"""Which instruction set the kernels use, and on how many threads."""

import os
from dataclasses import dataclass

from outsize import _native
from outsize.errors import InputError
from outsize.system.topology import usable_cores

MAX_THREADS = 1024


@dataclass(frozen=True)
class Processor:
    """The CPU as the kernels use it."""

    isa: str
    threads: int

    @classmethod
    def detect(cls, threads: int | None = None) -> "Processor":
        supported = _native.supported_isas()
        isa = os.environ.get("OUTSIZE_ISA", "").strip().lower() or supported[0]
        if isa not in supported:
            raise InputError(
                f"OUTSIZE_ISA is {isa!r}, but this processor runs only {', '.join(supported)}."
            )
        if threads is None:
            threads = min(usable_cores(), MAX_THREADS)
        if type(threads) is not int or not 1 <= threads <= MAX_THREADS:
            raise InputError(f"threads must be from 1 to {MAX_THREADS}, not {threads!r}.")
        return cls(isa, threads)

    def start(self) -> _native.Cpu:
        return _native.Cpu(self.isa, self.threads)
