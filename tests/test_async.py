"""Streams, and `AsyncLLM`."""

import asyncio
import gc
import threading

import pytest
from support import embedders
from support.driving import greedy
from support.requests import HELLO

from outsize import LLM, AsyncLLM, OutsizeError, SamplingParams
from outsize.runtime.runner import Runner

PARAMS = SamplingParams(n=2, seed=3, max_tokens=12, logprobs=1, ignore_eos=True)
ENDLESS = greedy(600, ignore_eos=True)


@pytest.fixture
def llm(tiny_folder):
    with LLM(tiny_folder) as llm:
        yield llm


def joined(deltas, index):
    own = [each for each in deltas if each.index == index]
    assert [each.finished() for each in own] == [False] * (len(own) - 1) + [True]
    scores = [row for each in own for row in each.logprobs]
    return "".join(each.text for each in own), scores, own[-1].cumulative_logprob


def whole(output):
    return output.text, output.logprobs, output.cumulative_logprob


def test_a_stream_adds_up_to_the_whole_reply(llm):
    for prompt, call in ("Why?", llm.generate), (HELLO, llm.chat):
        deltas = list(llm.stream(prompt, PARAMS))
        assert [joined(deltas, n) for n in (0, 1)] == [*map(whole, call(prompt, PARAMS)[0].outputs)]
    with pytest.raises(OutsizeError, match="one conversation"):
        llm.stream([HELLO, HELLO])


def test_streams_take_turns_and_one_that_is_left_ends(llm):
    expected, left = llm.generate("Why?", PARAMS)[0].outputs, llm.stream("Hi", ENDLESS)
    next(left)
    assert llm.generate("Why?", PARAMS)[0].outputs == expected
    assert joined(list(llm.stream("Why?", PARAMS)), 1) == whole(expected[1])
    assert llm._engine.busy
    del left
    llm.generate("Why?", greedy(1))
    assert not llm._engine.busy


def test_concurrent_calls_share_batches_and_give_the_same_bits(llm, tiny_folder, monkeypatch):
    prompts, widths, run = [f"Prompt {n}" for n in range(12)], [], Runner.run
    long = greedy(100, ignore_eos=True, logprobs=0)
    expected = [each.outputs for each in llm.generate(prompts, long) + llm.chat(HELLO, PARAMS)]
    monkeypatch.setattr(Runner, "run", lambda *x: widths.append(len(x[1].segments)) or run(*x))

    async def ask(own):
        calls = [*(own.generate(each, long) for each in prompts), own.chat(HELLO, PARAMS)]
        return [result.outputs for (result,) in await asyncio.gather(*calls)]

    async def stream(own):
        async with own:
            return [each async for each in own.stream(HELLO, PARAMS)]

    assert asyncio.run(ask(own := AsyncLLM(tiny_folder))) == expected
    assert max(widths) >= 8
    assert joined(asyncio.run(stream(own)), 0) == whole(expected[-1][0])  # In another loop.


def test_cancelling_and_closing(tiny_folder):
    async def main():
        own = AsyncLLM(tiny_folder)
        await anext(stream := own.stream("Hi", ENDLESS))
        await stream.aclose()
        with pytest.raises(OutsizeError, match="is empty"):
            await own.generate({"prompt_token_ids": []})
        await own.generate("Hi", greedy(1))
        assert not own._engine.busy
        await anext(stream := own.stream("Hi", ENDLESS))
        own.close()
        for call in (lambda: own.generate("Hi")), (lambda: drain(stream)):
            with pytest.raises(OutsizeError, match="closed"):
                await call()

    async def drain(stream):
        return [each async for each in stream]

    asyncio.run(main())


def test_one_that_is_dropped_stops_its_thread(tiny_folder):
    before = set(threading.enumerate())
    own = AsyncLLM(tiny_folder)
    (thread,) = (x for x in set(threading.enumerate()) - before if x.name == "outsize-engine")
    del own
    gc.collect()
    thread.join(20)
    assert not thread.is_alive()


def test_embeddings_and_scores(tmp_path):
    folder, texts = embedders.save_with_modules(tmp_path / "bert"), ["a b " * n for n in range(150)]

    async def ask():
        async with AsyncLLM(folder) as own:
            return await asyncio.gather(own.embed(texts), own.score("the", texts), own.embed([]))

    with LLM(folder) as llm:
        expected = llm.embed(texts), llm.score("the", texts), []
    for ours, theirs in zip(asyncio.run(ask()), expected, strict=True):
        assert [each.outputs for each in ours] == [each.outputs for each in theirs]
