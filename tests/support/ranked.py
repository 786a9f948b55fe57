"""Runs a function on several ranks. They are real processes, forked from one that has done the
imports."""

import multiprocessing
import operator
import os
import random
import signal
import socket
import time
import traceback
from collections import Counter
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoConfig

import outsize
from outsize.cli.app import main
from outsize.engine.engine import Engine
from outsize.engine.overlapping import PipelineStepper
from outsize.gpu import cuda
from outsize.ops import expert_parallel, tensor_parallel
from outsize.ops.batch import InputEmbeddings
from outsize.ops.expert_parallel import ExpertParallel
from outsize.planning import gpu
from outsize.planning.probe import BusRate, ComputeRates, DriveRate
from outsize.planning.profile import HardwareProfile
from outsize.ranks.group import Ranks
from outsize.reinforcement import api  # noqa: F401 - so that no rank has to import it
from outsize.runtime import accelerator
from outsize.runtime.options import Options
from outsize.runtime.parallel.opening import lead_or_follow
from outsize.server import serving  # noqa: F401
from outsize.training.trainer import Trainer
from support import jumbling, scaling, tiny
from support.driving import greedy
from support.simulator import Simulator

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__])
PATIENCE = 60
AutoConfig.for_model("llama"), tiny.tokenizer()  # They import much more on first use.


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return unused.getsockname()[1]


class Rank:
    def __init__(self, environment, work, arguments, output):
        self._results, theirs = _CONTEXT.Pipe(duplex=False)
        self.process = _CONTEXT.Process(
            target=_live, args=(environment, work, arguments, theirs, output)
        )
        paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(paths)):
            self.process.start()
        theirs.close()

    def result(self):
        """What it returned or raised, or None if it died."""
        assert self._results.poll(PATIENCE), "a rank hangs"
        try:
            return self._results.recv()
        except EOFError:
            return None

    def signal(self, number):
        os.kill(self.process.pid, number)


@contextmanager
def launched(work, *each, folder=None, **variables):
    """`each` has a rank's arguments. With a `folder`, its output goes to N.txt there."""
    size, ranks = len(each), []
    shared = os.environ | variables | {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"MASTER_PORT": free_port(), "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    try:
        for rank, arguments in enumerate(each):
            own = {k: str(v) for k, v in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            ranks.append(Rank(own, work, arguments, folder and folder / f"{rank}.txt"))
        yield ranks
    finally:
        for rank in ranks:
            rank.process.kill()
            rank.process.join()


def outcomes(work, *each, **options):
    with launched(work, *each, **options) as ranks:
        return [rank.result() for rank in ranks]


def succeed(work, *each, **options):
    """Gives rank 0's result."""
    return all_succeed(work, *each, **options)[0]


def all_succeed(work, *each, **options):
    results = outcomes(work, *each, **options)
    assert not (faults := [r for r in results if isinstance(r, BaseException)]), "\n".join(
        note for fault in faults for note in fault.__notes__
    )
    return results


def _live(environment, work, arguments, results, output):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    for descriptor in (1, 2) if output else ():
        os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    patch = pytest.MonkeyPatch()
    for change in scaling.shrink, scaling.fix_rates, scaling.draft_eagerly:
        change(patch)
    patch.setattr(tensor_parallel, "CHUNK_TOKENS", 5)
    patch.setattr(expert_parallel, "CHUNK_ROWS", 5)
    patch.setattr(HardwareProfile, "drive", lambda *_: DriveRate(1e9, 4096, 1))
    patch.setattr(HardwareProfile, "bus", lambda *_: BusRate(1e10))
    patch.setattr(HardwareProfile, "compute", lambda *_: ComputeRates(3e10, 2e11, 1))
    patch.setattr(cuda, "open_device", Simulator)
    for name in "cases", "gradient_cases", "model_cases":
        patch.setattr(accelerator, name, lambda *_: [])
    for name in "VRAM_RESERVE_BYTES", "RAM_RESERVE_BYTES":
        patch.setattr(gpu, name, 0)
    try:
        results.send(work(*arguments))
    except BaseException as error:
        error.add_note(traceback.format_exc())
        results.send(error)


def generate(folder, options, requests, seed=0):
    """Gives the outcomes, and counts of what happened on the way."""
    found, seen = [], Counter()

    def lead(joined):
        with closing(Engine.open(str(folder), joined)) as engine:
            if isinstance(own := engine._stepper, PipelineStepper):
                launch = own._launch
                own._launch = lambda work: (launch(work), seen.update([len(own._flights)]))
            found.extend(jumbling.jumbled(engine, requests, random.Random(seed), seen))
            store = engine.runner.store
            seen["streamed"] = store.weights.streamed_bytes + store.experts.misses
            seen["speculated"] = engine.speculator.draft_tokens.total()
            device = getattr(engine.runner._backend, "device", None)
            seen["direct"] = device.exchanges if device else 0
            seen["weights"] = engine.runner.plan.weights
            seen["preempted"] = engine.scheduler.preemptions

    lead_or_follow(str(folder), Options.parse(**options), lead)
    return found, seen


def complete(folder, options, adapters, params, counts_cached=False, embeddings=None):
    """A prompt under each adapter, all at once. Any `embeddings` start at its sixth token."""
    found = []

    def lead(joined):
        with closing(Engine.open(str(folder), joined)) as engine:
            prompts = ([place + 3] * 20 for place in range(len(adapters)))
            pairs = zip(prompts, adapters, strict=True)
            requests = [
                engine.input_processor.prepare(x, params, adapter=name) for x, name in pairs
            ]
            for request in requests:
                if embeddings is not None:
                    request.embeddings = [InputEmbeddings(5, torch.from_numpy(embeddings), b"")]
                engine.add(request)
            while engine.busy:
                engine.step()
            found.extend(
                each.result if counts_cached else jumbling.outcome(each) for each in requests
            )

    lead_or_follow(str(folder), Options.parse(**options), lead)
    return found


def restoring(folder, options):
    """A prompt comes back from disk while another's step is under way."""
    found = []

    def lead(joined):
        with closing(Engine.open(str(folder), joined)) as engine:
            for prompts in [[3] * 40], [[4] * 5, [5] * 5, [3] * 40]:
                engine._stepper.reset()  # So that only the disk has the prompt.
                requests = []
                for prompt in prompts:
                    requests.append(engine.submit(prompt, greedy(20, ignore_eos=True)))
                    engine.step(), engine.step()
                while engine.busy:
                    engine.step()
                found.append(requests[-1].result)

    lead_or_follow(str(folder), Options.parse(**options), lead)
    return found


def learn(verb, arguments, options, fault=None):
    """A `fault` is a signal that this rank gets, and the update that it comes before."""
    divide = Trainer.divide

    def dividing(trainer, examples):
        if fault and trainer.updates == fault[1]:
            trainer.memory.files.await_checkpoint()
            signal.raise_signal(fault[0])
        return divide(trainer, examples)

    with mock.patch.object(Trainer, "divide", dividing):
        return getattr(outsize, verb)(*arguments, **options)


def metered(work, *arguments):
    """Also gives the bytes of tensors that this rank sent by gloo, and that left its GPU."""
    seen, send, send_object, devices = Counter(), Ranks.send, Ranks.send_object, []

    def sending(ranks, x, peer):
        seen["gloo"] += x.nbytes
        return send(ranks, x, peer)

    def sending_object(ranks, value, peer):
        with mock.patch.object(Ranks, "send", send):
            return send_object(ranks, value, peer)

    def opening():
        devices.append(Simulator(seed=int(os.environ["RANK"])))
        return devices[-1]

    def stepping(trainer, *given):
        seen["trained"] = sum(slab.size for slab in trainer.layout.owners)
        return step(trainer, *given)

    step, Trainer.step = Trainer.step, stepping
    Ranks.send, Ranks.send_object, cuda.open_device = sending, sending_object, opening
    result = work(*arguments)
    for device in devices:
        seen.update(downloaded=device.downloaded, exchanges=device.exchanges)
    return result, seen


def holding_back(folder, work, *arguments):
    """Rank 1 takes no part in a layer until rank 0 has run experts of its own, so a rank 0 that
    waited for a transfer first would wait in vain. Also gives the order of this rank's work."""
    leads, events, numbers = os.environ["RANK"] == "0", [], count()
    run_requested, exchange = expert_parallel.run_requested, Ranks.exchange

    def holding(method):
        def held(experts, ops, *given):
            if not ops.is_dry:
                events.append("layer")
                running.sign, deadline = folder / f"layer {next(numbers)}", time.monotonic() + 20
                while not (leads or running.sign.exists()):
                    assert time.monotonic() < deadline, "rank 0 waits before it runs its experts"
                    time.sleep(0.002)
            return method(experts, ops, *given)

        return held

    def running(ops, *given):
        events.append("run")
        grouped = run_requested(ops, *given)
        if leads:  # On a GPU, once the kernels have really run.
            later = ops.compute.device.present.add if ops.compute.on_gpu else operator.call
            later(running.sign.touch)
        return grouped

    def exchanging(ranks, sends, receives):
        events.extend(["send"] * bool(sends))
        complete = exchange(ranks, sends, receives)
        return lambda: (events.append("wait"), complete())

    expert_parallel.run_requested, Ranks.exchange = running, exchanging
    expert_parallel.SOCKET_BYTES = 0  # A tiny model's rows would all count as few.
    for name in "run_everywhere", "run_for_leader", "answer":
        setattr(ExpertParallel, name, holding(getattr(ExpertParallel, name)))
    return work(*arguments), " ".join(events)


def command(*arguments):
    with (
        mock.patch("sys.argv", ["outsize", *map(str, arguments)]),
        pytest.raises(SystemExit) as end,
    ):
        main()
    return end.value.code
