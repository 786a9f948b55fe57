"""The loss of 30 steps of full fine-tuning, against `transformers` with `torch.optim.AdamW`."""

from benchmarks import setting, tuning_runs


def main() -> None:
    parser = tuning_runs.parser(__doc__)
    parser.set_defaults(model=tuning_runs.SMALL_MODEL)
    arguments = parser.parse_args()
    options = "--max-steps", 30, "--batch-size", 2
    ours = tuning_runs.ours(arguments.model, arguments, *options).steps
    theirs = tuning_runs.peer(arguments.model, arguments, *options).steps
    gap = max(abs(a["loss"] / b["loss"] - 1) for a, b in zip(ours, theirs, strict=True))
    print(f"The loss goes from {ours[0]['loss']:.4f} to {ours[-1]['loss']:.4f}.")
    print(f"Its largest relative gap is {gap:.1e}. Target 1%: {setting.verdict(gap < 0.01)}")


if __name__ == "__main__":
    main()
