"""`outsize train`, `outsize rl` and `outsize merge`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import outsize
from outsize.cli.options import Given, Model, own_rank
from outsize.cli.printing import notice
from outsize.errors import InputError
from outsize.options.rl import RlOptions
from outsize.options.training import MergeOptions, SupervisedOptions

_DATA = Option(
    metavar="FILE",
    help="JSONL, JSON, CSV, Parquet, a spreadsheet, a folder, or a data set's "
    "ID[:CONFIG[:SPLIT]]. Repeatable.",
)
Data = Annotated[list[str], _DATA]
Reward = Annotated[
    list[str] | None,
    Option(metavar="SPEC", help="FILE.py:FUNCTION, number[:COLUMN] or regex:PATTERN. Repeatable."),
]
Out = Annotated[Path, Option(metavar="DIR", help="For the checkpoints, and then the result.")]


def train(model: Model, data: Data, out: Out, given: Given[SupervisedOptions]) -> None:
    """Fine-tune a model, in full or with LoRA. The same command resumes."""
    _announce(outsize.train(model, data, out, **given), given)


def rl(
    model: Model,
    *,
    data: Annotated[list[str] | None, _DATA] = None,  # An environment may stand in for these two.
    reward: Reward = None,
    out: Out,
    given: Given[RlOptions],
) -> None:
    """Train a model on rewards, with GRPO or a variant. The same command resumes."""
    _announce(outsize.rl(model, data, reward, out, **given), given)


def _announce(folder: Path, given: dict[str, Any]) -> None:
    if not (given.get("dry_run") or own_rank(given)):
        from outsize.checkpoint.adapters import is_adapter

        notice(f"The {'adapter' if is_adapter(folder) else 'model'} is in {folder}")


def merge(
    adapter: Annotated[
        list[str],
        Argument(metavar="[MODEL] ADAPTER", help="By default, the model that the adapter names."),
    ],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the merged model.")],
    given: Given[MergeOptions],
) -> None:
    """Fold a LoRA adapter into its model."""
    if len(names := adapter) > 2:
        raise InputError("Name one adapter, after its model if need be.")
    from outsize.checkpoint.adapters import base_model
    from outsize.runtime.options import Options
    from outsize.training import merge

    folder, out = Path(names[-1]).expanduser().absolute(), out.expanduser().resolve()
    model = names[0] if names[1:] else base_model(folder)
    merge.merge(model, folder, out, Options.of(given.parsed), given.parsed.save_dtype)
    notice(f"The model is in {out}")
