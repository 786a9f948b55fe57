"""The request rate that `outsize serve` and `llama-server` sustain on a trace, within the aims."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks import setting
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.server import Server
from outsize.measuring import latency, traces
from outsize.measuring.load import LoadGenerator

SLO = latency.Slo(ttft=3, tpot=0.1)
STEP = 1.15  # Between the rates that are tried.
# Slots, and the tokens in a step. Short steps keep streams smooth, and long ones prefill faster.
PEER_SETTINGS = (4, 32), (4, 512), (2, 64)


def sustains(url: str, name: str, arrivals: Sequence[traces.Arrival], rate: float) -> bool:
    target, schedule = LoadGenerator(url, None, None), traces.at_rate(arrivals, rate)
    run = latency.figures(setting.undisturbed(lambda: target.replay(schedule)), SLO)
    ttft, tpot = run["ttft"]["p90"], run["tpot"]["p90"]
    met = not (run["errors"] or run["cut_short"]) and ttft < SLO.ttft and tpot < SLO.tpot
    print(
        f"  {name} at {rate:.2f}/s: p90 TTFT {ttft:.2f} s, p90 TPOT {1000 * tpot:.0f} ms, "
        f"{run['prompt_tokens']:,} + {run['reply_tokens']:,} tokens: {setting.verdict(met)}",
        flush=True,
    )
    return met


def main() -> None:
    parser = setting.parser(__doc__)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--trace", type=Path, required=True, help="Azure's 2023 conversation trace")
    parser.add_argument("--rate", type=float, default=2, help="where Outsize's search starts")
    arguments = parser.parse_args()
    arrivals, peer = traces.read_trace(arguments.trace, 100, 0.25), LlamaCpp(arguments.work)
    setting.print_machine()
    options = "--weights=q8", "--no-prompt-cache", "--target-tpot=90ms"
    with Server(arguments.model, *options) as server:
        rate = arguments.rate
        if sustains(server.url, "Outsize", arrivals, rate):
            while sustains(server.url, "Outsize", arrivals, rate * STEP):
                rate *= STEP
        else:
            while not sustains(server.url, "Outsize", arrivals, rate := rate / STEP):
                pass
    kept_up = []
    for slots, tokens in PEER_SETTINGS:
        with peer.serving(peer.gguf(arguments.model, "Q8_0"), slots, tokens) as url:
            kept_up.append(
                sustains(url, f"llama-server -np {slots} -b {tokens}", arrivals, rate / 2)
            )
    print(
        f"Outsize sustains {rate:.2f}/s. Target, that the peer cannot sustain half: "
        f"{setting.verdict(not any(kept_up))}"
    )


if __name__ == "__main__":
    main()
