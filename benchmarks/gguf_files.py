"""Perplexity and speed on llama.cpp's own files, beside llama.cpp's."""

from contextlib import closing
from pathlib import Path

from benchmarks import setting
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.resident import SMALL
from outsize import SamplingParams
from outsize.engine.engine import Engine
from outsize.measuring import speed
from outsize.runtime.options import Options

KINDS, WINDOW = ("Q8_0", "Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K"), 512


def compare(llama: LlamaCpp, path: Path, text: Path, windows: int, timed: bool) -> str:
    tokens, logprobs = llama.logprobs(path, text, windows, WINDOW)
    theirs = logprobs.gather(2, tokens[:, WINDOW // 2 + 1 :, None]).mean().neg().exp().item()
    with closing(Engine.open(str(path), Options.parse(speculation="off"))) as engine:
        params = SamplingParams(max_tokens=0, prompt_logprobs=0)
        results = [engine.submit(row, params).result for row in tokens.tolist()]
        while engine.busy:
            engine.step()
        scores = [
            result.prompt_logprobs[place][result.prompt_token_ids[place]].logprob
            for result in results
            for place in range(WINDOW // 2 + 1, WINDOW)
        ]
        ours = logprobs.new_tensor(scores).mean().neg().exp().item()
        own = engine.tokenizer.encode(text.read_bytes().decode()[: 8 * tokens.numel()])[
            : tokens.numel()
        ]
        report = (
            f"perplexity {ours:.3f} against {theirs:.3f}, {ours / theirs - 1:+.2%}. Target 1%: "
            f"{setting.verdict(abs(ours / theirs - 1) < 0.01)}. "
            f"Tokens {'agree' if own == tokens.flatten().tolist() else 'DIFFER'}"
        )
        if timed:
            peer = llama.on(path, "on")
            report += f". Prefill {speed.prefill(engine, 512):.1f} against {peer.prefill(512):.1f}"
            report += (
                f", decode {speed.decode(engine, 1, 1, 32):.1f} against {peer.decode(1, 1, 32):.1f}"
            )
    return report


def main() -> None:
    parser = setting.parser(__doc__, with_model=False)
    parser.add_argument("--model", action="append", help="default: the 135M and the 1.7B")
    parser.add_argument("--kind", action="append", choices=KINDS, help="default: all of them")
    parser.add_argument("--text", type=Path, required=True, help="WikiText-2's test split")
    parser.add_argument("--windows", type=int, default=4, help=f"of {WINDOW} tokens each")
    parser.add_argument("--timed", action="store_true", help="also time one round of each")
    arguments = parser.parse_args()
    setting.print_machine()
    llama = LlamaCpp(arguments.work)
    for model in arguments.model or (SMALL, setting.MODEL):
        for path in (llama.gguf(model, kind) for kind in arguments.kind or KINDS):
            report = compare(llama, path, arguments.text, arguments.windows, arguments.timed)
            print(f"{path.name}: {report}", flush=True)


if __name__ == "__main__":
    main()
