"""Notices a rank that has died or fallen silent, however long the others' steps take."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from outsize.errors import RankError
from outsize.ranks.launch import Launch
from outsize.reporting.progress import log

_BEAT_BYTES = 2048
_ALIVE, _LEAVING, _FAILING = b"a", b"l", b"f"
_UNUSED_TAG = 1
SHUTDOWN_SECONDS = 3


class Watchdog:
    """Heartbeats between each pair of ranks, in a group of its own. The last says why one ends."""

    def __init__(self, launch: Launch, pairs: Mapping[int, Any], group: Any) -> None:
        self.fault: RankError | None = None
        self._launch, self._pairs, self._group = launch, pairs, group
        self._silence = timedelta(seconds=launch.silence)
        self._beat, self._ending, self._lock = _ALIVE, threading.Event(), threading.Lock()
        self._listeners: list[Callable[[RankError], None]] = []
        self._threads = [
            threading.Thread(target=work, args=(peer,), name="outsize-watchdog", daemon=True)
            for work in (self._send_heartbeats, self._receive_heartbeats)
            for peer in pairs
        ]
        for thread in self._threads:
            thread.start()

    def on_fault(self, listener: Callable[[RankError], None]) -> None:
        """It is called once, on any thread."""
        with self._lock:
            self._listeners.append(listener)
            if self.fault:
                listener(self.fault)

    def explain(self, peer: int) -> RankError:
        """Why a transfer failed. Its peer may only have left because of another."""
        self._ending.wait(SHUTDOWN_SECONDS)
        self._declare(f"Rank {self._launch.rank} has lost its connection to rank {peer}.")
        return self.fault or RankError("The job has ended.")

    def close(self, failure: str | None) -> None:
        with self._lock:
            if not self._ending.is_set():
                self._beat = _FAILING + failure.encode(errors="replace") if failure else _LEAVING
                self._ending.set()
        deadline = time.monotonic() + SHUTDOWN_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        for peer, pair in self._pairs.items():
            _abort(pair, self._side(peer))
        for thread in self._threads:
            thread.join()
        self._abort_group()

    def _side(self, peer: int) -> int:
        return int(peer > self._launch.rank)

    def _send_heartbeats(self, peer: int) -> None:
        with suppress(RuntimeError):  # The listener meets the same fault.
            while True:
                beat = self._beat
                data = bytearray(beat[:_BEAT_BYTES].ljust(_BEAT_BYTES, b"\0"))
                sent = torch.from_numpy(np.frombuffer(data, np.uint8))
                self._pairs[peer].send([sent], self._side(peer), 0).wait(2 * self._silence)
                if beat != _ALIVE:
                    return
                self._ending.wait(min(1, self._launch.silence / 8))

    def _receive_heartbeats(self, peer: int) -> None:
        data = np.frombuffer(bytearray(_ALIVE * _BEAT_BYTES), np.uint8)
        while (kind := data[:1].tobytes()) == _ALIVE:
            heard = time.monotonic()
            try:
                pair = self._pairs[peer]
                pair.recv([torch.from_numpy(data)], self._side(peer), 0).wait(self._silence)
            except RuntimeError:
                silence = self._launch.silence
                silent = time.monotonic() - heard >= 0.9 * silence
                cause = f"has been silent for {silence:g} s" if silent else "has died"
                self._declare(f"Rank {peer} {cause}. Check its machine and its link.", peer == 0)
                return
        if kind == _FAILING:
            self._declare(data[1:].tobytes().rstrip(b"\0").decode(errors="replace"))

    def _declare(self, cause: str, leaderless: bool = False) -> None:
        """It is said at once, since a launcher ends the other ranks when one has died."""
        with self._lock:
            if self._ending.is_set():
                return
            self.fault, self._beat = RankError(cause), _FAILING + cause.encode()
            self._ending.set()
            if leaderless or self._launch.local_rank == 0:
                log.critical("Error: %s", cause)
            for listener in self._listeners:
                listener(self.fault)
        self._abort_group()

    def _abort_group(self) -> None:
        for peer in self._pairs:
            _abort(self._group, peer)


def _abort(group: Any, peer: int) -> None:
    """Ends every wait in a group. Gloo has no call for that, but does it when one times out."""
    with suppress(RuntimeError):
        group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
