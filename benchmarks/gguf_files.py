"""Speed and quality on llama.cpp's own files of real models, beside llama.cpp's."""

import argparse
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks import quality, setting
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.resident import MIXTURE, compare, decode, prefill
from outsize.engine.engine import Engine
from outsize.measuring import speed
from outsize.runtime.options import Options

KINDS = "Q2_K", "Q3_K_M", "IQ2_XS", "IQ3_S", "IQ4_XS", "Q4_K_M", "Q6_K"
CALIBRATED = "IQ1", "IQ2", "IQ3_XXS"  # The quantiser refuses these without an importance matrix.


def run(llama: LlamaCpp, model: str, kind: str, arguments: argparse.Namespace) -> None:
    path = llama.gguf(model, kind, arguments.text if kind.startswith(CALIBRATED) else None)
    print(path.name, flush=True)
    with closing(Engine.open(str(path), Options.parse(speculation="off"))) as engine:
        speed.prefill(engine, 64)
        for line in (prefill(1.5), decode(1.2)) if arguments.rounds else ():
            peer = [partial(getattr(each, line.method), *line.sizes) for each in llama.every(path)]
            compare(line, engine, {"llama.cpp": peer}, arguments.rounds)
        if arguments.windows:
            ours, theirs = quality.divergences(
                engine, llama, path, model, arguments.text, arguments.windows
            )
            print(
                f"  Mean KL: {ours:.5f} against {theirs:.5f}, {ours / theirs:.3f}x; target at most "
                f"1.02x: {setting.verdict(ours <= 1.02 * theirs)}",
                flush=True,
            )


def main() -> None:
    parser = setting.parser(__doc__, with_model=False)
    parser.add_argument("--model", action="append", help="default: the 1.7B and a small mixture")
    parser.add_argument("--kind", action="append", help=f"default: {', '.join(KINDS)}")
    parser.add_argument("--text", type=Path, required=True, help="WikiText-2's test split")
    parser.add_argument("--windows", type=int, default=4, help="of 512 tokens each, for KL")
    parser.add_argument("--rounds", type=int, default=3, help="0 measures KL alone")
    arguments = parser.parse_args()
    setting.print_machine()
    llama = LlamaCpp(arguments.work)
    for model in arguments.model or (setting.MODEL, MIXTURE):
        for kind in arguments.kind or KINDS:
            run(llama, model, kind, arguments)


if __name__ == "__main__":
    main()
