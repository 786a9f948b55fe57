"""Continuous batching: requests join and leave between steps, and never affect each other."""

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from outsize.checkpoint.adapters import AdapterFolder
from outsize.checkpoint.cache import Cache
from outsize.engine.constraint import Vocabulary
from outsize.engine.defaults import GenerationDefaults
from outsize.engine.input_processor import InputProcessor
from outsize.engine.overlapping import LaneStepper, PipelineStepper
from outsize.engine.params import SamplingParams
from outsize.engine.request import Request
from outsize.engine.scheduler import Scheduler
from outsize.engine.stepping import Stepper
from outsize.engine.writer import ReplyWriter, TokenUpdate
from outsize.errors import DamagedError, InputError
from outsize.models.config import Config
from outsize.runtime.loaders import find_loader
from outsize.runtime.options import Options
from outsize.runtime.parallel.opening import open_share
from outsize.runtime.runner import Runner
from outsize.text.chat import ChatTemplate
from outsize.text.harmony.markers import end_tokens
from outsize.text.tokenizer import Tokenizer


class Engine:
    """A model that serves requests: its tokenizer and chat template, and a stepper over a runner.

    Only `input_processor`, `template`, `tokenizer` and `sequences` may be used from other threads.
    """

    def __init__(
        self,
        runner: Runner,
        vocabulary: Vocabulary,
        defaults: GenerationDefaults,
        adapters: Mapping[str, AdapterFolder],
        own_adapter: AdapterFolder | None,
        on_damage: Callable[[DamagedError], DamagedError],
        speculation: bool,
    ) -> None:
        self.runner = runner
        self.tokenizer = vocabulary.tokenizer
        self.tokenizer.limit = runner.plan.max_model_len
        self.template = ChatTemplate(self.tokenizer)
        self.defaults = defaults
        eos = end_tokens(self.tokenizer, defaults.eos_token_ids)
        self.input_processor = InputProcessor(runner, vocabulary, eos, adapters, own_adapter)
        self.intake = self.input_processor  # TRANSITION
        writer = ReplyWriter(runner.cpu, self.tokenizer, defaults.eos_token_ids)
        kind = PipelineStepper if runner.depth > 1 else LaneStepper if runner.lane else Stepper
        self._stepper = stepper = kind(runner, writer, speculation)
        self.step_time, self.speculator = stepper.step_time, stepper.speculator
        self.sequences, self.add, self.cancel = writer.sequences, stepper.add, stepper.cancel
        self.choices = self.sequences  # TRANSITION
        self._on_damage = on_damage

    @classmethod
    def open(
        cls,
        model: str,
        options: Options,
        grammars: bool = False,
        check_config: Callable[[Config], None] = lambda config: None,
    ) -> "Engine":
        """With `grammars`, the tables of structured output are built now, within the budget."""
        loader = find_loader(model, options)
        check_config(loader.config)
        # These come first, so that the planner measures the memory that they take.
        own = loader.own_adapter
        text = own.text_source(loader.source) if own else loader.source
        tokenizer = Tokenizer(text.folder, text.side_files(), Cache(options.cache_dir).root)
        if loader.draft:
            source = loader.draft.source
            if not tokenizer.agrees_with(Tokenizer(source.folder, source.side_files())):
                raise InputError(
                    f"{source.name} has another tokenizer, so it cannot be the --draft."
                )
        eos = loader.config.get("eos_token_id"), tokenizer.eos_token_id, own and own.eos_token_ids
        defaults = GenerationDefaults.read(loader.source.folder, *eos)
        vocabulary = Vocabulary(tokenizer, loader.model.vocab_size, defaults.eos_token_ids)
        if grammars and vocabulary.can_end:
            _ = vocabulary.compiled
        return cls(
            open_share(loader, options) if options.ranks.size > 1 else loader.open(),
            vocabulary,
            defaults,
            loader.adapters,
            loader.own_adapter,
            loader.damaged,
            options.speculation,
        )

    @property
    def busy(self) -> bool:
        return self._stepper.busy

    @property
    def scheduler(self) -> Scheduler:
        return self._stepper.scheduler

    def aim_for(self, seconds_per_token: float) -> float:
        """Times a few steps, and gives the time between tokens that the engine can keep to."""
        plan, vocab_size = self.runner.plan, self.runner.model.vocab_size
        length = max(1, min(32, plan.max_model_len - 3))
        for tokens, max_tokens in (1, 1), (length, 3):
            self.step_time.pass_seconds = 0  # The very first step also touches new memory.
            prompt = random.choices(range(vocab_size), k=tokens)
            self.submit(prompt, SamplingParams(max_tokens=max_tokens, ignore_eos=True))
            while self.busy:
                self._stepper.advance(None)
        self._stepper.reset()  # None of that should be cached, or counted.
        self.step_time.target = seconds_per_token
        return self.step_time.reachable_target

    def submit(self, tokens: Sequence[int], params: SamplingParams, **options: Any) -> Request:
        """Takes what `InputProcessor.prepare` does."""
        self.add(request := self.input_processor.prepare(tokens, params, **options))
        return request

    def step(self) -> list[TokenUpdate]:
        """Runs one batch. If it raises, even for Ctrl-C, every request is aborted."""
        try:
            return self._stepper.step()
        except BaseException as error:
            self._stepper.reset()
            if isinstance(error, DamagedError):
                raise self._on_damage(error) from error
            raise

    def close(self) -> None:
        self._stepper.reset()
        self.runner.close()
