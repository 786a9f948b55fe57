"""The small files of a tuned model: its source's, changed to say what training has taught."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from outsize.checkpoint.source import GENERATION_FILE, Source, token_ids
from outsize.system.files import has_byte_order_mark, read_json, read_text, write_atomically

_TOKENIZER_CONFIG, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"


class SideFiles:
    """A model's small files but `config.json`. With `text`, the tokenizer is that source's."""

    def __init__(self, source: Source, text: Source | None = None) -> None:
        self._config, text = source.config(), text or source
        self._files: dict[str, Path | dict[str, Any] | str] = {
            str(path.relative_to(text.folder)): path for path in text.side_files()
        }
        self._files.pop("config.json", None)
        if (source.folder / GENERATION_FILE).exists():
            self._files[GENERATION_FILE] = source.folder / GENERATION_FILE
        # Only a multimodal model's processor reads that file.
        has_own = _TEMPLATE in self._files or self._json(_TOKENIZER_CONFIG).get("chat_template")
        if not has_own and (template := self._json("chat_template.json").get("chat_template")):
            self.use_template(str(template))

    @property
    def eos_token_ids(self) -> list[int]:
        return token_ids((self._config | self._json(GENERATION_FILE)).get("eos_token_id"))

    @property
    def template(self) -> object:
        stated = self._files.get(_TEMPLATE) or self._json(_TOKENIZER_CONFIG).get("chat_template")
        return read_text(stated) if isinstance(stated, Path) else stated

    def stop_at(self, ids: Sequence[int]) -> None:
        """Adds them to the tokens that end a reply, in front."""
        own = {key: self._config.get(key) for key in ("bos_token_id", "pad_token_id")}
        settings = self._json(GENERATION_FILE) or {k: x for k, x in own.items() if x is not None}
        known = self.eos_token_ids
        if not {*ids} <= {*known}:
            settings.pop("_from_model_config", None)  # With it, `transformers` may ignore the file.
            settings["eos_token_id"] = [*dict.fromkeys([*ids, *known])]
            self._files[GENERATION_FILE] = settings

    def name_eos(self, token: str) -> None:
        """For the engines that stop only at the tokenizer's `eos_token`."""
        if self._json(_TOKENIZER_CONFIG).get("add_eos_token"):
            return  # Every prompt would end with it.
        for name in {_TOKENIZER_CONFIG, *self._files.keys() & {"special_tokens_map.json"}}:
            self._files[name] = self._json(name) | {"eos_token": token}

    def use_template(self, template: str) -> None:
        """Engines look in different places, so no other is left."""
        self._files = {name: x for name, x in self._files.items() if "chat_template" not in name}
        self._files[_TEMPLATE] = template
        if "chat_template" in (settings := self._json(_TOKENIZER_CONFIG)):
            self._files[_TOKENIZER_CONFIG] = settings | {"chat_template": template}

    def write(self, out: Path) -> None:
        for name, content in self._files.items():
            (out / name).parent.mkdir(exist_ok=True)
            if isinstance(content, dict):
                write_json(out / name, content)
            elif isinstance(content, str):
                write_atomically(out / name, content.encode())
            elif has_byte_order_mark(content):  # `transformers` cannot read such a file.
                write_atomically(out / name, read_text(content).encode())
            else:
                write_atomically(out / name, content.read_bytes())

    def _json(self, name: str) -> dict[str, Any]:
        content = self._files.get(name, {})
        assert not isinstance(content, str)
        return read_json(content) if isinstance(content, Path) else dict(content)


def write_json(path: Path, content: object) -> None:
    write_atomically(path, json.dumps(content, indent=2).encode() + b"\n")
