"""Replays a trace against a server of OpenAI's completions API. No request waits for another."""

import asyncio
import json
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from outsize.errors import InputError
from outsize.measuring.traces import Arrival
from outsize.reporting.progress import bar, log

SILENCE_SECONDS = 600
# After a space, each is one token in the usual vocabularies.
_WORDS = """the of and to in is that for it as was with be by on not he this are or his from at
but have an had they you were their one all we can her has there been if more when will would who so
no time people year way day man thing life world hand part child eye place work week case""".split()  # noqa: SIM905


@dataclass
class RequestTiming:
    """How one request went. Times are seconds after the first request was due."""

    due: float
    wanted_tokens: int
    first: float | None = None
    last: float = 0
    prompt_tokens: int = 0
    reply_tokens: int = 0
    error: str | None = None

    @property
    def ttft(self) -> float:
        assert self.first is not None
        return self.first - self.due

    @property
    def tpot(self) -> float | None:
        assert self.first is not None
        return (self.last - self.first) / (self.reply_tokens - 1) if self.reply_tokens > 1 else None


class LoadGenerator:
    """A client that replays traces against a server. The default model is the first listed."""

    def __init__(self, url: str, model: str | None, api_key: str | None) -> None:
        try:
            parsed = httpx.URL(url.strip())
        except httpx.InvalidURL:
            parsed = httpx.URL()
        if parsed.scheme not in ("http", "https") or not parsed.host:
            raise InputError(f"--url must be like http://127.0.0.1:8000/v1, not {url!r}.")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise InputError("--api-key may hold only printable ASCII characters.")
        self.model = model
        self._url = parsed.copy_with(path=parsed.path.rstrip("/") or "/v1")
        self._headers = {"authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        self._extras: dict[str, Any] = {"ignore_eos": True}
        asyncio.run(self._warm_up())

    def replay(self, arrivals: Sequence[Arrival]) -> list[RequestTiming]:
        return asyncio.run(self._replay(arrivals))

    def _client(self) -> httpx.AsyncClient:
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        return httpx.AsyncClient(
            base_url=self._url,
            headers=self._headers,
            timeout=SILENCE_SECONDS,
            limits=limits,
            trust_env=False,
        )

    async def _warm_up(self) -> None:
        """One short request shows any fault now, and warms the server up."""
        async with self._client() as client:
            if self.model is None:
                try:
                    listed = (await client.get("models")).raise_for_status().json()
                    self.model = str(listed["data"][0]["id"])
                except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
                    raise self._refusal(_reason(error)) from error
            timing = await self._request(client, Arrival(0, 8, 2), time.perf_counter())
            if timing.error and timing.error.startswith(("HTTP 400", "HTTP 422")):
                self._extras = {}
                timing = await self._request(client, Arrival(0, 8, 2), time.perf_counter())
        if timing.error:
            raise self._refusal(timing.error)
        if not self._extras:
            log.warning("The server does not take ignore_eos, so its replies may end early.")

    def _refusal(self, reason: str) -> InputError:
        shown = self._url.copy_with(userinfo=b"")
        return InputError(
            f"Cannot use the server at {shown}: {reason.rstrip('.')}. "
            "Check --url, --api-key and MODEL."
        )

    async def _replay(self, arrivals: Sequence[Arrival]) -> list[RequestTiming]:
        tasks = []
        async with self._client() as client, asyncio.TaskGroup() as group:
            with bar("Requests", len(arrivals), "") as progress:
                start = time.perf_counter()
                for arrival in arrivals:
                    await asyncio.sleep(start + arrival.seconds - time.perf_counter())
                    tasks.append(group.create_task(self._request(client, arrival, start)))
                    tasks[-1].add_done_callback(lambda _: progress.update())
                return list(await asyncio.gather(*tasks))

    async def _request(
        self, client: httpx.AsyncClient, arrival: Arrival, start: float
    ) -> RequestTiming:
        """Sends one request, and times it. Its prompt is random, so that no cache can help."""
        timing = RequestTiming(
            arrival.seconds, arrival.reply_tokens, prompt_tokens=arrival.prompt_tokens
        )
        body = self._extras | {
            "model": self.model,
            "prompt": " ".join(["", *random.choices(_WORDS, k=arrival.prompt_tokens)]),
            "max_tokens": arrival.reply_tokens,
            "temperature": 1,  # Greedy replies to noise repeat themselves, which flatters a draft.
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        try:
            async with client.stream("POST", "completions", json=body) as response:
                if response.status_code != httpx.codes.OK:
                    text = (await anext(response.aiter_text(), ""))[:200]
                    raise ValueError(f"HTTP {response.status_code} {text}")
                finished = False
                async for line in response.aiter_lines():
                    if line.startswith("data:") and (data := line[5:].strip()) != "[DONE]":
                        finished |= _take_in(json.loads(data), timing, time.perf_counter() - start)
            if not finished:
                raise ValueError("The stream ended before the reply did")
        except (httpx.HTTPError, ValueError, TypeError, AttributeError, RecursionError) as error:
            timing.error, timing.last = _reason(error), time.perf_counter() - start
        return timing


def _take_in(chunk: dict[str, Any], timing: RequestTiming, now: float) -> bool:
    """Says whether the reply ended. Without the server's own count, a chunk counts as a token."""
    if chunk.get("error"):
        raise ValueError(json.dumps(chunk["error"])[:200])
    choice: dict[str, Any] = next(iter(chunk.get("choices") or ()), {})
    if choice.get("text") or choice.get("finish_reason"):
        timing.first, timing.last = now if timing.first is None else timing.first, now
        timing.reply_tokens += bool(choice.get("text"))
    if usage := chunk.get("usage"):
        timing.prompt_tokens = int(usage.get("prompt_tokens", timing.prompt_tokens))
        timing.reply_tokens = int(usage.get("completion_tokens", timing.reply_tokens))
    return bool(choice.get("finish_reason"))


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
