"""What a model's `generation_config.json` asks for."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outsize.engine.params import SamplingParams
from outsize.errors import InputError, ModelError
from outsize.system.files import read_json

_SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class GenerationDefaults:
    """The end tokens and the sampling that a model asks for."""

    eos_token_ids: frozenset[int]
    sampling: Mapping[str, Any]  # Fields of SamplingParams.
    samples: bool  # Whether it prefers sampling to the likeliest token.

    @classmethod
    def read(cls, folder: Path, *other_eos: object) -> "GenerationDefaults":
        """Reads a model's. `other_eos` are ids, or lists, from its config and tokenizer."""
        path = folder / "generation_config.json"
        stored = read_json(path) if path.exists() else {}
        named = (stored.get("eos_token_id"), *other_eos)
        ids = [i for eos in named for i in (eos if isinstance(eos, list) else [eos])]
        sampling = {name: stored[name] for name in _SAMPLING_FIELDS if stored.get(name) is not None}
        try:
            SamplingParams(**sampling)
        except InputError as error:
            raise ModelError(f"In {path}: {error}") from error
        return cls(
            frozenset(i for i in ids if type(i) is int), sampling, bool(stored.get("do_sample"))
        )
