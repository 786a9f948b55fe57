"""Continuous batching: requests join and leave between steps, and never affect each other."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import NamedTuple

from torch import Tensor

from outsize.engine import sampler
from outsize.engine.defaults import GenerationDefaults
from outsize.engine.outputs import CompletionOutput, RequestOutput
from outsize.engine.params import SamplingParams
from outsize.engine.prefix_cache import PrefixCache
from outsize.engine.request import Choice, Request
from outsize.engine.scheduler import Scheduler, Work
from outsize.errors import DamagedError, InputError, ModelError
from outsize.ops.batch import Batch, Segment
from outsize.runtime.loader import Loader
from outsize.runtime.options import Options
from outsize.runtime.runner import Runner
from outsize.text.reply import ReplyText
from outsize.text.tokenizer import Tokenizer

# When weights stream anyway, idle KV pages may take this share of the Store's room from them.
IDLE_SHARE = 1 / 16


class Update(NamedTuple):
    """A choice gained a token, or ended. `text` is what its text grew by."""

    request: Request
    output: CompletionOutput
    text: str


class Engine:
    """Not thread-safe."""

    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer,
        defaults: GenerationDefaults,
        on_damage: Callable[[DamagedError], DamagedError],
    ) -> None:
        self.runner = runner
        self.tokenizer = tokenizer
        self.defaults = defaults
        self.scheduler = Scheduler(PrefixCache(runner.store.kv), runner.plan.step_tokens)
        self._on_damage = on_damage
        self._ids = itertools.count()

    @classmethod
    def open(cls, model: str, options: Options) -> "Engine":
        loader = Loader(model, options)
        # Loaded first, so that the planner measures the memory that it takes.
        tokenizer = Tokenizer(loader.source.folder, loader.source.side_files())
        eos = loader.config.get("eos_token_id"), tokenizer.eos_token_id
        defaults = GenerationDefaults.read(loader.source.folder, *eos)
        return cls(loader.open(), tokenizer, defaults, loader.damaged)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def submit(
        self, tokens: Sequence[int], params: SamplingParams, text: str | None = None
    ) -> Request:
        params = replace(params)  # Checks it again, in case a field was set since.
        self._check(tokens, params)
        prompt = [int(token) for token in tokens]
        outputs = [CompletionOutput(index) for index in range(params.n)]
        result = RequestOutput(str(next(self._ids)), text, prompt, outputs)
        if params.prompt_logprobs is not None:
            result.prompt_logprobs = [None]
        room = self.runner.plan.max_model_len - len(prompt)
        max_tokens = room if params.max_tokens is None else min(room, params.max_tokens)
        request = Request(result, params, sampler.make_rule(params), max_tokens)
        preceding = b"".join(map(self.tokenizer.token_bytes, prompt[-3:]))
        for output in outputs:
            output.logprobs = None if params.logprobs is None else []
            reply = ReplyText(params.stops, params.include_stop_str_in_output, preceding)
            self.scheduler.waiting.append(Choice(request, output, reply, list(prompt)))
        return request

    def cancel(self, *requests: Request) -> None:
        """Frees their memory at once."""
        for request in requests:
            for output in request.result.outputs:
                output.finish_reason = output.finish_reason or "abort"
        self.scheduler.drop_finished(also_waiting=True)

    def step(self) -> list[Update]:
        """Runs one batch. If it raises, even for Ctrl-C, every request is aborted."""
        try:
            return self._step(self.scheduler.schedule()) if self.busy else []
        except BaseException as error:
            self._abort_all()
            if isinstance(error, DamagedError):
                raise self._on_damage(error) from error
            raise

    def close(self) -> None:
        self._abort_all()
        self.runner.close()

    def _check(self, tokens: Sequence[int], params: SamplingParams) -> None:
        context, vocabulary = self.runner.plan.max_model_len, self.runner.model.vocab_size
        if len(tokens) == 0:
            raise InputError("The prompt is empty. It needs at least one token.")
        if len(tokens) + (params.max_tokens != 0) > context:
            wider = ", or raise --max-model-len and --ram" * (context < self.runner.model.context)
            raise InputError(
                f"The prompt has {len(tokens)} tokens, but the context holds {context}, reply "
                f"included. Shorten the prompt{wider}."
            )
        for name, ids in ("The prompt", tokens), ("logit_bias", params.logit_bias or ()):
            for token in ids:
                if not isinstance(token, Integral) or not 0 <= int(token) < vocabulary:
                    raise InputError(
                        f"{name} has {token!r}, but token ids run from 0 to {vocabulary - 1}."
                    )

    def _step(self, work: list[Work]) -> list[Update]:
        segments, wanted, rows, first_row = [], [], [], 0
        for choice, start, end in work:
            segments.append(Segment(choice.tokens[start:end], start, choice.pages))
            unscored = choice.unscored
            positions = [*range(max(start, unscored.start), min(end, unscored.stop))]
            if end == len(choice.tokens) and choice.request.max_tokens:
                positions.append(end - 1)
            wanted += [(choice, position) for position in positions]
            rows += [first_row + position - start for position in positions]
            first_row += end - start
        self._trim_idle_pages(self.runner.workspace_bytes(first_row, len(rows)))

        updates = []
        results = self.runner.run(Batch(segments), rows)
        for (choice, position), (logits, logprobs) in zip(wanted, results, strict=True):
            if choice.output.finished():
                continue
            if math.isnan(logprobs[0]):
                updates += self._fail(choice.request)
            elif position < len(choice.tokens) - 1:
                self._score_prompt(choice, choice.tokens[position + 1], logprobs)
            else:
                updates.append(self._extend(choice, logits, logprobs))
        for choice, _, end in work:
            choice.computed = end
            if end == len(choice.tokens) and not choice.output.finished():  # It only scores.
                choice.output.finish_reason = "length"
                updates.append(Update(choice.request, choice.output, ""))
        self.scheduler.drop_finished()
        return updates

    def _score_prompt(self, choice: Choice, token: int, logprobs: Tensor) -> None:
        known, count = choice.request.result.prompt_logprobs, choice.request.params.prompt_logprobs
        assert known is not None
        known.append(sampler.scores(self.tokenizer, logprobs, token, count or 0))

    def _extend(self, choice: Choice, logits: Tensor, logprobs: Tensor) -> Update:
        params, output, reply = choice.request.params, choice.output, choice.reply
        token = sampler.next_token(self.runner.cpu, choice, logits)
        choice.tokens.append(token)
        output.token_ids.append(token)
        output.cumulative_logprob += float(logprobs[token])
        if output.logprobs is not None:
            output.logprobs.append(
                sampler.scores(self.tokenizer, logprobs, token, params.logprobs or 0)
            )

        is_eos = token in self.defaults.eos_token_ids and not params.ignore_eos
        is_stop = is_eos or token in (params.stop_token_ids or ())
        hidden = is_stop and not params.include_stop_str_in_output
        hidden = hidden or (params.skip_special_tokens and self.tokenizer.is_special(token))
        text = "" if hidden else reply.add(self.tokenizer.token_bytes(token))
        if is_stop or reply.stopped_by:
            output.finish_reason = "stop"
            output.stop_reason = reply.stopped_by or (None if is_eos else token)
        elif len(output.token_ids) == choice.request.max_tokens:
            output.finish_reason = "length"
        if output.finished():
            text += reply.finish()
        output.text += text
        return Update(choice.request, output, text)

    def _fail(self, request: Request) -> list[Update]:
        request.error = ModelError("The model's logits are not finite. Check its weights for NaNs.")
        unfinished = [output for output in request.result.outputs if not output.finished()]
        self.cancel(request)
        return [Update(request, output, "") for output in unfinished]

    def _trim_idle_pages(self, workspace_bytes: int) -> None:
        """Idle pages never push out a model that would otherwise fit."""
        cache, store = self.scheduler.cache, self.runner.store
        while cache.idle_bytes and (shortfall := store.shortfall(workspace_bytes)) > 0:
            if shortfall > cache.idle_bytes <= IDLE_SHARE * store.capacity:
                break
            cache.evict()

    def _abort_all(self) -> None:
        """Forgets the prefix cache too, since it may name pages that were never filled."""
        for choice in (*self.scheduler.running, *self.scheduler.waiting):
            choice.output.finish_reason = choice.output.finish_reason or "abort"
        self.runner.store.kv.free_all()
        self.scheduler = Scheduler(PrefixCache(self.runner.store.kv), self.scheduler.step_tokens)
