"""The real `tinker` SDK against `serve --train-dir`: two loops, and clients that share passes."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import tinker
from tinker import types

from benchmarks import setting
from benchmarks.server import Server

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIENTS = 4
ADAM = types.AdamParams(learning_rate=2e-4)
ANIMALS = ["cat", "dog", "horse", "whale"]
ON_ATTENTION = {"rank": 16, "train_mlp": False, "train_unembed": False}
Connect = Callable[[], tinker.ServiceClient]  # Each is a session, whose adapters go when it ends.


@contextmanager
def serving(model: str, work: os.PathLike[str], *options: object) -> Iterator[Connect]:
    with (
        tempfile.TemporaryDirectory(dir=work) as folder,
        Server(model, "--train-dir", folder, "--no-request-log", *options) as server,
    ):
        print(server.log, end="")
        yield partial(tinker.ServiceClient, base_url=server.url, api_key="tml-local")


def datum(tokens: list[int], **inputs: list[float]) -> types.Datum:
    return types.Datum(
        types.ModelInput.from_ints(tokens[:-1]), {"target_tokens": tokens[1:]} | inputs
    )


def supervised(tokens: list[int]) -> types.Datum:
    return datum(tokens, weights=[1.0] * (len(tokens) - 1))


def loops(service: tinker.ServiceClient, steps: int) -> None:
    client = service.create_lora_training_client(SMALL, rank=8, seed=0).result()
    tokenizer, losses = client.get_tokenizer(), []
    data = [supervised(tokenizer.encode(f"The {x} keeps its keys in a teapot.")) for x in ANIMALS]
    for _ in range(steps):
        result = client.forward_backward(data, "cross_entropy")
        client.optim_step(ADAM).result()
        losses.append(result.result().metrics["loss:sum"])
    print(f"Supervised: the loss went from {losses[0]:.1f} to {losses[-1]:.1f}")

    client = service.create_lora_training_client(SMALL, rank=8, seed=0).result()
    prompt, rewards, gap = tokenizer.encode("The best thing about it is"), [], 0.0
    for step in range(steps):
        sampler = client.save_weights_and_get_sampling_client().result()
        params = types.SamplingParams(max_tokens=8, seed=step, stop=[])
        group = sampler.sample(types.ModelInput.from_ints(prompt), 16, params).result().sequences
        scores = np.array([tokenizer.decode(each.tokens).count("e") for each in group], float)
        before = [0.0] * (len(prompt) - 1)
        data = [
            datum(prompt + x.tokens, logprobs=before + x.logprobs, advantages=before + [gain] * 8)
            for x, gain in zip(group, scores - scores.mean(), strict=True)
        ]
        outputs = client.forward_backward(data, "importance_sampling").result().loss_fn_outputs
        client.optim_step(ADAM)
        trained = [each["logprobs"].tolist()[len(before) :] for each in outputs]
        gap = max(gap, np.abs(np.subtract(trained, [each.logprobs for each in group])).max())
        rewards.append(scores.mean())
    print(f"RL: the reward went from {rewards[0]:.1f} to {rewards[-1]:.1f}")
    print(f"Sampler and trainer differ by {gap}: {setting.verdict(gap == 0)}")


def sharing(connect: Connect, model: str, tokens: int, steps: int) -> None:
    def train(client: tinker.TrainingClient, seed: int) -> list[list[float]]:
        random, found = np.random.default_rng(seed), []
        for _ in range(steps):
            data = [supervised(random.integers(10, 10_000, tokens + 1).tolist())]
            result = client.forward_backward(data, "cross_entropy")
            client.optim_step(ADAM).result()
            found.append(result.result().loss_fn_outputs[0]["logprobs"].tolist())
        return found

    def timed(at_once: int) -> tuple[float, list[list[list[float]]]]:
        with connect() as service, ThreadPoolExecutor(at_once) as threads:
            create = partial(service.create_lora_training_client, model, **ON_ATTENTION)
            clients = [create(seed=seed).result() for seed in range(CLIENTS)]
            started = time.perf_counter()
            found = list(threads.map(train, clients, range(CLIENTS)))
            return time.perf_counter() - started, found

    (turns, alone), (shared, together) = timed(1), timed(CLIENTS)
    print(
        f"{CLIENTS} clients, {steps} steps of {tokens} tokens each: {turns:.1f} s in turn, "
        f"{shared:.1f} s together, which is {shared / turns:.0%}: "
        f"{setting.verdict(shared <= turns / 2)}"
    )
    print(f"Each has the same bits as alone: {setting.verdict(alone == together)}")


def main() -> None:
    parser = setting.parser(__doc__)
    parser.add_argument("--ram", default="2.5GiB", help="less than the model takes")
    parser.add_argument("--train-memory", default="1.5GiB")
    parser.add_argument("--tokens", type=int, nargs="+", default=[8, 32, 128], help="in each step")
    parser.add_argument("--steps", type=int, default=2)
    given = parser.parse_args()
    os.environ["TINKER_TELEMETRY"] = "0"
    given.work.mkdir(parents=True, exist_ok=True)
    setting.print_machine()
    with serving(SMALL, given.work) as connect, connect() as service:
        loops(service, steps=12)
    sizes = "--ram", given.ram, "--train-memory", given.train_memory, "--train-max-length", 512
    with serving(given.model, given.work, *sizes) as connect:
        for tokens in given.tokens:
            sharing(connect, given.model, tokens, given.steps)


if __name__ == "__main__":
    main()
