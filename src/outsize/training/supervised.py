"""A run that learns from given replies."""

import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from outsize.checkpoint.packing import DISK_MARGIN
from outsize.checkpoint.records import digest
from outsize.checkpoint.side_files import SideFiles
from outsize.checkpoint.source import token_ids
from outsize.errors import ModelError
from outsize.options.methods import MethodSettings
from outsize.planning.training_plan import StepSizes
from outsize.runtime.vision import Vision
from outsize.system.files import is_in_memory, nearest_existing
from outsize.system.sizes import ceil_div
from outsize.text.chat import ChatTemplate
from outsize.text.image_tokens import ImageTokens
from outsize.training.data.dataset import TokenizedDataset
from outsize.training.data.example import Example
from outsize.training.data.masks import RowTokenizer
from outsize.training.data.sources import Data
from outsize.training.images import ImageEmbedder, ImageNeeds
from outsize.training.job import Job, TrainingMethod
from outsize.training.micro_batch import Logprobs
from outsize.training.report import SHOWN_ROWS, abridged
from outsize.training.schedule import Schedule
from outsize.training.step import Loss, Progress
from outsize.training.trainer import Trainer

SAMPLED_ROWS = 256


class SupervisedJob(Job):
    """A run of supervised fine-tuning."""

    plotted = "loss"

    def __init__(
        self, *arguments: Any, method: MethodSettings | None = None, **keywords: Any
    ) -> None:
        self.method_settings = method or MethodSettings()
        super().__init__(*arguments, **keywords)

    def read(
        self, stack: ExitStack, data: Data, eval_data: Data | None, columns: Mapping[str, str]
    ) -> None:
        vision, place = self.loader.vision, nearest_existing(self.folder.path)
        images = ImageTokens.of(vision.processor, self.tokenizer) if vision else None
        tokenizer = RowTokenizer(self.tokenizer, self.max_length, self.day, images)

        def dataset(rows: Data) -> TokenizedDataset:
            result = stack.enter_context(self._new_dataset(place, vision))
            result.read(rows, columns, tokenizer, self._vocab_size(), self.variables)
            return result

        self.data: TokenizedDataset = dataset(data)
        self.eval_data: TokenizedDataset | None = None if eval_data is None else dataset(eval_data)
        self.schedule = Schedule(self.settings, self.data.rows)
        self._sets = list(filter(None, [self.data, self.eval_data]))
        if vision and any(each.image_sizes.count for each in self._sets):
            self.vision = vision
            self.identity["max_image_tokens"] = vision.processor.max_tokens

    def prepare_model(self) -> None:
        if self.vision:
            self.vision.prepare()
            self.identity["tower"] = digest(
                [self.vision.files.contents(), self.vision.files.config.values]
            )
        super().prepare_model()

    def method(self, stack: ExitStack, trainer: Trainer, done: int) -> TrainingMethod:
        return Sft(self, trainer, self._image_embedder(stack, trainer, done))

    def side_files(self) -> SideFiles:
        """They stop a reply, and show tools, as the rows did."""
        files, template = super().side_files(), ChatTemplate(self.tokenizer)
        if self.data.has_tools and (source := template.source_with_tools()):
            files.use_template(source)
        if self.data.has_chats and (ends := template.end_token_ids):
            eos = token_ids(self.tokenizer.eos_token_id)
            is_new = ends[0] not in files.eos_token_ids + eos
            files.stop_at(ends + eos * is_new)
            if is_new and "eos_token" not in str(self.tokenizer.backend.chat_template):
                files.name_eos(self.tokenizer.decode(ends[:1]))
        return files

    def describe(self) -> list[list[str]]:
        tokens = self.data.tokens // self.schedule.steps_per_epoch
        return [
            ["Data", self._described(self.data)],
            *[["Evaluation", self._described(each)] for each in [self.eval_data] if each],
            ["Steps", f"{self.schedule.steps:,}, of about {tokens:,} tokens"],
        ]

    def examples(self) -> list[str]:
        lines = ["The first rows, with their trained tokens between [[ and ]]:"]
        for example in self.data.examples(range(min(SHOWN_ROWS, self.data.rows))):
            lines += ["", self._marked(example)]
        return lines

    def _new_dataset(self, folder: Path, vision: Vision | None) -> TokenizedDataset:
        return TokenizedDataset(folder, vision)

    def _image_embedder(
        self, stack: ExitStack, trainer: Trainer, done: int
    ) -> ImageEmbedder | None:
        if not (vision := self.vision):
            return None
        if self.accelerator and not self.accelerator.can_run(vision.tower):
            raise ModelError("This GPU's kernels fail their check for images. Use --device cpu.")
        folder, steps = nearest_existing(self.folder.path), self.schedule.steps
        comes_again = steps - done > self.schedule.steps_per_epoch or self.eval_data
        room = shutil.disk_usage(folder).free - self.export_bytes - DISK_MARGIN
        size = self.options.ranks.size * sum(each.image_sizes.total for each in self._sets)
        kept = folder if comes_again and size <= room // 2 and not is_in_memory(folder) else None
        return ImageEmbedder(stack, vision, trainer.backend, self.image_needs.tower, kept)

    def _vocab_size(self) -> int:
        """The limit on the rows' token ids."""
        return self.model.vocab_size

    def _image_needs(self, spare: int) -> ImageNeeds:
        if not self.vision:
            return ImageNeeds()
        return ImageNeeds.of(
            self.vision, self._sets, self.settings.batch_size, spare, bool(self.accelerator)
        )

    def _step_sizes(self) -> StepSizes:
        data, sets = self.data, self._sets
        batch, schedule = self.settings.batch_size, self.schedule
        sampled = range(min(schedule.steps, ceil_div(SAMPLED_ROWS, batch)))
        return StepSizes(
            max(each.longest for each in sets),
            max(min(each.slots, batch * each.largest_row) for each in sets),
            [self._slots(schedule.rows(step)) for step in sampled],
            data.inputs / schedule.steps_per_epoch,
            data.labels / schedule.steps_per_epoch,
            data.slots / data.sequences,
        )

    def _slots(self, rows: Sequence[int]) -> list[int]:
        return [example.slots for example in self.data.examples(rows)]

    def _described(self, data: TokenizedDataset) -> str:
        shapes = ", ".join(data.shapes)
        text = f"{data.rows:,} rows ({shapes}), {data.tokens:,} tokens, {data.labels:,} trained"
        text += f"; {data.image_sizes.count:,} images" * bool(data.image_sizes.count)
        text += f"; {data.truncated:,} cut at {self.max_length:,} tokens" * bool(data.truncated)
        return text + f"; {data.dropped:,} dropped, with nothing to train" * bool(data.dropped)

    def _marked(self, example: Example) -> str:
        shown = np.ones(len(example.tokens), bool)  # Of a tile's tokens, only the first.
        for image in example.images:
            for start, tile in zip(image.starts, image.tiles, strict=True):
                shown[start + 1 : start + tile.tokens] = False
        tokens, flags = example.tokens[shown].tolist(), example.trained[shown].tolist()
        parts, pairs = [], zip(tokens, flags, strict=True)
        for trained, run in groupby(pairs, key=lambda pair: pair[1]):
            data = b"".join(self.tokenizer.token_bytes(token) for token, _ in run)
            text = abridged(data.decode(errors="replace"))
            parts.append(f"[[{text}]]" if trained else text)
        return "".join(parts).rstrip("\n")


class Sft:
    """Supervised fine-tuning: the mean cross-entropy over a step's trained tokens."""

    def __init__(self, job: SupervisedJob, trainer: Trainer, images: ImageEmbedder | None) -> None:
        self._job, self._trainer, self._images = job, trainer, images

    def step(self, step: int, lr: float, progress: Progress) -> dict[str, Any]:
        examples = self._job.data.examples(self._job.schedule.rows(step))
        labels = sum(example.labels for example in examples)
        logprobs, grad_norm = self._trainer.step(
            self._own(examples, progress), self._loss(labels), lr, progress
        )
        return {
            "loss": -self._trainer.ranks.total(_sum(logprobs)) / labels,
            "grad_norm": grad_norm,
            "tokens": sum(len(example.tokens) for example in examples),
            "trained_tokens": labels,
        }

    def evaluate(self, step: int, progress: Progress = lambda share: None) -> dict[str, float]:
        data, total = self._job.eval_data, 0.0
        assert data
        for rows, told in in_batches(data.rows, self._job.settings.batch_size, progress):
            total -= _sum(self._score(self._own(data.examples(rows), told), told))
        return {"eval_loss": self._trainer.ranks.total(total) / data.labels}

    def _loss(self, labels: int) -> Loss:
        """For a step with that many labels."""
        return lambda example, _: [-1 / labels] * example.labels

    def _score(self, examples: Sequence[Example], progress: Progress) -> list[Logprobs]:
        return self._trainer.score(examples, progress)

    def _own(self, examples: Sequence[Example], progress: Progress) -> list[Example]:
        """This rank's share, with the rows of its images."""
        own = [examples[n] for n in self._trainer.own([each.inputs for each in examples])]
        return self._images.embedded(own, progress) if self._images else own


def in_batches(count: int, size: int, progress: Progress) -> Iterator[tuple[range, Progress]]:
    """The rows of each batch in order, and what reports its progress as a share of them all."""

    def advance(rows: range, share: float) -> None:
        progress((rows.start + share * len(rows)) / count)

    for first in range(0, count, size):
        rows = range(count)[first : first + size]
        yield rows, partial(advance, rows)


def _sum(logprobs: Sequence[Logprobs]) -> float:
    return math.fsum(x for (sequence,) in logprobs for x in sequence)
