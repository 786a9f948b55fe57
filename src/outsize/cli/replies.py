"""The work of `outsize run` and `outsize chat`: reading prompts, and streaming replies."""

import sys
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from outsize.cli.printing import notice, write_reply
from outsize.engine.engine import Engine
from outsize.engine.params import SamplingParams
from outsize.errors import InputError
from outsize.reporting.progress import bar
from outsize.reporting.terminal import harmless
from outsize.runtime.options import Options
from outsize.system.files import decode_text
from outsize.system.sizes import MIB, format_size
from outsize.text.chat import Prompt
from outsize.text.grammar import Thinking
from outsize.text.harmony.parts import HarmonyParser
from outsize.text.image_parts import MessageImages
from outsize.text.parts import MarkerParser, Part

MAX_PROMPT_BYTES = 16 * MIB


def answer(
    model: str,
    options: Options,
    sampling: dict[str, Any],
    system: str | None,
    text: str,
    raw: bool,
    paths: Sequence[Path] = (),
) -> None:
    text = _read_standard_input(raw) if text == "-" else text
    images = MessageImages(local=True)
    for path in paths[::-1]:  # A wrong name should not wait for the model.
        images[mark := images.add(path)].check()
        text = mark + text
    with closing(_open(model, options, bool(images))) as engine:
        if bare := not (raw or images) and system is None and not engine.template:
            notice("This model has no chat template, so it continues the text.")
        if raw or bare:
            prompt = Prompt(text, engine.tokenizer.encode(text), Thinking.NEVER)
        else:
            messages = [*_opening(system), {"role": "user", "content": text}]
            prompt = engine.template.prompt(messages, images)
        _reply(engine, prompt, sampling)


def converse(model: str, options: Options, sampling: dict[str, Any], system: str | None) -> None:
    with closing(_open(model, options)) as engine:
        messages, images, shown = _opening(system), MessageImages(local=True), ""
        engine.template.prompt([*messages, {"role": "user", "content": "Hello"}])  # Fail early.
        while (line := _read_turn()) not in (None, "/exit"):
            if line == "/clear":
                messages, images, shown = _opening(system), MessageImages(local=True), ""
            elif engine.images and line.startswith("/image "):
                try:
                    shown += images.add(line.removeprefix("/image ").strip(" '\""))
                except InputError as error:
                    notice(f"Error: {error}")
            elif line:
                asked, shown = [*messages, {"role": "user", "content": shown + line}], ""
                try:
                    reply = _reply(engine, engine.template.prompt(asked, images), sampling)
                    messages = [*asked, {"role": "assistant", "content": reply}]
                except InputError as error:
                    notice(f"Error: {error} /clear starts a new conversation.")
                except KeyboardInterrupt:
                    notice("\nStopped. That turn is forgotten.")


def _open(model: str, options: Options, images: bool = False) -> Engine:
    engine = Engine.open(model, options, warm=False, needs_images=images)
    engine.planner.files.check_generates()
    plan = engine.runner.plan
    place, way = ("on the GPU", "cross the bus") if plan.gpu else ("in memory", "stream from disk")
    cpu, others = plan.cpu, []
    if cpu and cpu.names:
        others.append(f"the CPU multiplies {format_size(cpu.weights)}")
    if plan.streamed:
        way += " or are multiplied by the CPU" * bool(cpu and cpu.shared)
        others.append(f"{format_size(plan.streamed)} {way}")
    if others and options.ranks.size == 1:
        notice(
            f"{format_size(plan.pinned)} of the weights stay {place}, and {' and '.join(others)}."
        )
    return engine


def _opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _read_standard_input(raw: bool) -> str:
    data = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
    if len(data) > MAX_PROMPT_BYTES:
        raise InputError(f"The prompt is over the limit of {format_size(MAX_PROMPT_BYTES)}.")
    try:
        text = decode_text(data).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise InputError("Standard input is not UTF-8 text. Convert it to UTF-8.") from error
    return text.removesuffix("\n") if raw else text.rstrip("\n")


def _read_turn() -> str | None:
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 - importing it gives `input` editing and history
    try:
        return input("> " if interactive else "").removeprefix("\ufeff").strip()
    except EOFError:
        return None
    except UnicodeDecodeError as error:
        raise InputError("Standard input is not UTF-8 text. Convert it to UTF-8.") from error


def _params(engine: Engine, given: dict[str, Any]) -> SamplingParams:
    """Greedy, unless the model or the user asks for sampling."""
    values = {"max_tokens": None, **engine.defaults.sampling, **given}
    if not (engine.defaults.samples or given.keys() & {"temperature", "top_k", "top_p", "min_p"}):
        values["temperature"] = 0
    return SamplingParams(**values)


class _Display:
    """The writer of a reply as it comes. Where its parts have headers, reasoning goes aside."""

    def __init__(self, thinking: Thinking) -> None:
        self.answer = ""
        kind = HarmonyParser if thinking.has_channels else MarkerParser
        has_headers = thinking.has_channels or thinking.markers.framed
        self._parser = kind(thinking, None) if has_headers else None
        self._reasoning = False

    def add(self, text: str, last: bool = False) -> None:
        for part in self._parser.add(text, last) if self._parser else [Part("text", text)]:
            if part.kind == "reasoning":
                self._aside("Thinking: " * (not self._reasoning) + part.text)
                self._reasoning = True
            else:
                self._end_reasoning()
                write_reply(part.text)
                self.answer += part.text
        if last:
            self._end_reasoning()
            write_reply("\n")

    def _end_reasoning(self) -> None:
        if self._reasoning:
            self._aside("\n\n")
        self._reasoning = False

    def _aside(self, text: str) -> None:
        print(harmless(text), end="", file=sys.stderr, flush=True)


def _reply(engine: Engine, prompt: Prompt, sampling: dict[str, Any]) -> str:
    """Streams a reply to standard output, and its speed to standard error."""
    tokens, display = prompt.tokens, _Display(prompt.thinking)
    params = _params(engine, sampling)
    request = engine.submit(tokens, params, thinking=prompt.thinking, images=prompt.images)
    (output,) = request.result.outputs
    started = time.perf_counter()
    try:
        with bar("Reading the prompt", len(tokens), " tokens") as progress:
            while not (updates := engine.step()):
                progress.update(sum(s.computed for s in engine.scheduler.running) - progress.n)
        prefilled = time.perf_counter()
        while updates:
            display.add("".join(update.text for update in updates))
            updates = engine.step()
    finally:
        engine.cancel(request)
    display.add("", last=True)
    if request.error:
        raise request.error
    read, made = len(tokens) - request.result.num_cached_tokens, len(output.token_ids)
    report = f"Prompt: {read} tokens at {read / (prefilled - started):.1f} tokens/s. Reply: {made}"
    rate = (made - 1) / (time.perf_counter() - prefilled)
    report += f" tokens at {rate:.2f} tokens/s." if made > 1 else " token."
    if output.finish_reason == "length":
        limit = "--max-tokens" if made == sampling.get("max_tokens") else "the end of the context"
        report += f" It was cut off by {limit}."
    notice(report)
    return display.answer
