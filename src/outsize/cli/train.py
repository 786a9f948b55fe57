"""`outsize train` and `outsize merge`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from outsize.cli.options import (
    DATA_PARALLEL,
    GPU,
    Model,
    loading_without,
    option,
    own_rank,
    repeatable,
    with_options,
)
from outsize.cli.printing import notice
from outsize.errors import InputError

Data = Annotated[
    list[str],
    Option(
        metavar="FILE",
        help="JSONL, JSON, CSV, Parquet, a spreadsheet, a folder, or a data set's "
        "ID[:CONFIG[:SPLIT]]. Repeatable.",
    ),
]
Out = Annotated[Path, Option(metavar="DIR", help="For the checkpoints, and then the result.")]
Shuffle = Annotated[bool, Option(help="Whether each epoch has a new order.")]
Tensorboard = Annotated[bool, Option("--tensorboard", help="Also write its events.")]
SAVE_DTYPE = option(
    str, "fp32|bf16", "bf16 halves the size, but rounds small updates away. [default: fp32]"
)
TRAINING = {
    "columns": repeatable("ROLE=NAME,...", "Other columns, like user=question,assistant=answer."),
    "chat_template_kwargs": repeatable(
        "JSON", 'For the template, like {"enable_thinking": false}.'
    ),
    "eval_data": repeatable("FILE", "Rows to score after each epoch, and at the end. Repeatable."),
    "eval_steps": option(int, "N", "Score them every N steps instead."),
    "lora_rank": option(int, "N", "Train an adapter on all linear layers. [default: all weights]"),
    "lora_alpha": option(float, "X", "Scales the adapter by X / rank. [default: twice the rank]"),
    "batch_size": option(int, "N", "Rows in a step, whatever the memory. [default: 8]"),
    "lr": option(float, "X", "The learning rate. [default: 2e-5, or 2e-4 for an adapter]"),
    "lr_scheduler": option(str, "constant|linear|cosine", "How it decays. [default: linear]"),
    "warmup_steps": option(int, "N", "Steps in which it rises from zero. [default: 0]"),
    "weight_decay": option(float, "X", "AdamW's, on every trained weight. [default: 0]"),
    "max_grad_norm": option(float, "X", "Clips the global norm; 0 does not. [default: 1]"),
    "epochs": option(float, "X", "Passes over the data. [default: 1, or what --max-steps needs]"),
    "max_steps": option(int, "N", "Stop after N steps."),
    "max_length": option(int, "N", "Tokens kept of a row. [default: 2048, or the model's context]"),
    "seed": option(int, "N", "For the order of rows, and an adapter's start. [default: 0]"),
    "save_steps": option(int, "N", "Steps between checkpoints; 0 for none. [default: 10 minutes]"),
    "save_dtype": SAVE_DTYPE,
}


def combined(given: dict[str, Any]) -> dict[str, Any]:
    """With one value for each option that may be repeated, as the Python interface takes it."""
    from outsize.training.data.shapes import parse_variables

    merged = {n: ",".join(given[n]) for n in ("columns", "reward_weights") if n in given}
    if objects := given.get("chat_template_kwargs"):
        variables = {k: v for each in objects for k, v in parse_variables(each).items()}
        return given | merged | {"chat_template_kwargs": variables}
    return given | merged


@with_options(training=TRAINING, loading=loading_without("max_model_len") | GPU | DATA_PARALLEL)
def train(
    model: Model,
    data: Data,
    out: Out,
    shuffle: Shuffle = True,
    tensorboard: Tensorboard = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show the trained tokens and the plan, and stop.")
    ] = False,
    *,
    training: dict[str, Any],
    loading: dict[str, Any],
) -> None:
    """Fine-tune a model, in full or with LoRA. The same command resumes."""
    from outsize.training import api

    training |= {"shuffle": shuffle, "tensorboard": tensorboard, "dry_run": dry_run}
    folder = api.train(model, data, out, **combined(training), **loading)
    if not (dry_run or own_rank(loading)):
        notice(f"The {'adapter' if 'lora_rank' in training else 'model'} is in {folder}")


@with_options(
    saving={"save_dtype": SAVE_DTYPE},
    loading=loading_without("kv_cache", "max_model_len", "device"),
)
def merge(
    names: Annotated[
        list[str],
        Argument(metavar="[MODEL] ADAPTER", help="By default, the model that the adapter names."),
    ],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the merged model.")],
    *,
    saving: dict[str, Any],
    loading: dict[str, Any],
) -> None:
    """Fold a LoRA adapter into its model."""
    if len(names) > 2:
        raise InputError("Name one adapter, after its model if need be.")
    from outsize.checkpoint.adapters import base_model
    from outsize.runtime.options import Options
    from outsize.training import merge

    adapter, out = Path(names[-1]).expanduser().absolute(), out.expanduser().resolve()
    model = names[0] if names[1:] else base_model(adapter)
    merge.merge(model, adapter, out, Options.parse(**loading), saving.get("save_dtype", "fp32"))
    notice(f"The model is in {out}")
