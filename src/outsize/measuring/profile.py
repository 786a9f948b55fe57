"""`--profile`: a trace for Perfetto, and a summary of where the time went."""

import json
import struct
import tempfile
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from outsize import _native
from outsize.errors import InputError
from outsize.planning.limits import probe_peaks
from outsize.reporting.terminal import table
from outsize.system.files import atomic_file
from outsize.system.processor import Processor
from outsize.system.sizes import format_size

VERSION = 1
MOST_SPANS = 1_000_000
PARTS = "arithmetic", "padding", "memory", "I/O waits", "GPU waits", "rank waits", "host"
_RARE_WAITS = {"GPU waits": "GPU", "rank waits": "rank"}
_SPANS_AT_ONCE = 8192
_SHOWN_KERNELS = 8
# `Span` in csrc/timeline.h.
_STORED = struct.Struct("2q2i3fi")


class _Span(NamedTuple):
    start: int
    end: int
    name: int
    thread: int
    size: float
    operations: float
    padding: float
    arithmetic: int


class Summary:
    """A profile's seconds, by phase and by kernel.

    It takes the spans latest first, so that a phase comes before all that happened in it.
    """

    def __init__(self, peaks: Sequence[float]) -> None:
        self.phases = defaultdict[str, defaultdict[str, float]](lambda: defaultdict(float))
        self.counts = Counter[str]()
        self.totals = defaultdict[tuple[str, str], list[float]](lambda: [0, 0, 0, 0])
        self._peaks = peaks
        self._open = defaultdict[int, list[tuple[int, str]]](list)

    def add(self, kind: str, name: str, span: _Span) -> None:
        seconds, phases = (span.end - span.start) / 1e9, self._open[span.thread]
        while phases and phases[-1][0] > span.start:
            phases.pop()
        totals = self.totals[kind, name]
        for place, amount in enumerate((1, seconds, span.operations, span.size)):
            totals[place] += amount
        if phases and kind in ("phase", "wait", "kernel"):
            own = self.phases[phases[-1][1]]
            own["host"] -= seconds
            if kind == "wait":
                own[f"{name} waits" if name in _RARE_WAITS.values() else "I/O waits"] += seconds
            elif kind == "kernel":
                self._charge_kernel(own, seconds, span)
        if kind == "phase":
            phases.append((span.start, name))
            self.counts[name] += 1
            self.phases[name]["host"] += seconds

    def text(self) -> str:
        unseen = [part for part, name in _RARE_WAITS.items() if ("wait", name) not in self.totals]
        parts = [part for part in PARTS if part not in unseen]
        phases = [["Phase", "Count", "Seconds", *(p[0].upper() + p[1:] for p in parts)]]
        for name, own in reversed(self.phases.items()):
            whole = sum(own.values())
            shares = (f"{own[part] / whole:.1%}" for part in parts)
            phases.append([name, f"{self.counts[name]:,}", f"{whole:.3f}", *shares])
        busiest = sorted(self.totals.items(), key=lambda item: -item[1][1])
        kernels = [item for item in busiest if item[0][0] == "kernel"][:_SHOWN_KERNELS]
        transfers = [item for item in busiest if item[0][0] in ("disk", "copy")]
        work = [["Work", "Count", "Seconds", "Gop/s", "GB/s"]]
        for (_, name), (count, seconds, *amounts) in kernels:
            rates = (f"{amount / seconds / 1e9:.1f}" if amount else "" for amount in amounts)
            work.append([name, f"{count:,}", f"{seconds:.3f}", *rates])
        # Many are under way at once, so their seconds would say nothing.
        moved = [
            f"{kind.capitalize()} {name}s: {format_size(size)} in {count:,}"
            for (kind, name), (count, _, _, size) in transfers
        ]
        blocks = [table(rows) for rows in (phases, work) if rows[1:]] + ["\n".join(moved)]
        return "\n\n".join(filter(None, blocks)) or "No model ran, so the profile is empty."

    def _charge_kernel(self, phase: dict[str, float], seconds: float, span: _Span) -> None:
        computed = span.operations + span.padding
        at_peak = min(seconds, computed / self._peaks[span.arithmetic])
        padding = at_peak * span.padding / computed if computed else 0
        phase["arithmetic"] += at_peak - padding
        phase["padding"] += padding
        phase["memory"] += seconds - at_peak


@contextmanager
def profiling(path: Path, threads: int | None, report: Callable[[str], None]) -> Iterator[None]:
    """Profiles the work within, however it ends. Spans wait in a file beside the trace."""
    processor = Processor.detect(threads)
    try:
        if path.exists() and not path.is_file():
            raise OSError(0, "It is not a plain file")
        spool = tempfile.TemporaryFile(dir=path.absolute().parent)  # noqa: SIM115
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Name another --profile."
        ) from error
    with spool:
        _native.start_timeline(spool.fileno(), MOST_SPANS)
        try:
            yield
        finally:
            names, count = _native.stop_timeline(), spool.seek(0, 2) // _STORED.size
            if count or not path.exists():
                summary = Summary(probe_peaks(processor))
                with atomic_file(path) as file:
                    _write_trace(file, _latest_first(spool, count), names, summary)
                cut = f", which ends after {MOST_SPANS:,} spans" * (count == MOST_SPANS)
                report(f"\n{summary.text()}\n\nOpen {path}{cut}, at https://ui.perfetto.dev")
            else:
                report(f"No model ran, so {path} is left as it was.")


def _latest_first(spool: IO[bytes], count: int) -> Iterator[_Span]:
    for end in range(count, 0, -_SPANS_AT_ONCE):
        start = max(0, end - _SPANS_AT_ONCE)
        spool.seek(start * _STORED.size)
        stored = _STORED.iter_unpack(spool.read((end - start) * _STORED.size))
        yield from map(_Span._make, reversed(list(stored)))


def _write_trace(
    file: IO[bytes], spans: Iterator[_Span], names: Sequence[str], summary: Summary
) -> None:
    """In Chrome's trace event format."""
    labels = [name.split(":") if ":" in name else ["kernel", name] for name in names]
    roles = {threading.get_native_id(): "main"}
    file.write(b'{"traceEvents": [\n')
    for span in spans:
        kind, name = labels[span.name]
        summary.add(kind, name, span)
        if kind == "phase" or span.thread not in roles:
            roles[span.thread] = kind if kind in ("disk", "copy") else "compute"
        amounts = {"bytes": span.size, "operations": span.operations, "padding": span.padding}
        facts = ",".join(f'"{label}":{amount:.0f}' for label, amount in amounts.items() if amount)
        event = f'"ph":"X","cat":"{kind}","name":"{name}","pid":1,"tid":{span.thread}'
        times = f'"ts":{span.start / 1e3:.3f},"dur":{(span.end - span.start) / 1e3:.3f}'
        file.write(f'{{{event},{times},"args":{{{facts}}}}},\n'.encode())
    threads = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": thread, "args": {"name": role}}
        for thread, role in roles.items()
    ]
    other = {"version": VERSION, "seconds": summary.phases}
    file.write(f'{json.dumps(threads)[1:]},\n"otherData": {json.dumps(other)}}}\n'.encode())
