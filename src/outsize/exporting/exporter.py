"""Puts a GGUF file together, from a model's files and any adapter's."""

from collections import Counter
from contextlib import closing
from pathlib import Path

import gguf

from outsize.checkpoint.gguf.config import ARCHITECTURES
from outsize.checkpoint.gguf.file import GgufHeader
from outsize.checkpoint.gguf.keys import Values
from outsize.checkpoint.gguf.qwen_configs import KEY_HEADS
from outsize.checkpoint.gguf.source import GgufSource
from outsize.checkpoint.rows import PackedRows
from outsize.checkpoint.side_files import SideFiles
from outsize.checkpoint.source import GENERATION_FILE, token_ids
from outsize.errors import BudgetError, DamagedError, InputError
from outsize.exporting import families, lora, vocabulary
from outsize.exporting.layout import Layout, lay_out_file, lay_out_model, mark_adapted
from outsize.exporting.tensor_types import choose_formats, file_type
from outsize.exporting.tensors import TensorMaker, constant
from outsize.exporting.writer import Entry, copied_keys, write_gguf
from outsize.formats.layouts import F32, Format
from outsize.memory.weight import SLAB_BYTES
from outsize.models.families import read_config
from outsize.planning import planner
from outsize.reporting.progress import log
from outsize.reporting.timeline import Span
from outsize.runtime.model_files import ModelFiles
from outsize.system.files import read_json
from outsize.system.sizes import MIB
from outsize.text.tokenizer import Tokenizer, likely_bytes

# A slab as it is stored, its rows in fp32, and those reordered, rounded and gathered.
_WORKING_BYTES = 5 * SLAB_BYTES
_IMPORTED_BYTES = 110 * MIB  # With a tokenizer of `transformers`.


class Exporter:
    """A GGUF source lends its own keys and tensors. For any other, they follow from the config."""

    def __init__(self, files: ModelFiles) -> None:
        self._files, self._adapter = files, next(iter(files.adapter_folders), None)
        self._adapted = {
            w.name for w in files.model.weights if self._adapter and self._adapter.rank_of(w.name)
        }
        # `files.config` may have been cut down to a shorter context.
        self._config = read_config(files.source.config(), files.cache.root)
        self._header: GgufHeader | None = None
        if isinstance(files.source, GgufSource):
            self._header = files.source.header()
            self._architecture = str(self._header.values["general.architecture"])
        else:
            self._architecture = families.architecture_of(self._config, files.model)

    def write_lora(self, out: Path, format: Format | None) -> None:
        assert self._adapter
        self._check_memory(reads_text=False)
        if not self._header:
            families.settings_of(self._config, self._files.model)  # For its refusals.
        layout, repeats = self._lay_out()
        if repeats:
            raise lora.needs_merging("it changes the copies of a key head, which the file lacks")
        if self._adapted & set(self._files.model.tied.values()):
            raise lora.needs_merging("it changes a head that is tied to the embedding")
        for name, tensor in layout.items():
            if tensor.adapted and lora.is_ignored(self._architecture, name):
                raise lora.needs_merging(f"llama.cpp would not apply it to {name}")
        self._point_out_text()
        keys = {"general.architecture": self._architecture, "general.name": out.stem} | lora.KEYS
        _write(out, keys, lora.lora_entries(layout, self._adapter, format or F32))

    def write_model(self, out: Path, wanted: Format | None) -> None:
        files = self._files
        if files.options.weights not in (None, "original") and files.can_pack and not self._adapter:
            raise InputError("--weights would only round the model twice. Use --type alone.")
        self._check_memory(reads_text=bool(self._adapter) or not self._header)
        keys, constants = self._copied_keys(self._header) if self._header else self._new_keys(out)
        self._check_memory(reads_text=False)
        files.prepare()
        layout, repeats = self._lay_out()
        if repeats:
            keys[f"{self._architecture}.{KEY_HEADS}"] = self._config.count("linear_num_key_heads")
        formats = choose_formats(layout, wanted, self._architecture)
        if wanted or not self._header:
            keys["general.file_type"] = file_type(wanted or _main_format(layout, formats))
        cpu = files.options.processor.start()
        with closing(files.open_file()) as file:
            maker = TensorMaker(cpu, PackedRows(cpu, file, files.model.weights), self._adapter)
            try:
                _write(out, keys, constants + maker.entries(layout, formats))
            except DamagedError as error:
                raise files.damaged(error) from error

    def _lay_out(self) -> tuple[Layout, bool]:
        source, model, repeats = self._files.source, self._files.model, False
        if self._header and isinstance(source, GgufSource):
            layout, repeats = lay_out_file(source, self._header, model, self._adapted)
        else:
            family = ARCHITECTURES[self._architecture][0]
            layout = lay_out_model(model, self._config, self._architecture, family)
        mark_adapted(layout, self._adapted)
        return layout, repeats

    def _new_keys(self, out: Path) -> tuple[Values, list[Entry]]:
        """Also gives the tensors that stand for settings."""
        settings = families.settings_of(self._config, self._files.model)
        tokenizer, size = self._tokenizer(), self._config.count("vocab_size")
        path = self._files.source.folder / GENERATION_FILE
        keys = {
            "general.architecture": self._architecture,
            "general.type": "model",
            "general.name": out.stem,
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
            **vocabulary.sampling_keys(read_json(path) if path.exists() else {}),
            **settings.prefixed(),
            **vocabulary.vocabulary_keys(tokenizer, size, self._architecture),
            **vocabulary.end_keys(tokenizer, self._end_tokens(), size),
            **vocabulary.template_keys(tokenizer),
        }
        return keys, [constant(*each) for each in settings.constants.items()]

    def _copied_keys(self, header: GgufHeader) -> tuple[Values, list[Entry]]:
        """But for a chat template or an end token that the adapter was taught."""
        source = self._files.source
        keys: Values = copied_keys(header, Path(source.shards()[0]))
        if not self._adapter:
            return keys, []
        tokenizer, ends = self._tokenizer(), self._end_tokens()
        template = vocabulary.template_keys(tokenizer)
        if any(header.values.get(key) != value for key, value in template.items()):
            keys = {k: x for k, x in keys.items() if not k.startswith(vocabulary.TEMPLATE)}
            keys |= template
        if {*token_ids(tokenizer.eos_token_id), *ends} - set(source.eos_token_ids()):
            keys = {k: x for k, x in keys.items() if k not in vocabulary.END_KEYS}
            keys |= vocabulary.end_keys(tokenizer, ends, self._config.count("vocab_size"))
        return keys, []

    def _point_out_text(self) -> None:
        """A LoRA holds nothing but factors."""
        assert self._adapter
        source = self._files.source
        own, taught = SideFiles(source), SideFiles(source, self._adapter.text_source(source))
        if own.template != taught.template or {*self._adapter.eos_token_ids} - {*own.eos_token_ids}:
            log.warning(
                "The adapter was taught a chat template or an end token that its model lacks, and "
                "a LoRA cannot hold those. --merge keeps them."
            )

    def _tokenizer(self) -> Tokenizer:
        source = self._files.source
        source = self._adapter.text_source(source) if self._adapter else source
        return Tokenizer(source.folder, source.side_files(), self._files.cache.root)

    def _end_tokens(self) -> list[int]:
        taught = self._adapter.eos_token_ids if self._adapter else []
        stated = token_ids(self._config.get("eos_token_id"))
        return [*taught, *self._files.source.eos_token_ids(), *stated]

    def _check_memory(self, reads_text: bool) -> None:
        budget = self._files.budget()
        need = budget.process_bytes + planner.RESERVE_BYTES + budget.threads * planner.THREAD_BYTES
        need += budget.reserve + _WORKING_BYTES + self._adapter_bytes()
        if reads_text:
            need += _IMPORTED_BYTES + 2 * likely_bytes(self._files.model.vocab_size)
        if need > budget.ram:
            raise planner.too_small(budget, need)

    def _adapter_bytes(self) -> int:
        """One layer's factors are held at a time: as stored, in fp32, and as they are written."""
        layers = Counter[str]()
        for weight in self._files.model.weights:
            if self._adapter and weight.name in self._adapted:
                layer = ".".join(weight.name.split(".")[:3])
                layers[layer] += 4 * self._adapter.rank_of(weight.name) * sum(weight.shape)
        return 4 * max(layers.values(), default=0)


def _main_format(layout: Layout, formats: dict[str, Format]) -> Format:
    sizes = Counter[Format]()
    for name, format in formats.items():
        sizes[format] += sum(each.weight.parameters for each in layout[name].placements)
    return max(sizes, key=sizes.__getitem__)


def _write(out: Path, keys: Values, entries: list[Entry]) -> None:
    try:
        with Span("phase", "exporting"):
            write_gguf(out, keys, entries)
    except OSError as error:
        raise BudgetError(
            f"Cannot write {out}: {error.strerror}. Mend that, or choose another --out."
        ) from error
