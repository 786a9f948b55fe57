"""A run that learns a teacher's distributions, on the rows of supervised fine-tuning."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

from outsize.checkpoint.records import digest
from outsize.errors import InputError
from outsize.reporting.progress import log
from outsize.runtime.model_files import ModelFiles
from outsize.system.sizes import format_size
from outsize.text.tokenizer import Tokenizer
from outsize.training.data.example import Example
from outsize.training.data.sources import Data
from outsize.training.distillation import Distillation
from outsize.training.micro_batch import Logprobs
from outsize.training.start import adapter_digest, check_finished
from outsize.training.step import Loss, Progress
from outsize.training.supervised import Sft, SupervisedJob
from outsize.training.trainer import Trainer


class DistillationJob(SupervisedJob):
    """A run of distillation. Its `reference` is the teacher."""

    teacher: ModelFiles

    def read(
        self, stack: ExitStack, data: Data, eval_data: Data | None, columns: Mapping[str, str]
    ) -> None:
        super().read(stack, data, eval_data, columns)
        if self.vision:
            raise InputError(
                "The teacher is given only text, and some rows have images. Leave those out, or "
                "use --method sft."
            )

    def prepare_model(self) -> None:
        teacher, adapter = self.teacher, self.reference_adapter
        if self.trains or self.options.ranks.size > 1:  # It may have to read all the weights.
            facts = [teacher.contents(), teacher.source.config(), teacher.activations]
            adapted = adapter and adapter_digest(self._teacher_name, adapter.factors)
            self.identity["teacher"] = digest([*facts, adapted])
        super().prepare_model()

    def method(self, stack: ExitStack, trainer: Trainer, done: int) -> "Distill":
        return Distill(self, trainer)

    def describe(self) -> list[list[str]]:
        teacher, own = self.teacher, self.method_settings
        size = format_size(teacher.model.total(lambda weight: weight.size))
        loss = f"beta {own.beta:g}, temperature {own.temperature:g}"
        row = ["Teacher", f"{self._teacher_name}: {teacher.precision}, {size}; {loss}"]
        return [row, *super().describe()]

    def distillation(self) -> Distillation:
        assert self.reference
        own = self.method_settings
        return Distillation(self.reference, own.beta, own.temperature)

    @property
    def _teacher_name(self) -> str:
        assert self.method_settings.teacher
        return os.fspath(self.method_settings.teacher)

    def _open_teacher(self) -> ModelFiles:
        check_finished(self._teacher_name)
        options = replace(
            self.options,
            weights=self.method_settings.teacher_weights,
            max_model_len=self.settings.max_length,
            ram=None,  # These two are the run's, and are counted once.
            image_memory=None,
        )
        (files := ModelFiles(self._teacher_name, options)).check_generates()
        return files

    def _length_limit(self, context: int) -> int:
        theirs, asked = self.teacher.model.context, self.settings.max_length
        if asked and theirs < asked <= context:
            raise InputError(
                f"--max-length is {asked:,}, but the teacher's context is {theirs:,} tokens. "
                "Choose that or less."
            )
        return min(super()._length_limit(context), theirs)

    def _open_tokenizer(self) -> None:
        super()._open_tokenizer()
        own, base, adapter = self.tokenizer, self.teacher.source, self.reference_adapter
        source = adapter.text_source(base) if adapter else base
        theirs = Tokenizer(source.folder, source.side_files())
        if not own.agrees_with(theirs):
            raise InputError(
                f"{self._teacher_name} has another tokenizer, so it cannot be the --teacher. "
                "Choose one of the student's family, or use --method sft on replies that it wrote."
            )
        added = sorted(own.ids_of(own.added))
        if unknown := [token for token in added if own.decode([token]) != theirs.decode([token])]:
            log.warning(
                "The teacher does not share %s of the student's added tokens, such as %r. It will "
                "teach badly in rows that have those.",
                *(len(unknown), own.decode(unknown[:1])),
            )

    def _vocab_size(self) -> int:
        return min(self.model.vocab_size, self.teacher.model.vocab_size)


class Distill(Sft):
    """Distillation: the mean divergence from the teacher over a step's trained tokens."""

    def __init__(self, job: DistillationJob, trainer: Trainer) -> None:
        super().__init__(job, trainer, None)
        self._distillation = job.distillation()

    def _loss(self, labels: int) -> Loss:
        return replace(self._distillation, weight=1 / labels)

    def _score(self, examples: Sequence[Example], progress: Progress) -> list[Logprobs]:
        return self._trainer.score(examples, progress, distillation=self._distillation)
