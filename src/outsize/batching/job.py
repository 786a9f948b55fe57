"""Runs a batch: checks it, orders it by prefix, and keeps the engine full."""

import asyncio
import json
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from outsize.batching.admission import Admission
from outsize.batching.journal import Journal, open_journal
from outsize.batching.rows import Row, read_rows
from outsize.engine.group import EngineGroup
from outsize.engine.stamp import Stamp
from outsize.engine.worker import Worker
from outsize.errors import InputError
from outsize.reporting.progress import LOG_SECONDS, bar, log
from outsize.runtime.options import Options
from outsize.server.budget import Account, RequestBudget, default_reserve, share_one_heap
from outsize.server.calls import PROTOCOLS, prepare_reply
from outsize.server.encoding import Json, encode
from outsize.server.errors import ApiError, unsupported
from outsize.server.replies import Reply
from outsize.server.served import ServedModels
from outsize.system.sizes import format_duration

MAX_CHOICES = 2048  # Of one request.
PREFIX_TOKENS = 16384  # Requests are ordered by so many of their first.


def run_batch(model: str, options: Options, data: Path, out: Path) -> None:
    share_one_heap()
    options = replace(options, reserve=default_reserve(options.ram))
    with open_journal(out) as journal:
        journal.take_in(read_rows(data))
        if not journal.total:
            raise InputError(f"{data} has no requests. Give a file with one on each line.")
        with closing(EngineGroup.open([(model, options)])) as group:
            (engine,) = group.members
            files = engine.planner.files
            journal.check_model(ascii(f"{files.source.name} ({files.precision})")[1:-1])
            (served := ServedModels(RequestBudget(options.reserve))).add(engine, model)
            BatchJob(journal, served, Worker(group)).run()
        journal.write(out)
        log.info("Wrote %s results to %s.", f"{journal.total:,}", out)
        if failed := journal.failed:
            log.warning("%s of them are errors, with a status_code other than 200.", f"{failed:,}")


class BatchJob:
    """The requests that have no result yet. Each is prepared twice, to keep few in memory."""

    def __init__(self, journal: Journal, served: ServedModels, worker: Worker) -> None:
        self._journal, self._served, self._worker = journal, served, worker
        self._processor, self._total, self._done = (
            served.processors[0],
            journal.total,
            journal.answered,
        )
        self._admission = Admission(self._processor.engine.runner.plan)
        self._running: set[asyncio.Task[None]] = set()
        self._prompt_tokens = self._cached_tokens = self._reply_tokens = 0

    def run(self) -> None:
        if self._done:
            log.info("Resuming after %s of %s requests.", f"{self._done:,}", f"{self._total:,}")
        self._started = self._logged = time.monotonic()
        with bar("Answering", self._total, " requests", self._done) as self._bar:
            self._order()
            sys.setswitchinterval(0.0003)  # The engine takes the GIL back after every kernel.
            self._worker.start()
            try:
                asyncio.run(self._answer_all())
            finally:
                self._worker.stop()
        seconds = time.monotonic() - self._started
        log.info(
            "Read %s tokens, of which %s were shared, and wrote %s in %s: %.1f tokens/s.",
            *(f"{n:,}" for n in (self._prompt_tokens, self._cached_tokens, self._reply_tokens)),
            *(format_duration(seconds), self._reply_tokens / seconds),
        )

    def _order(self) -> None:
        for place, row in self._journal.unanswered():
            try:
                first = self._prepare(row, account := Account(self._served.budget)).handle.requests[
                    0
                ]
            except Exception as error:
                self._refuse(row, error)
            else:
                tokens = np.array(first.result.prompt_token_ids[:PREFIX_TOKENS], ">u4")
                self._journal.set_prefix(place, first.identity + tokens.tobytes())
            account.clear()

    def _prepare(self, row: Row, account: Account) -> Reply[Any]:
        """A file may name any model, unless there are adapters that it could have meant."""
        body = json.loads(row.body)
        if body.get("stream"):
            raise unsupported("stream")
        if len(self._processor.names) == 1:
            body["model"] = None
        account.charge(3 * len(row.body), "body")
        return prepare_reply(self._served, PROTOCOLS[row.url], body, account, _check_size)

    async def _answer_all(self) -> None:
        for row in self._journal.by_prefix():
            reply, account = await self._prepare_with_room(row)
            while not self._admission.admit(reply.handle):
                await self._await_one()
            self._worker.open(reply.handle)
            self._running.add(asyncio.create_task(self._answer(row, reply, account)))
            await asyncio.sleep(0)
        while self._running:
            await self._await_one()

    async def _prepare_with_room(self, row: Row) -> tuple[Reply[Any], Account]:
        """It has been prepared once, so only the others' memory can be in its way."""
        while True:
            try:
                return self._prepare(row, account := Account(self._served.budget)), account
            except ApiError:
                account.clear()
                if not self._running:
                    raise
            await self._await_one()

    async def _await_one(self) -> None:
        done, self._running = await asyncio.wait(self._running, return_when="FIRST_COMPLETED")
        await asyncio.gather(*done)

    async def _answer(self, row: Row, reply: Reply[Any], account: Account) -> None:
        """If the engine fails, the request is left for the next run."""
        try:
            self._record(row, 200, await reply.collected())
        except Exception as error:
            if self._worker.fault:
                raise self._worker.fault from None
            self._refuse(row, error)
        finally:
            self._worker.close(reply.handle)
        self._admission.release(reply.handle)
        account.clear()
        prompt, cached, written = reply.handle.usage()
        self._prompt_tokens += prompt
        self._cached_tokens += cached
        self._reply_tokens += written

    def _refuse(self, row: Row, error: Exception) -> None:
        known = ApiError.of(error, row.url)
        self._record(row, known.status, known.body())

    def _record(self, row: Row, status: int, body: Json) -> None:
        new_id = Stamp().new_id
        response = {"status_code": status, "request_id": new_id("req_"), "body": body}
        head = {"id": new_id("batch_req_"), "custom_id": json.loads(row.custom_id)}
        line = "".join(encode(head | {"response": response, "error": None}))
        self._journal.record(row, line.encode(), failed=status != 200)
        self._done += 1
        self._bar.update()
        if self._bar.disable and time.monotonic() > self._logged + LOG_SECONDS:
            self._logged = time.monotonic()
            log.info("Answered %s of %s requests.", f"{self._done:,}", f"{self._total:,}")


def _check_size(choices: int) -> None:
    if choices > MAX_CHOICES:
        raise ApiError(400, f"Prompts times n is {choices}, over the limit of {MAX_CHOICES:,}.")
