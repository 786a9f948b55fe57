"""A run that learns from given replies."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import groupby
from typing import Any

from outsize.checkpoint.side_files import SideFiles
from outsize.checkpoint.source import token_ids
from outsize.runtime.options import Options
from outsize.system.files import nearest_existing
from outsize.system.sizes import ceil_div
from outsize.text.chat import ChatTemplate
from outsize.training.data.dataset import TokenizedDataset
from outsize.training.data.example import Example
from outsize.training.data.masks import RowTokenizer
from outsize.training.data.sources import Data
from outsize.training.job import Job, Load
from outsize.training.outputs import Outputs
from outsize.training.report import SHOWN_ROWS, abridged
from outsize.training.run_folder import RunFolder
from outsize.training.schedule import Schedule
from outsize.training.settings import Settings
from outsize.training.trainer import Progress, Trainer

SAMPLED_ROWS = 256


class SupervisedJob(Job):
    plotted = "loss"

    def __init__(
        self,
        model: str,
        folder: RunFolder,
        options: Options,
        settings: Settings,
        outputs: Outputs,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(model, folder, options, settings, outputs)
        self.variables = variables or {}

    def read(
        self, stack: ExitStack, data: Data, eval_data: Data | None, columns: Mapping[str, str]
    ) -> None:
        tokenizer = RowTokenizer(self.tokenizer, self.max_length, self.day)

        def dataset(rows: Data) -> TokenizedDataset:
            result = stack.enter_context(TokenizedDataset(nearest_existing(self.folder.path)))
            result.read(rows, columns, tokenizer, self.model.vocab_size, self.variables)
            return result

        self.data: TokenizedDataset = dataset(data)
        self.eval_data: TokenizedDataset | None = None if eval_data is None else dataset(eval_data)
        self.schedule = Schedule(self.settings, self.data.rows)

    def learner(self, stack: ExitStack, trainer: Trainer, done: int) -> "_Learner":
        return _Learner(self, trainer)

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

    def _load(self) -> Load:
        data, sets = self.data, list(filter(None, [self.data, self.eval_data]))
        batch, schedule = self.settings.batch_size, self.schedule
        sampled = range(min(schedule.steps, ceil_div(SAMPLED_ROWS, batch)))
        return Load(
            max(each.longest for each in sets),
            max(min(each.slots, batch * each.largest_row) for each in sets),
            [[example.slots for example in data.examples(schedule.rows(s))] for s in sampled],
            data.inputs / schedule.steps_per_epoch,
            data.labels / schedule.steps_per_epoch,
            data.slots / data.sequences,
        )

    def _described(self, data: TokenizedDataset) -> str:
        shapes = ", ".join(data.shapes)
        text = f"{data.rows:,} rows ({shapes}), {data.tokens:,} tokens, {data.labels:,} trained"
        text += f"; {data.truncated:,} cut at {self.max_length:,} tokens" * bool(data.truncated)
        return text + f"; {data.dropped:,} dropped, with nothing to train" * bool(data.dropped)

    def _marked(self, example: Example) -> str:
        parts, pairs = [], zip(example.tokens.tolist(), example.trained.tolist(), strict=True)
        for trained, run in groupby(pairs, key=lambda pair: pair[1]):
            data = b"".join(self.tokenizer.token_bytes(token) for token, _ in run)
            text = abridged(data.decode(errors="replace"))
            parts.append(f"[[{text}]]" if trained else text)
        return "".join(parts).rstrip("\n")


class _Learner:
    def __init__(self, job: SupervisedJob, trainer: Trainer) -> None:
        self._job, self._trainer = job, trainer

    def step(self, step: int, lr: float, progress: Progress) -> dict[str, Any]:
        examples = self._job.data.examples(self._job.schedule.rows(step))
        logprobs, grad_norm = self._trainer.step(examples, lr, progress)
        labels = sum(example.labels for example in examples)
        return {
            "loss": -self._trainer.ranks.total(math.fsum(logprobs)) / labels,
            "grad_norm": grad_norm,
            "tokens": sum(len(example.tokens) for example in examples),
            "trained_tokens": labels,
        }

    def evaluate(self, step: int) -> dict[str, float]:
        """The mean loss over all trained tokens."""
        data, size, total = self._job.eval_data, self._job.settings.batch_size, 0.0
        assert data
        for first in range(0, data.rows, size):
            passes = self._trainer.own_passes(data.examples(range(data.rows)[first : first + size]))
            total -= math.fsum(self._trainer.score(passes, lambda _: None))
        return {"eval_loss": self._trainer.ranks.total(total) / data.labels}
