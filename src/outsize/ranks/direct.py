"""Transfers straight between the ranks' devices, on one of torch.distributed's backends."""

import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from outsize.ranks.rendezvous import JOIN_SECONDS, dist


class DirectGroup:
    """A process group for devices, which every rank makes at the same time. With NCCL, a transfer
    follows the work on the present stream, and waiting holds back that stream, not the caller."""

    def __init__(self, backend: str, device: torch.device, keys: Any, rank: int, size: int) -> None:
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # Or its watchdog kills the process.
        dist.init_process_group(
            backend, store=keys, rank=rank, world_size=size,
            timeout=timedelta(seconds=12 * JOIN_SECONDS),  # The watchdog notices faults first.
            device_id=None if device.type == "cpu" else device,
        )  # fmt: skip
        self._open = True
        dist.all_reduce(torch.zeros(1, device=device))  # NCCL wants all in a group's first call.
        # It connects two ranks when they first trade, and holds up both callers until it has.
        peers = [peer for peer in range(size) if peer != rank]
        sends, receives = ({p: torch.zeros(1, device=device) for p in peers} for _ in range(2))
        self.exchange(sends, receives)()

    @staticmethod
    def can_use_nccl() -> bool:
        """Not if the caller has made the default group, which this one would be."""
        return bool(dist.is_nccl_available() and not dist.is_initialized())

    def exchange(
        self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]
    ) -> Callable[[], None]:
        """As one batch, or two ranks that both send first would wait for each other."""
        batch = [
            dist.P2POp(post, x, peer)
            for post, tensors in ((dist.irecv, receives), (dist.isend, sends))
            for peer, x in tensors.items()
            if x.numel()
        ]
        works = dist.batch_isend_irecv(batch) if batch else []

        def complete() -> None:
            for work in works:
                work.wait()

        return complete

    def close(self) -> None:
        """Ends the transfers that are under way too, from any thread."""
        was_open, self._open = self._open, False
        if was_open:
            dist.distributed_c10d._abort_process_group()
