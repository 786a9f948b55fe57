"""Compressed bf16: its size, its speed in memory against the drive's, and what streaming gains."""

from contextlib import closing
from statistics import median

from benchmarks import setting
from outsize.engine.engine import Engine
from outsize.measuring import speed
from outsize.planning.probe import probe_drive
from outsize.runtime.loading import pack
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.options import Options

TOKENS = 16


def main() -> None:
    parser = setting.parser(__doc__)
    parser.add_argument("--ram", default="2GiB")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    setting.print_machine()
    folders = [
        pack(ModelFiles(arguments.model, Options.parse(ram=arguments.ram, compression=mode)))
        for mode in ("auto", "off")
    ]
    size, plain = ((folder / "weights.outsize").stat().st_size for folder in folders)
    print(
        f"{size / plain:.2%} of bf16. Target at most 72%: {setting.verdict(size <= 0.72 * plain)}"
    )

    def rates(folder: object, ram: str | None) -> tuple[float, float, float]:
        with closing(Engine.open(str(folder), Options.parse(ram=ram, speculation="off"))) as engine:
            speed.decode(engine, 1, 1, 1)
            one, eight = speed.decode(engine, 1, 1, TOKENS), speed.decode(engine, 8, 1, TOKENS // 2)
            return one, eight, speed.prefill(engine, 128)

    for ram in None, arguments.ram:
        rounds = [[rates(folder, ram) for folder in folders] for _ in range(arguments.rounds)]
        for place, work in enumerate(["decode", "decode of 8", "prefill of 128"]):
            own, other = (median(each[side][place] for each in rounds) for side in (0, 1))
            where = f"--ram {ram}" if ram else "In memory"
            print(f"{where}, {work}: {own:.2f} tokens/s against {other:.2f}, {own / other:.2f}x")
        if ram is None:
            expanded = size * median(each[0][0] for each in rounds)
            drive = probe_drive(folders[0] / "weights.outsize", seconds=0.5).bytes_per_second
            print(
                f"Decoding takes in {expanded / 1e9:.1f} GB/s, and the drive gives "
                f"{drive / 1e9:.1f}. It keeps up: {setting.verdict(expanded >= drive)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
