"""A run that learns a teacher's distributions, on the rows of supervised fine-tuning."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from outsize.checkpoint.adapters import is_adapter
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
        teacher = self.teacher
        facts = [teacher.contents(), teacher.source.config(), teacher.activations]
        self.identity["teacher"] = digest(facts)
        super().prepare_model()

    def method(self, stack: ExitStack, trainer: Trainer, done: int) -> "Distill":
        return Distill(self, trainer)

    def describe(self) -> list[list[str]]:
        teacher, own = self.teacher, self.method_settings
        size = format_size(teacher.model.total(lambda weight: weight.size))
        loss = f"beta {own.beta:g}, temperature {own.temperature:g}"
        row = ["Teacher", f"{teacher.source.name}: {teacher.precision}, {size}; {loss}"]
        return [row, *super().describe()]

    def distillation(self) -> Distillation:
        assert self.reference
        own = self.method_settings
        return Distillation(self.reference, own.beta, own.temperature)

    def _open_teacher(self) -> ModelFiles:
        assert self.method_settings.teacher
        name = os.fspath(self.method_settings.teacher)
        if is_adapter(Path(name).expanduser()):
            raise InputError(f"{name} is an adapter. `outsize merge` it to make it the --teacher.")
        options = replace(
            self.options,
            weights=self.method_settings.teacher_weights,
            max_model_len=self.settings.max_length,
            ram=None,  # These two are the run's, and are counted once.
            image_memory=None,
        )
        return ModelFiles(name, options)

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
        own, source = self.tokenizer, self.teacher.source
        theirs = Tokenizer(source.folder, source.side_files())
        if not own.agrees_with(theirs):
            raise InputError(
                f"{source.name} has another tokenizer, so it cannot be the --teacher. Choose one "
                "of the student's family, or train with --method sft on replies that it wrote."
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
