"""A rank's time in its job, from meeting the others to parting from them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from outsize.errors import OutsizeError, RankError
from outsize.ranks.cores import calm_gloo, on_own_cores
from outsize.ranks.group import ALONE, Ranks
from outsize.ranks.launch import Launch
from outsize.ranks.meeting import meet
from outsize.ranks.watch import Watch
from outsize.reporting.progress import log

PROTOCOL = 2  # Change it with any message.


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
    store, group, lines = meet(launch)
    calm_gloo()
    watch, level, last_words = Watch(launch, lines, group), log.level, None
    ranks = Ranks(launch.rank, launch.size, group, watch, store)
    if not ranks.leads:
        log.setLevel(logging.CRITICAL)
    try:
        ranks.agree({"Outsize's version": f"{version('outsize')}/{PROTOCOL}", "the command": work})
        yield ranks
        ranks.gather(None)
    except BaseException as error:
        known = isinstance(error, OutsizeError | OSError)
        cause = f"failed: {error}" if known else f"ended with {type(error).__name__}."
        last_words = f"Rank {launch.rank} {cause}"
        if known and not (isinstance(error, RankError) or launch.local_rank == 0):
            raise RankError(last_words) from error
        raise
    finally:
        watch.close(last_words)
        log.setLevel(level)
