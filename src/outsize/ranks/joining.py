"""A rank's time in its job, from the rendezvous to its shutdown."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from outsize.errors import OutsizeError, RankError
from outsize.ranks.cores import deprioritize_gloo, on_own_cores
from outsize.ranks.group import ALONE, Ranks
from outsize.ranks.launch import Launch
from outsize.ranks.rendezvous import rendezvous
from outsize.ranks.watchdog import Watchdog
from outsize.reporting.progress import log

PROTOCOL = 4  # Change it with any message.


@contextmanager
def joined(launch: Launch | None, threads: int, work: str) -> Iterator[Ranks]:
    """A fault on any rank ends them all. The first rank of each machine says why."""
    if launch is None or launch.size == 1:
        yield ALONE
        return
    with on_own_cores(launch, threads), _watched(launch, work) as ranks:
        yield ranks


@contextmanager
def _watched(launch: Launch, work: str) -> Iterator[Ranks]:
    store, group, pairs = rendezvous(launch)
    deprioritize_gloo()
    watchdog, level, failure = Watchdog(launch, pairs, group), log.level, None
    ranks = Ranks(launch.rank, launch.size, group, watchdog, store)
    if not ranks.leads:
        log.setLevel(logging.CRITICAL)
    try:
        ranks.agree({"Outsize's version": f"{version('outsize')}/{PROTOCOL}", "the command": work})
        yield ranks
        ranks.gather(None)
    except BaseException as error:
        known = isinstance(error, OutsizeError | OSError)
        cause = f"failed: {error}" if known else f"ended with {type(error).__name__}."
        failure = f"Rank {launch.rank} {cause}"
        if known and not (isinstance(error, RankError) or launch.local_rank == 0):
            raise RankError(failure) from error
        raise
    finally:
        watchdog.close(failure)
        log.setLevel(level)
