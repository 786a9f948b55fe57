"""Decoding quantised safetensors checkpoints, as a share of memory bandwidth."""

import shutil
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median

from safetensors.torch import load_file

from benchmarks import setting
from outsize.engine.engine import Engine
from outsize.measuring import speed
from outsize.planning.limits import READ_BYTES, probe_bandwidth
from outsize.runtime.options import Options
from outsize.system.processor import Processor
from tests.support import quantising

KINDS = "awq-g128", "ct-int4-g32", "ct-w8a8-channel"  # GPTQ's are held as AWQ's are.


def write(source: Path, kind: str, folder: Path) -> None:
    config, method, _ = quantising.KINDS[kind]
    tensors = {}
    for shard in source.glob("*.safetensors"):
        for name, tensor in load_file(shard).items():
            tensors |= method(name, tensor)[0] if "_proj" in name else {name: tensor}
    for path in source.glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    quantising.write(folder, tensors, config)


def measure(folder: Path, kind: str, rounds: int) -> None:
    rates, bandwidths = [], []
    with closing(Engine.open(str(folder), Options.parse(speculation="off"))) as engine:
        size = engine.runner.plan.weights
        speed.prefill(engine, 64)
        for _ in range(rounds):
            rates.append(setting.undisturbed(lambda: speed.decode(engine, 1, 1, 32)))
            bandwidths.append(probe_bandwidth(Processor.detect(), READ_BYTES))
    share = median(rate * size / each for rate, each in zip(rates, bandwidths, strict=True))
    print(
        f"{kind}, {size / 1e9:.2f} GB: {median(rates):.1f} tokens/s, {share:.1%} of "
        f"{median(bandwidths) / 1e9:.1f} GB/s; target 70%: {setting.verdict(share >= 0.7)}",
        flush=True,
    )


def main() -> None:
    parser = setting.parser(__doc__)
    parser.add_argument(
        "--kind", action="append", choices=quantising.KINDS, help=f"default: {', '.join(KINDS)}"
    )
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    setting.print_machine()
    arguments.work.mkdir(parents=True, exist_ok=True)
    for kind in arguments.kind or KINDS:
        with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
            write(setting.checkpoint(arguments.model), kind, Path(folder))
            measure(Path(folder), kind, arguments.rounds)


if __name__ == "__main__":
    main()
