"""The errors for what a GGUF file, or llama.cpp, has no room for."""

from typing import Any

from outsize.errors import ModelError
from outsize.models.config import Config


def unwritable(reason: str) -> ModelError:
    """For what llama.cpp's own converter may know."""
    return ModelError(
        f"Cannot write this model as GGUF: {reason}. Try llama.cpp's convert_hf_to_gguf.py on its "
        "folder, after `outsize merge` if it is an adapter."
    )


def unrunnable(reason: str) -> ModelError:
    return ModelError(
        f"llama.cpp would not run this model as it is: {reason}. Serve it with Outsize, or from "
        "its safetensors."
    )


def require(config: Config, **settings: Any) -> None:
    """Refuses other values of what llama.cpp takes for granted. An absent setting is fine."""
    for name, wanted in settings.items():
        if (value := config.get(name, wanted)) != wanted:
            raise unrunnable(f"its {name} is {value!r}, and there it is always {wanted!r}")
