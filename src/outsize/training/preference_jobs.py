"""The runs that learn from preferences."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from outsize._native import PAGE_TOKENS
from outsize.errors import InputError
from outsize.planning.training_plan import StepSizes
from outsize.reporting.progress import log
from outsize.runtime.vision import Vision
from outsize.system.sizes import round_up
from outsize.training.data.example import Example
from outsize.training.data.preference_dataset import PreferenceDataset, RatedGroup
from outsize.training.data.sources import Data
from outsize.training.preference_methods import Dpo, Kto, Orpo, PreferenceMethod
from outsize.training.report import SHOWN_ROWS
from outsize.training.supervised import SupervisedJob
from outsize.training.trainer import Trainer

_BALANCE = 4 / 3  # How far KTO's paper lets one kind of reply outweigh the other.


class PreferenceJob(SupervisedJob):
    """A run on rows whose replies are rated."""

    data: PreferenceDataset
    eval_data: PreferenceDataset | None
    _method: type[PreferenceMethod]

    def method(self, stack: ExitStack, trainer: Trainer, done: int) -> PreferenceMethod:
        return self._method(stack, self, trainer, self._image_embedder(stack, trainer, done))

    def groups(self, data: PreferenceDataset, rows: Sequence[int]) -> list[RatedGroup]:
        """Those rows, as the method scores them."""
        return data.groups(rows)

    def describe(self) -> list[list[str]]:
        own = self.method_settings.method_identity
        settings = [f"{name.replace('_', ' ')} {x}" for name, x in own.items() if name != "method"]
        return [["Method", f"{own['method']}, with {', '.join(settings)}"], *super().describe()]

    def examples(self) -> list[str]:
        lines = ["The first rows, with their replies' trained tokens between [[ and ]]:"]
        for group in self.data.groups(range(min(SHOWN_ROWS, self.data.rows))):
            prompt = Example(group.prompt, np.zeros(len(group.prompt), bool), group.images)
            lines += ["", self._marked(prompt)]
            for place, reply in enumerate(map(Example, group.completions, group.trained)):
                side = "chosen" if place < group.chosen else "rejected"
                lines.append(f"  {side}: {self._marked(reply)}")
        return lines

    def _new_dataset(self, folder: Path, vision: Vision | None) -> PreferenceDataset:
        return PreferenceDataset(folder, vision)

    def _slots(self, rows: Sequence[int]) -> list[int]:
        return [group.slots for group in self.data.groups(rows)]

    def _reference_share(self) -> float:
        """Of the steps, those whose rows the reference has not scored yet."""
        return min(1.0, self.schedule.steps_per_epoch / self.schedule.steps)


class DpoJob(PreferenceJob):
    """A run of DPO."""

    _method = Dpo

    def _wants_reference(self) -> bool:
        return True

    def _step_sizes(self) -> StepSizes:
        return super()._step_sizes()._replace(scorings=self._reference_share())


class KtoJob(PreferenceJob):
    """A run of KTO."""

    _method = Kto

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if self.settings.batch_size < 2:
            raise InputError(
                "--method kto compares each prompt with another row's reply. Give a --batch-size "
                "of 2 or more."
            )

    def read(
        self, stack: ExitStack, data: Data, eval_data: Data | None, columns: Mapping[str, str]
    ) -> None:
        super().read(stack, data, eval_data, columns)
        good, bad = self.data.desirable, self.data.rows - self.data.desirable
        settings = self.method_settings
        weights = good * settings.desirable_weight, bad * settings.undesirable_weight
        if max(weights) > _BALANCE * min(weights):
            advice = "Check the labels."
            if good and bad:
                weight = weights[1] / good
                advice = f"To balance them, give --desirable-weight {weight:.3g}."
            log.warning("%s replies are good, and %s are bad. %s", f"{good:,}", f"{bad:,}", advice)

    def _new_dataset(self, folder: Path, vision: Vision | None) -> PreferenceDataset:
        return PreferenceDataset(folder, vision, unpaired=True)

    def _wants_reference(self) -> bool:
        return True

    def _step_sizes(self) -> StepSizes:
        """Both models also score each prompt with another row's reply."""
        sizes, sets = super()._step_sizes(), filter(None, [self.data, self.eval_data])
        mismatched = max(each.longest_prompt + each.longest_replies for each in sets)
        slots = round_up(min(mismatched, self.max_length), PAGE_TOKENS)
        return sizes._replace(
            longest=max(sizes.longest, slots),
            largest=max(sizes.largest, slots),
            scorings=2 + self._reference_share(),
        )


class OrpoJob(PreferenceJob):
    """A run of ORPO. As in TRL, its negative log-likelihood is of the prompt too."""

    _method = Orpo

    def groups(self, data: PreferenceDataset, rows: Sequence[int]) -> list[RatedGroup]:
        return [group.with_prompt_labels() for group in data.groups(rows)]

    def _step_sizes(self) -> StepSizes:
        sizes = super()._step_sizes()
        return sizes._replace(labels=sizes.tokens)
