"""A GGUF file's keys for its architecture, and the settings that all families read from them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from outsize.checkpoint.gguf.file import GgufHeader, read_small

Values = dict[str, Any]
_MAX_LAYERS, _MAX_FACTORS = 4096, 1024
# Such tables give the key for each setting of a config, to reading and to exporting alike.
YARN = {x: f"rope.scaling.yarn_{x}" for x in ("beta_fast", "beta_slow", "truncate")}
YARN["attention_factor"] = "rope.scaling.yarn_attn_factor"


class Keys:
    def __init__(self, header: GgufHeader, architecture: str) -> None:
        self.header, self._prefix = header, architecture

    def get(self, key: str, default: Any = None) -> Any:
        return self.header.values.get(f"{self._prefix}.{key}", default)

    def __getitem__(self, key: str) -> Any:
        return self.header.values[f"{self._prefix}.{key}"]

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.header.tensors)

    def each_has(self, name: str) -> list[bool]:
        """For each layer, whether it has that tensor."""
        return [f"blk.{layer}.{name}" in self.header.tensors for layer in range(self.layers)]

    def each(self, key: str, default: Any = None) -> list[Any]:
        """For each layer, a key that has either one value or one for each block."""
        value = self[key] if default is None else self.get(key, default)
        if isinstance(value, list) and len(value) < self.layers:
            raise ValueError(f"{key} is too short")
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def same(self, key: str, layers: Sequence[bool] | None = None) -> Any:
        """The one value that those layers have, or all do. None if there are no such layers."""
        pairs = zip(self.each(key), layers or [True] * self.layers, strict=True)
        if len(values := {value for value, counts in pairs if counts}) > 1:
            raise ValueError(f"{key} differs between layers")
        return values.pop() if values else None

    def named(self, names: Mapping[str, str], **defaults: Any) -> Values:
        """The settings of those names, each from its key. Those with `defaults` may be absent."""
        return {
            name: self.get(key, defaults[name]) if name in defaults else self[key]
            for name, key in names.items()
        }

    def floats(self, name: str) -> list[float]:
        stored = self.header.tensors[f"{name}.weight"]
        if stored.dtype != "F32" or stored.size > 4 * _MAX_FACTORS:
            raise ValueError(f"{name} is not a short list of floats")
        return list(np.frombuffer(read_small(stored, self.header.open_file), np.float32).tolist())

    @property
    def layers(self) -> int:
        """Without those for multi-token prediction."""
        count = self["block_count"] - self.get("nextn_predict_layers", 0)
        if not 0 < count <= _MAX_LAYERS:
            raise ValueError(f"it has {count} blocks")
        return int(count)

    @property
    def epsilon(self) -> float:
        """Nemotron-H's files may give it as a layer norm's."""
        other = self.get("attention.layer_norm_epsilon")
        key = "attention.layer_norm_rms_epsilon"
        return float(self[key] if other is None else self.get(key, other))

    @property
    def heads(self) -> int:
        return int(max(self.each("attention.head_count")))

    @property
    def head_dim(self) -> int:
        usual = self["embedding_length"] // self.heads
        return int(self.get("attention.key_length", usual))


def rope_of(keys: Keys) -> Values:
    kind, trained = keys.get("rope.scaling.type", "none"), "rope.scaling.original_context_length"
    rope = {
        "rope_type": "default" if kind == "none" else kind,
        "rope_theta": keys.get("rope.freq_base", 1e4),
    }
    if kind != "none":
        rope["factor"] = keys.get("rope.scaling.factor", 1.0)
    if kind == "yarn":
        for name, key in YARN.items():
            if (value := keys.get(key)) is not None:
                rope[name] = value
        rope["original_max_position_embeddings"] = keys[trained]
    if sections := keys.get("rope.dimension_sections"):
        rope["mrope_section"] = sections[:3]
    # Llama 3's scaling is stored as a factor for each frequency, which is LongRoPE's form.
    names = ["rope_factors_short", "rope_factors_long"]
    if keys.has("rope_freqs.weight"):
        names = ["rope_freqs"] * 2
    if keys.has(f"{names[0]}.weight"):
        first = keys.get(trained, keys["context_length"])
        rope |= {
            "rope_type": "longrope",
            "short_factor": keys.floats(names[0]),
            "long_factor": keys.floats(names[1]),
            "factor": keys["context_length"] / first,
            "attention_factor": keys.get("rope.scaling.attn_factor", 1.0),
            "original_max_position_embeddings": first,
        }
    return rope


def partly_rotated(keys: Keys) -> Values:
    share = keys.get("rope.dimension_count", keys.head_dim) / keys.head_dim
    return {"rope_parameters": rope_of(keys) | {"partial_rotary_factor": share}}
