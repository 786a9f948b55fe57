"""Continuous batching: requests join and leave between steps, and never affect each other."""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from outsize.engine.constraint import Vocabulary
from outsize.engine.defaults import GenerationDefaults
from outsize.engine.image_encoder import ImageEncoder
from outsize.engine.input_processor import InputProcessor
from outsize.engine.overlapping import LaneStepper, PipelineStepper
from outsize.engine.params import SamplingParams
from outsize.engine.pooler import Pooler
from outsize.engine.request import Request
from outsize.engine.scheduler import Scheduler
from outsize.engine.stepping import Stepper
from outsize.engine.writer import ReplyWriter, TokenUpdate
from outsize.errors import DamagedError, InputError
from outsize.models.config import Config
from outsize.planning.plan import TrainerShare
from outsize.runtime.image_memory import ImageMemory
from outsize.runtime.loading import load
from outsize.runtime.model_planner import ModelPlanner
from outsize.runtime.options import Options
from outsize.runtime.parallel.opening import load_shard
from outsize.runtime.runner import Runner
from outsize.text.chat import ChatTemplate
from outsize.text.harmony.markers import end_tokens
from outsize.text.image_tokens import ImageTokens
from outsize.text.tokenizer import Tokenizer


class OpenedModel(NamedTuple):
    """A model whose small files have been read. That comes before planning, so that the planner
    measures the memory that they take."""

    planner: ModelPlanner
    vocabulary: Vocabulary
    defaults: GenerationDefaults
    image_tokens: ImageTokens | None
    pooler: Pooler | None

    @classmethod
    def of(cls, planner: ModelPlanner, grammars: bool = False) -> Self:
        """With `grammars`, the tables of structured output are built now, within the budget."""
        files, own = planner.files, planner.files.own_adapter
        source = own.text_source(files.source) if own else files.source
        tokenizer = Tokenizer(source.folder, source.side_files(), files.cache.root)
        draft = files.draft.source if files.draft else None
        if draft and not tokenizer.agrees_with(Tokenizer(draft.folder, draft.side_files())):
            raise InputError(f"{draft.name} has another tokenizer, so it cannot be the --draft.")
        eos = files.config.get("eos_token_id"), tokenizer.eos_token_id, own and own.eos_token_ids
        defaults = GenerationDefaults.read(files.source.folder, *eos)
        vocabulary = Vocabulary(tokenizer, files.model.vocab_size, defaults.eos_token_ids)
        if grammars and vocabulary.can_end and files.model.generates:
            _ = vocabulary.compiled
        images = ImageTokens.of(files.vision.processor, tokenizer) if files.vision else None
        return cls(planner, vocabulary, defaults, images, Pooler.find(files, tokenizer))


class Engine:
    """A model that serves requests: its tokenizer and chat template, and a stepper over a runner.

    Only `input_processor`, `template`, `tokenizer`, `sequences` and `append` may be used from other
    threads.
    """

    def __init__(self, runner: Runner, opened: OpenedModel) -> None:
        planner, vocabulary, defaults, image_tokens, pooler = opened
        self.runner, self.planner, files = runner, planner, planner.files
        self.tokenizer = vocabulary.tokenizer
        self.tokenizer.limit = runner.plan.max_model_len
        self.template = ChatTemplate(self.tokenizer, image_tokens=image_tokens)
        self.defaults, self.pooler = defaults, pooler
        eos = end_tokens(self.tokenizer, defaults.eos_token_ids)
        self.input_processor = InputProcessor(runner, vocabulary, eos, files)
        writer = ReplyWriter(runner.cpu, self.tokenizer, defaults.eos_token_ids)
        kind = PipelineStepper if runner.depth > 1 else LaneStepper if runner.lane else Stepper
        self._stepper = stepper = kind(runner, writer, files.options.speculation)
        self.step_time, self.speculator = stepper.step_time, stepper.speculator
        self.sequences, self.append, self.add = writer.sequences, writer.append, stepper.add
        self.images: ImageEncoder | None = None
        if image_tokens and files.vision:
            memory = ImageMemory(files.vision, planner, runner)
            self.images = ImageEncoder(memory, runner, stepper.settle)
            self.input_processor.check_images = self.images.check
        self.claim_room: Callable[[], None] = lambda: None  # From any other models in its pool.
        self._on_damage = files.damaged

    @classmethod
    def open(
        cls,
        model: str,
        options: Options,
        grammars: bool = False,
        check_config: Callable[[Config], None] = lambda config: None,
        warm: bool = True,
        needs_images: bool = False,
        plan_trainer: Callable[[ModelPlanner], TrainerShare] | None = None,
        before_plan: Callable[[ModelPlanner], None] = lambda planner: None,
    ) -> "Engine":
        """Unless `warm`, experts may be left to be read when they are first chosen.
        `plan_trainer` says what to leave to a trainer in the same pool."""
        planner = ModelPlanner.open(model, options, trains=bool(plan_trainer))
        planner.plan_trainer = plan_trainer
        if plan_trainer:
            planner.files.check_generates()
        check_config(planner.files.config)
        opened = OpenedModel.of(planner, grammars)
        if needs_images and not opened.image_tokens:
            raise InputError(f"{planner.files.source.name} takes no images. See docs/images.md.")
        if opened.pooler and options.ranks.size > 1:
            raise InputError("Embeddings and scores take one process. Leave out --parallel.")
        before_plan(planner)
        runner = load_shard(planner) if options.ranks.size > 1 else load(planner, warm=warm)
        return cls(runner, opened)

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
        for tokens, max_tokens in [(1, 1), (length, 3)] if self.runner.model.generates else ():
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
            failures = self.images.advance(self.scheduler) if self.images else {}
            return [self._stepper.fail(*each) for each in failures.items()] + self._stepper.step()
        except BaseException as error:
            self._reset()
            if isinstance(error, DamagedError):
                raise self._on_damage(error) from error
            raise

    def settle(self) -> None:
        """Makes room in the pool for work between steps."""
        self.claim_room()
        self._stepper.settle()

    def cancel(self, *requests: Request) -> None:
        """Frees their memory at once."""
        self._stepper.cancel(*requests)
        if self.images:
            self.images.release(self.scheduler)

    def close(self) -> None:
        self._reset()
        self.runner.close()

    def _reset(self) -> None:
        self._stepper.reset()
        if self.images:
            self.images.release(self.scheduler)
