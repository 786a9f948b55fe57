"""A server in this process, whose model writes what a test wants it to."""

import asyncio
import json

import httpx

from outsize.engine import sampler
from outsize.engine.group import EngineGroup
from outsize.runtime.backends import Distribution
from outsize.server.app import build_app
from outsize.server.budget import RequestBudget
from outsize.server.routes import Routes
from outsize.server.served import ServedModels
from outsize.server.worker import ServerWorker

_NEXT_TOKEN = sampler.next_token


def wants(monkeypatch, tokenizer, text):
    """Makes the model write a text, as far as it is allowed to. Gives the prompts that it sees."""
    script, prompts = tokenizer.encode(text, False), []

    def next_token(cpu, choice, row):
        logits, place = row.logits.clone(), len(choice.output.token_ids)
        logits[script[place : place + 1]] += 1000
        if not place:
            prompts.append(tokenizer.decode(choice.tokens))
        return _NEXT_TOKEN(cpu, choice, Distribution(logits, row.logprobs))

    monkeypatch.setattr(sampler, "next_token", next_token)
    return prompts


def post(engine, route, body):
    async def exchange():
        worker, served = ServerWorker(EngineGroup(engine), 16), ServedModels(RequestBudget())
        served.add(engine, "tiny")
        app = build_app(Routes(served, worker), None, ())
        worker.start()
        try:
            async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
                return await client.post(
                    "http://127.0.0.1" + (route if route[0] == "/" else f"/v1/{route}"),
                    content=json.dumps({"seed": 0} | body),
                    headers={"content-type": "application/json"},
                )
        finally:
            worker.stop()

    return asyncio.run(exchange())


def events(response):
    return [json.loads(row[6:]) for row in response.text.split("\n") if row[:7] == "data: {"]
