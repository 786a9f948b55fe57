from typing import Any

from outsize.options import training

Outputs: Any = lambda *_: training.Outputs()  # noqa: E731
