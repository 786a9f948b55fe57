"""Checks and prepares requests. This never touches the engine's state, so any thread may."""

import itertools
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from numbers import Integral
from pathlib import Path

from outsize.checkpoint.adapters import AdapterFolder
from outsize.engine import sampler
from outsize.engine.constraint import Constraint, Vocabulary
from outsize.engine.outputs import CompletionOutput, RequestOutput
from outsize.engine.params import SamplingParams
from outsize.engine.pooler import PooledInput
from outsize.engine.pooling import Pooling
from outsize.engine.request import Request
from outsize.engine.token_filter import TokenFilter
from outsize.errors import BudgetError, ContextError, InputError
from outsize.memory.adapters import Adapter
from outsize.memory.arena import footprint
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.runner import Runner
from outsize.system.sizes import format_size
from outsize.text.grammar import THINK_OPEN, Grammar, Thinking
from outsize.text.harmony import markers
from outsize.text.image_tokens import PromptImage

MAX_PRIORITY = 100
_OPENING_TOKENS = 8  # The most that a template takes to open reasoning, and perhaps to close it.


class InputProcessor:
    """What turns a prompt's tokens and sampling parameters into an engine's `Request`."""

    def __init__(
        self,
        runner: Runner,
        vocabulary: Vocabulary,
        eos: Collection[int],
        files: ModelFiles,
    ) -> None:
        # It is replaced and never changed, so that any thread may go through it.
        self.adapters: Mapping[str, AdapterFolder] = files.adapters
        self._replacing, self._find_adapter = threading.Lock(), files.find_adapter
        self._own_adapter = files.own_adapter  # For requests that name none.
        self._runner, self.check_generates = runner, files.check_generates
        self._vocabulary, self._eos = vocabulary, eos
        self._think_ids = vocabulary.tokenizer.ids_of([THINK_OPEN])
        self._ids = itertools.count()
        # Takes a prompt's length and its images, and gives the identity of the tower.
        self.check_images: Callable[[int, Sequence[PromptImage]], bytes] | None = None

    def add_adapter(self, name: str, path: Path | AdapterFolder) -> None:
        """Makes that the adapter of this name, for the requests that follow."""
        folder = self._find_adapter(path) if isinstance(path, Path) else path
        self._check_room(name, folder.size)
        with self._replacing:
            self.adapters = {**self.adapters, name: folder}

    def remove_adapter(self, name: str) -> None:
        """Requests that have it already carry on."""
        with self._replacing:
            self.adapters = {own: each for own, each in self.adapters.items() if own != name}

    def prepare(
        self,
        tokens: Sequence[int],
        params: SamplingParams,
        text: str | None = None,
        *,
        adapter: str | None = None,
        priority: int = 0,
        thinking: Thinking = Thinking.NEVER,
        grammar: Grammar | None = None,
        shown_tokens: Collection[int] = (),
        images: Sequence[PromptImage] = (),
        pooling: Pooling | None = None,
    ) -> Request:
        """Makes a request. A `grammar` replaces the one that `params` asks for."""
        if not pooling:
            self.check_generates()
        params, vocabulary = sampler.with_seed(params), self._vocabulary
        result = self._result(tokens, text, params)
        self._check_ids("logit_bias", params.logit_bias or ())
        self._check_ids("allowed_token_ids", params.allowed_token_ids or ())
        if abs(priority) > MAX_PRIORITY:
            raise InputError(f"priority must be from -{MAX_PRIORITY} to {MAX_PRIORITY}.")
        folder, chosen = self._adapter(adapter)
        if folder and adapter is not None and not params.ignore_eos:
            # Tuning may have taught it another end.
            ends = [end for end in folder.eos_token_ids if end not in self._eos]
            params.stop_token_ids = [*(params.stop_token_ids or ()), *ends]
        if grammar is None and params.structured_outputs:
            grammar = params.structured_outputs.as_grammar()
        if thinking.has_channels:  # Without them, headers would run into the text.
            shown_tokens = vocabulary.tokenizer.ids_of(markers.WITHIN_REPLY)
        tower_identity = b""
        if images:
            assert self.check_images
            tower_identity = self.check_images(len(tokens), images)
        token_filter = None
        if params.min_tokens or params.bad_words or params.allowed_token_ids:
            token_filter = TokenFilter(params, vocabulary.tokenizer, vocabulary.size, self._eos)
        return Request(
            result,
            params,
            sampler.make_rule(params),
            self._max_tokens(tokens, params),
            time.monotonic(),
            priority,
            chosen,
            self._runner.identity + (chosen.digest if chosen else b""),
            Constraint.of(vocabulary, grammar, thinking, params.thinking_token_budget),
            shown_tokens,
            token_filter=token_filter,
            history_length=self._history_length(result.prompt_token_ids),
            thinking=thinking,
            images=images,
            tower_identity=tower_identity,
            pooling=pooling,
        )

    def prepare_like(
        self, first: Request, tokens: Sequence[int], text: str | None, seed: int | None = None
    ) -> Request:
        """Another prompt of the same group. It shares all that was compiled for the first."""
        params, rule = first.params, first.rule
        if seed is not None:
            params = copy(params)
            params.seed = seed
            rule = sampler.make_rule(params)
        result = self._result(tokens, text, params)
        return replace(
            first,
            result=result,
            params=params,
            rule=rule,
            max_tokens=self._max_tokens(tokens, params),
            arrival=time.monotonic(),
            history_length=self._history_length(result.prompt_token_ids),
        )

    def prepare_pooled(
        self, inputs: Iterable[PooledInput], adapter: str | None = None, priority: int = 0
    ) -> Iterator[Request]:
        """The requests of one call for embeddings or scores."""
        first, params = None, SamplingParams(max_tokens=0, seed=0)
        for tokens, pooling in inputs:
            if first is None:
                first = self.prepare(
                    tokens, params, adapter=adapter, priority=priority, pooling=pooling
                )
                yield first
            else:
                (request := self.prepare_like(first, tokens, None)).pooling = pooling
                yield request

    def _result(
        self, tokens: Sequence[int], text: str | None, params: SamplingParams
    ) -> RequestOutput:
        self._check_length(len(tokens), params)
        self._check_ids("The prompt", tokens)
        known: dict[int, int] = {}  # An int takes four times the memory of its place in a list.
        prompt = [known.setdefault(token, int(token)) for token in tokens]
        outputs = [CompletionOutput(index) for index in range(params.n)]
        result = RequestOutput(str(next(self._ids)), text, prompt, outputs)
        if params.prompt_logprobs is not None:
            result.prompt_logprobs = [None]
        return result

    def _max_tokens(self, tokens: Sequence[int], params: SamplingParams) -> int:
        room = self._runner.plan.max_model_len - len(tokens)
        return room if params.max_tokens is None else min(room, params.max_tokens)

    def _history_length(self, prompt: list[int]) -> int | None:
        """Templates drop a reply's reasoning from later turns, and its opening with it."""
        ending = range(len(prompt))[-_OPENING_TOKENS:]
        return next((place for place in ending if prompt[place] in self._think_ids), None)

    def _adapter(self, name: str | None) -> tuple[AdapterFolder | None, Adapter | None]:
        folder = self._own_adapter if name is None else self.adapters.get(name)
        if name is not None and not folder:
            raise InputError(f"There is no adapter named {name!r}. Give it in `lora`.")
        if adapter := folder.current() if folder else None:
            self._check_room(name or "The adapter", adapter.size)
        return folder, adapter

    def _check_room(self, name: str, size: int) -> None:
        if footprint(size) > (room := self._runner.store.adapters.limit):
            raise BudgetError(
                f"{name} has outgrown the room planned for adapters: it takes "
                f"{format_size(footprint(size))} of {format_size(room)}. Start afresh."
            )

    def _check_length(self, length: int, params: SamplingParams) -> None:
        context = self._runner.plan.max_model_len
        if length == 0:
            raise InputError("The prompt is empty. It needs at least one token.")
        if length + (params.max_tokens != 0) > context:
            wider = ", or raise --max-model-len and --ram" * (context < self._runner.model.context)
            raise ContextError(
                f"The prompt has {length} tokens, but the context holds {context}, reply "
                f"included. Shorten the prompt{wider}.",
                *(length, context),
            )

    def _check_ids(self, name: str, ids: Collection[int]) -> None:
        size = self._vocabulary.size
        for token in ids:
            if not isinstance(token, int | Integral) or not 0 <= int(token) < size:
                raise InputError(
                    f"{name} has {repr(token)[:40]}, but token ids run from 0 to {size - 1}."
                )
