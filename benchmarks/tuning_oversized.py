"""Full fine-tuning with more state than the machine has memory, at about 4,096 tokens a step."""

import math

from benchmarks import setting, tuning_runs
from outsize.checkpoint.safetensors_file import read_header
from outsize.system.sizes import format_size, parse_size


def main() -> None:
    parser = tuning_runs.parser(__doc__)
    parser.add_argument("--ram", default="2GiB")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--save-steps", type=int, default=1)
    arguments = parser.parse_args()
    setting.print_machine()
    shards = setting.checkpoint(arguments.model).glob("*.safetensors")
    parameters = sum(math.prod(t.shape) for path in shards for t in read_header(path).values())
    options = ["--ram", arguments.ram, "--batch-size", 19, "--max-steps", arguments.steps]
    before = tuning_runs.fma_gflops(arguments.work)
    run = tuning_runs.ours(
        arguments.model, arguments, *options, "--save-steps", arguments.save_steps
    )
    after = tuning_runs.fma_gflops(arguments.work)
    print(run.report, *run.steps, sep="\n")
    waits = run.total("io_wait_seconds") / run.total("seconds")
    gflops = 6e-9 * parameters * run.tokens_per_second
    share, within = gflops / max(before, after), run.peak < parse_size(arguments.ram, "--ram")
    print(f"Peak {format_size(run.peak)} ({run.peak:,} bytes): {setting.verdict(within)}")
    print(f"The loss falls: {setting.verdict(run.steps[-1]['loss'] < run.steps[0]['loss'])}")
    print(f"I/O waits take {waits:.1%} of the time. Target 8%: {setting.verdict(waits < 0.08)}")
    print(
        f"{run.tokens_per_second:.1f} tokens/s are {gflops:.0f} GFLOP/s, {share:.0%} of the FMA "
        f"rate ({before:.0f} before, {after:.0f} after). "
        f"Target 50%: {setting.verdict(share >= 0.5)}"
    )


if __name__ == "__main__":
    main()
