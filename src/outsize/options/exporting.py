"""The options of `export`."""

import os

from outsize.options.declaring import Default, Parsed, option
from outsize.options.kinds import FLAG, Kind
from outsize.options.loading import ResourceOptions, StrPath

# Those that the `gguf` library can round to.
GGUF_TYPES = (
    *("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0"),
    *("MXFP4", "TQ2_0", "TQ1_0"),
)


class ExportOptions(ResourceOptions):
    """The options of `export`."""

    type: str | None = option(
        Default("the model's own, or F32 for a LoRA"),
        Kind("TYPE", str, lambda name, _: str(name)),
        f"One of {', '.join(GGUF_TYPES)}.",
    )
    merge: bool = option(False, FLAG, "Write an adapter's model, with the adapter folded in.")
    base: Parsed[StrPath | None, str | None] = option(
        Default("the one that it names"),
        Kind("MODEL", str, lambda model, _: os.fspath(model)),
        "An adapter's model.",
    )
