"""A run on rows of one length that do not exist, which is enough to plan it."""

import uuid

from outsize._native import PAGE_TOKENS
from outsize.checkpoint.cache import Cache
from outsize.checkpoint.source import Source
from outsize.options.training import Outputs, Settings
from outsize.planning.training_plan import StepSizes, TrainingNeeds
from outsize.runtime.accelerator import Accelerator
from outsize.runtime.options import Options
from outsize.system.sizes import round_up
from outsize.training.planned_job import PlannedJob
from outsize.training.run_folder import RunFolder


class SyntheticJob(PlannedJob):
    """A run that is only planned, on the cache's drive and with every token trained. If only its
    budgets differ from a job that it is `like`, it shares that one's layout and needs."""

    def __init__(
        self,
        model: Source,
        options: Options,
        settings: Settings,
        like: "SyntheticJob | None" = None,
    ) -> None:
        self._like, self._needs = like, like and like.needs()
        folder = RunFolder(Cache(options.cache_dir).root / uuid.uuid4().hex)
        super().__init__(model, folder, options, settings, Outputs())

    @property
    def step_tokens(self) -> int:
        return self.settings.batch_size * self.max_length

    def describe(self) -> list[list[str]]:
        return [["Steps", f"{self.settings.batch_size:,} rows of {self.max_length:,} tokens"]]

    def needs(self) -> TrainingNeeds:
        self._needs = self._needs or super().needs()
        return self._needs

    def _use(self, accelerator: Accelerator | None) -> None:
        self.accelerator, self._needs = accelerator, None

    def _lay_out(self) -> None:
        if like := self._like:
            self.model, self.reference, self.layout = like.model, like.reference, like.layout
        else:
            super()._lay_out()

    def _open_tokenizer(self) -> None:
        """The plan counts its memory, since its files may not be there."""

    def _step_sizes(self) -> StepSizes:
        rows, slots = self.settings.batch_size, round_up(self.max_length, PAGE_TOKENS)
        return StepSizes(
            slots, rows * slots, [[slots] * rows], self.step_tokens, self.step_tokens, slots
        )
