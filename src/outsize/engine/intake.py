"""Checks and prepares requests. This never touches the engine's state, so any one thread may."""

import itertools
import time
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral

from outsize.checkpoint.adapters import AdapterFolder
from outsize.engine import sampler
from outsize.engine.constraint import Constraint, Vocabulary
from outsize.engine.outputs import CompletionOutput, RequestOutput
from outsize.engine.params import SamplingParams
from outsize.engine.request import Request
from outsize.errors import BudgetError, ContextError, InputError
from outsize.memory.adapters import Adapter
from outsize.memory.arena import footprint
from outsize.runtime.runner import Runner
from outsize.text.grammar import Grammar, Thinking
from outsize.text.harmony import markers

MAX_PRIORITY = 100


class Intake:
    def __init__(
        self,
        runner: Runner,
        vocabulary: Vocabulary,
        adapters: Mapping[str, AdapterFolder],
        own_adapter: AdapterFolder | None,
    ) -> None:
        self.adapters = adapters
        self._own_adapter = own_adapter  # For requests that name none.
        self._runner = runner
        self._vocabulary = vocabulary
        self._ids = itertools.count()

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
    ) -> Request:
        """A `grammar` replaces the one that `params` asks for."""
        params = sampler.with_seed(params)
        self._check(tokens, params)
        if abs(priority) > MAX_PRIORITY:
            raise InputError(f"priority must be from -{MAX_PRIORITY} to {MAX_PRIORITY}.")
        prompt = [int(token) for token in tokens]
        outputs = [CompletionOutput(index) for index in range(params.n)]
        result = RequestOutput(str(next(self._ids)), text, prompt, outputs)
        if params.prompt_logprobs is not None:
            result.prompt_logprobs = [None]
        if grammar is None and params.structured_outputs:
            grammar = params.structured_outputs.as_grammar()
        if thinking.has_channels:  # Without them, headers would run into the text.
            shown_tokens = self._vocabulary.tokenizer.ids_of(markers.WITHIN_REPLY)
        room = self._runner.plan.max_model_len - len(prompt)
        chosen = self._adapter(adapter)
        return Request(
            result,
            params,
            sampler.make_rule(params),
            room if params.max_tokens is None else min(room, params.max_tokens),
            time.monotonic(),
            priority,
            chosen,
            self._runner.identity + (chosen.digest if chosen else b""),
            Constraint.of(self._vocabulary, grammar, thinking, params.thinking_token_budget),
            shown_tokens,
        )

    def _adapter(self, name: str | None) -> Adapter | None:
        if name is not None and name not in self.adapters:
            raise InputError(f"There is no adapter named {name!r}. Give it in `lora`.")
        folder = self._own_adapter if name is None else self.adapters[name]
        adapter = folder.current() if folder else None
        if adapter and footprint(adapter.size) > self._runner.plan.adapters:
            raise BudgetError(
                f"{name or 'The adapter'} has outgrown the room planned for adapters. Start afresh."
            )
        return adapter

    def _check(self, tokens: Sequence[int], params: SamplingParams) -> None:
        context, vocabulary = self._runner.plan.max_model_len, self._runner.model.vocab_size
        if len(tokens) == 0:
            raise InputError("The prompt is empty. It needs at least one token.")
        if len(tokens) + (params.max_tokens != 0) > context:
            wider = ", or raise --max-model-len and --ram" * (context < self._runner.model.context)
            raise ContextError(
                f"The prompt has {len(tokens)} tokens, but the context holds {context}, reply "
                f"included. Shorten the prompt{wider}."
            )
        for name, ids in ("The prompt", tokens), ("logit_bias", params.logit_bias or ()):
            for token in ids:
                if not isinstance(token, Integral) or not 0 <= int(token) < vocabulary:
                    raise InputError(
                        f"{name} has {token!r}, but token ids run from 0 to {vocabulary - 1}."
                    )
