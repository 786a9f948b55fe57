"""How ranks find each other, through torch.distributed's store."""

import secrets
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed

from outsize.errors import OutsizeError
from outsize.ranks.launch import Launch

JOIN_SECONDS = 300
dist: Any = torch.distributed  # Its types omit what is used here.


def rendezvous(launch: Launch) -> tuple[Any, Any, dict[int, Any]]:
    """Gives the job's store, gloo's group of all ranks, and for each other rank a group of only
    the two."""
    patience, own = timedelta(seconds=JOIN_SECONDS), launch.rank
    try:
        store, _, _ = next(dist.rendezvous("env://", own, launch.size, timeout=patience))
        attempt = _answer(store, own) if own else _call_roll(store, launch.size)

        keys = dist.PrefixStore(f"outsize/{attempt}", store)

        def group(name: str, rank: int, size: int) -> Any:
            return dist.ProcessGroupGloo(dist.PrefixStore(name, keys), rank, size, patience)

        return (
            keys,
            group("all", own, launch.size),
            {
                peer: group(f"{min(own, peer)}-{max(own, peer)}", int(own > peer), 2)
                for peer in range(launch.size)
                if peer != own
            },
        )
    except (RuntimeError, ValueError) as error:
        raise OutsizeError(
            f"Rank {own} cannot reach the others: {str(error).splitlines()[0]} Check the "
            "launcher's address, and name the network in GLOO_SOCKET_IFNAME."
        ) from error


def _call_roll(store: Any, size: int) -> str:
    """A restarted job finds the last attempt's keys in the store, so each has a fresh name."""
    attempt = secrets.token_hex(8)

    def absent() -> list[int]:
        missing = [r for r in range(1, size) if not store.check([f"outsize/{attempt}/here/{r}"])]
        for rank in missing:
            if store.check([key := f"outsize/asking/{rank}"]):
                store.set(f"outsize/answer/{store.get(key).hex()}", attempt)
        return missing

    _await(absent)
    return attempt


def _answer(store: Any, rank: int) -> str:
    question = secrets.token_hex(8)
    store.set(f"outsize/asking/{rank}", question)
    key = f"outsize/answer/{question.encode().hex()}"
    _await(lambda: [] if store.check([key]) else [0])
    attempt: str = store.get(key).decode()
    store.set(f"outsize/{attempt}/here/{rank}", "")
    return attempt


def _await(absent: Callable[[], list[int]]) -> None:
    deadline = time.monotonic() + JOIN_SECONDS
    while missing := absent():
        if time.monotonic() > deadline:
            raise OutsizeError(
                f"Rank {missing[0]} has not joined in {JOIN_SECONDS} s. Look at its output."
            )
        time.sleep(0.01)
