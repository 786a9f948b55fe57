"""The models of a run: the one that learns, what it starts from, and any reference."""

import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from datetime import date
from pathlib import Path
from typing import Any

from outsize.checkpoint.adapters import is_adapter
from outsize.checkpoint.source import Source
from outsize.errors import InputError
from outsize.models.families import build_model
from outsize.models.model import Model
from outsize.options.training import Outputs, Scoring, Settings
from outsize.reporting.progress import log
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.options import Options
from outsize.text.tokenizer import Tokenizer
from outsize.training.layout import Layout, master
from outsize.training.load_balancing import check_balancing
from outsize.training.run_folder import RunFolder
from outsize.training.start import check_precision, check_targets


class JobSetup:
    """A run's models, tokenizer and layout. It reads only small files, so refusals come before
    long work. With `Scoring` for its outputs, it trains nothing."""

    computes = updates = True  # Whether this process runs the model, and the optimiser.

    def __init__(
        self,
        model: str | Source,
        folder: RunFolder,
        options: Options,
        settings: Settings,
        outputs: Outputs,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        self.variables = dict(variables or {})  # For the chat template.
        self.folder, self.options, self.settings, self.outputs = folder, options, settings, outputs
        self.model_name = model if isinstance(model, str) else model.name
        self.trains = not isinstance(outputs, Scoring)
        self.trains_all = self.trains and not settings.lora_rank
        self.loader = loader = self._open_model(model)
        self.start = loader.own_adapter  # The adapter that it carries on from, or scores.
        self.reference_adapter = self.start if self.trains and self._wants_reference() else None
        self.text_source = self.start.text_source(loader.source) if self.start else loader.source
        self._check_model()
        self.teacher = self._open_teacher()  # The files of a reference that is another model.
        if self.teacher:
            self.reference_adapter = self.teacher.own_adapter
        self.max_length = self._length_limit(loader.model.context)
        self.identity: dict[str, Any] = asdict(settings) | {
            "max_length": self.max_length,
            "weights": loader.precision,
            "activations": loader.activations,
            "kv_cache": options.kv_format.name,
        }
        folder.check(self.identity | {"save_dtype": outputs.save_dtype})
        self.day = date.fromisoformat(options.ranks.broadcast(folder.first_day.isoformat()))
        self.identity["day"] = self.day.isoformat()
        self._open_tokenizer()
        if isinstance(outputs, Scoring) and self._wants_reference():
            self._open_reference(os.fspath(outputs.reference or ""))
        self._lay_out()

    @property
    def loaders(self) -> list[ModelFiles]:
        """The model's files, and any teacher's."""
        return [self.loader, *filter(None, [self.teacher])]

    def _open_model(self, model: str | Source) -> ModelFiles:
        """Weights that train are floats, and a run that began in fp32 goes on in it."""
        options, begun = self.options, self.folder.identity
        begun_in_fp32 = begun and begun.get("activations") != "auto"
        int8 = options.ranks.broadcast(options.int8 and not self.trains_all and not begun_in_fp32)
        limited = replace(options, max_model_len=self.settings.max_length, int8=int8)
        if self.trains and is_adapter(Path(self.model_name).expanduser()):
            check_precision(self.model_name, options.weights)
        (files := ModelFiles(model, limited)).check_generates()
        return files

    def _check_model(self) -> None:
        loader = self.loader
        if self.start:
            check_targets(loader, self.model_name, self.settings)
        if loader.precision != "original" and self.trains_all:
            raise InputError(
                f"Full fine-tuning needs the original weights, not {loader.precision}. Use those, "
                "or train an adapter with --lora-rank."
            )
        if loader.config.get("attention_dropout") and self.trains:
            log.warning("The model's config asks for attention dropout, which is not applied.")
        check_balancing(loader.model, self.settings)

    def _open_reference(self, name: str) -> None:
        """For scoring. A run's own reference is simply what it starts from."""
        if not name:
            if self.start:
                return
            raise InputError(
                "This --method compares a model with the one that its training started from. "
                "Give --reference MODEL."
            )
        files = ModelFiles(name, replace(self.loader.options, ram=None))
        self.reference_adapter = adapter = files.own_adapter
        source = adapter.text_source(files.source) if adapter else files.source
        theirs = Tokenizer(source.folder, source.side_files())
        is_smaller = files.model.vocab_size < self.loader.model.vocab_size
        if is_smaller or not self.tokenizer.agrees_with(theirs):
            raise InputError(f"{name} has another tokenizer, so it cannot be the --reference.")
        if (files.source.name, files.precision) != (self.loader.source.name, self.loader.precision):
            self.teacher, self.max_length = files, min(self.max_length, files.model.context)

    def _open_teacher(self) -> ModelFiles | None:
        return None

    def _open_tokenizer(self) -> None:
        self.tokenizer = Tokenizer(self.text_source.folder, self.text_source.side_files())

    def _length_limit(self, context: int) -> int:
        return self.settings.length_limit(context)

    def _wants_reference(self) -> bool:
        return False

    def _adapt(self, model: Model) -> Model:
        return model

    def _lay_out(self) -> None:
        self.model = packed = self._adapt(self.loader.model)
        if self.trains_all:
            self.model = self._adapt(build_model(self.loader.config, master))
        self.reference = packed if self._wants_reference() else None  # With `reference_adapter`.
        beside = self.reference if self.trains_all else None
        if self.teacher:
            self.reference = beside = self.teacher.model
        self.layout = Layout(
            self.model,
            self.settings,
            beside,
            self.options.ranks,
            factors=self.start.factors if self.start else None,
            trains=self.trains,
            reference_factors=self.reference_adapter.factors if self.reference_adapter else None,
            updates=self.updates,
        )
