"""Training speed against a tuned `transformers` loop, on the same rows, in alternating rounds."""

from statistics import median

from benchmarks import setting, tuning_runs
from outsize.system.sizes import format_size


def main() -> None:
    parser = tuning_runs.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["full", "lora"])
    arguments = parser.parse_args()
    setting.print_machine()
    works = {
        "full": (tuning_runs.SMALL_MODEL, ["--max-steps", 4], {None: 1.3, "1.25GiB": 0.9}),
        "lora": (
            arguments.model,
            ["--max-steps", 2, "--batch-size", 4, "--lora-rank", 16],
            {"2GiB": 1.2},
        ),
    }
    for name, (model, options, targets) in works.items():
        if arguments.only not in (None, name):
            continue
        ratios: dict[str | None, list[float]] = {ram: [] for ram in targets}
        for _ in range(arguments.rounds):
            peer = tuning_runs.peer(model, arguments, *options)
            _print(f"{name}, the peer", peer)
            for ram in targets:
                run = tuning_runs.ours(model, arguments, *options, *(["--ram", ram] if ram else []))
                assert run.total("tokens") == peer.total("tokens")
                _print(f"{name}, --ram {ram}" if ram else f"{name}, no budget", run)
                ratios[ram].append(run.tokens_per_second / peer.tokens_per_second)
        for ram, target in targets.items():
            ratio, rounds = median(ratios[ram]), ", ".join(f"{r:.2f}" for r in ratios[ram])
            print(
                f"{model}, {name}, {ram or 'no budget'}: {ratio:.2f} times the peer ({rounds}). "
                f"Target {target}: {setting.verdict(ratio >= target)}"
            )


def _print(name: str, run: tuning_runs.Run) -> None:
    print(f"  {name}: {run.tokens_per_second:.1f} tokens/s, {format_size(run.peak)}", flush=True)


if __name__ == "__main__":
    main()
