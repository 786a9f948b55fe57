"""All that is known of a run before it starts: its model, data, schedule and plan."""

import json
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Protocol

from outsize.checkpoint.records import digest
from outsize.checkpoint.side_files import SideFiles
from outsize.memory.drive import checksum
from outsize.options.declaring import agreed
from outsize.reporting.progress import log
from outsize.runtime.vision import Vision
from outsize.training import version_1
from outsize.training.data.disk_dataset import DiskDataset
from outsize.training.data.sources import Data
from outsize.training.planned_job import PlannedJob
from outsize.training.schedule import Schedule
from outsize.training.start import adapter_digest
from outsize.training.step import Progress
from outsize.training.trainer import Trainer


class TrainingMethod(Protocol):
    """What a step learns from, such as SFT or GRPO. It gives the Trainer examples and a loss."""

    def step(self, step: int, lr: float, progress: Progress) -> dict[str, Any]:
        """Gives its metrics. Steps count from 0."""

    def evaluate(self, step: int, progress: Progress = ...) -> dict[str, float]:
        """Scores the job's `eval_data`. Each name starts with `eval_`."""


class Job(PlannedJob):
    """A run with its data, which can be carried out. Each training method has a subclass."""

    plotted: str  # The metric that matters most.
    data: DiskDataset  # These three are set by `read`.
    eval_data: DiskDataset | None
    schedule: Schedule
    vision: Vision | None = None  # If any row has an image.

    @abstractmethod
    def read(
        self, stack: ExitStack, data: Data, eval_data: Data | None, columns: Mapping[str, str]
    ) -> None:
        """Checks and tokenizes the rows."""

    @abstractmethod
    def method(self, stack: ExitStack, trainer: Trainer, done: int) -> TrainingMethod: ...

    @abstractmethod
    def examples(self) -> list[str]:
        """Lines that show the first rows as the model gets them."""

    def side_files(self) -> SideFiles:
        """Those of the result."""
        files = SideFiles(self.loader.source, self.text_source)
        files.stop_at(self.start.eos_token_ids if self.start else [])
        return files

    def check_data(self, data: Data, columns: Mapping[str, str]) -> None:
        """Refuses to resume on other data. A later release may label the same rows otherwise."""
        files = [checksum(path.read_bytes()) for path in self.text_source.side_files()]
        self.identity |= {
            "data": self.data.digest,
            "rows": digest([self.data.source_digest, files]),
        }
        given = json.dumps(self.variables, sort_keys=True, default=str)
        self.identity["chat_template_kwargs"] = given if self.variables else None
        stored = self.folder.identity
        if stored and stored["data"] != self.data.digest:
            self.folder.check(self.identity | {"data": stored["data"]})
            same: bool | None = stored.get("rows") == self.identity["rows"]
            if "rows" not in stored:
                same = version_1.same_rows(stored, data, columns, self.tokenizer)
            if same is not False:
                self.folder.allow_other_labels()
                self._warn_of_labels(sure=bool(same))
        self.folder.check(self.identity)

    def prepare_model(self) -> None:
        loader, start = self.loader, self.start
        for files in self.loaders:
            files.prepare()
        if self.trains or self.options.ranks.size > 1:  # It may have to read all the weights.
            self.identity["model"] = digest([loader.contents(), loader.source.config()])
            self.identity["adapter"] = start and adapter_digest(self.model_name, start.factors)
        self.folder.check(self.identity)
        scored = {"eval_data": self.eval_data and self.eval_data.digest}
        self.options.ranks.agree(self.identity | agreed(self.outputs) | scored | {"rows": None})
        self.identity["device"] = "cuda" if self.accelerator else "cpu"
        self._lay_out()  # The formats were only a forecast.

    def _warn_of_labels(self, sure: bool) -> None:
        doubt = ", or else the data has changed, which cannot be told for such rows" * (not sure)
        rest = "The remaining steps use the new ones. " * (not self.folder.finished)
        log.warning(
            "This release gives the run's data other tokens or labels than the one that began "
            "it%s. %sTo train on them throughout, choose another --out.",
            *(doubt, rest),
        )
