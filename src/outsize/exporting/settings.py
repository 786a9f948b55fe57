"""The keys that a config stands for, as far as all families share them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from outsize.checkpoint.gguf.keys import YARN, Values
from outsize.exporting.refusals import unrunnable
from outsize.models.config import Config
from outsize.models.rope import build_rotary

_SIZES = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "vocab_size": "vocab_size",
}
_EXPERTS = {
    **dict.fromkeys(["num_local_experts", "n_routed_experts", "num_experts"], "expert_count"),
    **dict.fromkeys(["num_experts_per_tok", "num_experts_per_token"], "expert_used_count"),
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "moe_shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
# The ends of the keys that are floats, even where a config has a whole number.
_FLOATS = (
    *("scale", "epsilon", "factor", "freq_base", "freq_base_swa", "softcapping", "multiplier"),
    *("beta_fast", "beta_slow", "bound"),
)
_TRAINED, _TRAINED_KEY = "original_max_position_embeddings", "rope.scaling.original_context_length"
_WITH_FACTORS = "llama", "mistral3", "granite", "granitemoe", "phi3"


@dataclass
class Settings:
    """A file's keys for its architecture, and the small tensors that also stand for settings."""

    architecture: str
    config: Config
    keys: Values = field(default_factory=dict)
    constants: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def head_dim(self) -> int:
        usual = self.config.count("hidden_size") // self.config.count("num_attention_heads")
        return int(self.config.get("head_dim") or usual)

    @property
    def rope(self) -> Values:
        return dict(self.config.get("rope_parameters", {}))

    def prefixed(self) -> Values:
        return {
            f"{self.architecture}.{key}": float(value) if key.endswith(_FLOATS) else value
            for key, value in self.keys.items()
            if value is not None
        }

    def add(self, names: Mapping[str, str]) -> None:
        """Those of the settings that the config has, each under its key: `Keys.named` reversed."""
        for name, key in names.items():
            if (value := self.config.get(name)) is not None:
                self.keys[key] = value

    def add_sizes(self, layers: int, has_experts: bool) -> None:
        self.keys["block_count"] = layers
        self.add(_SIZES | _EXPERTS if has_experts else _SIZES)
        self.add_head_dim(self.head_dim)

    def add_head_dim(self, size: int, suffix: str = "") -> None:
        self.keys |= {f"attention.{x}_length{suffix}": size for x in ("key", "value")}

    def add_rope(self, rope: Values | None = None, columns: int | None = None) -> None:
        """`columns` is how many of a head's are rotated, if its `rope` does not tell."""
        rope = rope or self.rope
        columns = columns or int(self.head_dim * rope.get("partial_rotary_factor", 1))
        self.keys |= {"rope.freq_base": rope["rope_theta"], "rope.dimension_count": columns}
        if (kind := rope.get("rope_type", "default")) in ("linear", "yarn"):
            self.keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.get("factor")}
        if kind == "yarn":
            self._add_yarn(rope, columns)
        elif kind in ("llama3", "longrope") and self.architecture in _WITH_FACTORS:
            self._add_factors(rope, columns)
        elif kind not in ("default", "linear"):
            raise unrunnable(f"there, {self.architecture} has no RoPE of the type {kind}")

    def _add_yarn(self, rope: Values, columns: int) -> None:
        usual = self.config.count("max_position_embeddings") / rope[_TRAINED]
        self.keys |= {key: rope.get(name) for name, key in YARN.items()}
        self.keys |= {
            _TRAINED_KEY: rope[_TRAINED],
            "rope.scaling.factor": rope.get("factor", usual),
        }
        plain = rope | {"attention_factor": None}
        if "rope.scaling.yarn_log_multiplier" not in self.keys:
            plain["mscale"] = None
        if not np.isclose(self._rotary(rope, columns)[1], self._rotary(plain, columns)[1]):
            raise unrunnable("there, YaRN's attention factor is always the usual one")

    def _add_factors(self, rope: Values, columns: int) -> None:
        """Each frequency is divided by one. Llama 3's scaling is stored in that form too."""
        frequencies, amplitude = self._rotary(rope, columns)
        if rope.get("short_factor") == rope.get("long_factor") and amplitude == 1:
            plain, _ = self._rotary(rope | {"rope_type": "default"}, columns)
            if self.architecture != "phi3":
                self.constants["rope_freqs.weight"] = plain / frequencies
                return
            rope = rope | dict.fromkeys(["short_factor", "long_factor"], plain / frequencies)
        for length in "long", "short":
            self.constants[f"rope_factors_{length}.weight"] = np.array(rope[f"{length}_factor"])
        self.keys |= {_TRAINED_KEY: rope[_TRAINED], "rope.scaling.attn_factor": amplitude}

    def _rotary(self, rope: Values, columns: int) -> tuple[np.ndarray, float]:
        """Its frequencies and its amplitude."""
        own = {"rope_parameters": rope | {"partial_rotary_factor": 1}}
        rotary = build_rotary(Config({**self.config.values, **own}), columns)
        return np.array(rotary.frequencies), rotary.amplitude
