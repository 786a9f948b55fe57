"""16 sequences that mix 8 adapters: against PEFT, against each alone, and against the base."""

import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks import setting
from benchmarks.parity import QUESTIONS
from outsize import CompletionOutput, SamplingParams
from outsize.engine.engine import Engine
from outsize.measuring import speed
from outsize.runtime.options import Options

NAMES = [f"adapter-{number}" for number in range(8)]
MIXED = NAMES * 2
Case = tuple[list[int], str | None]


def make_adapters(model: str, folder: Path) -> PeftModel:
    """Random, and strong enough that one adapter cannot pass for another."""
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(setting.checkpoint(model), dtype=torch.float32)
    config = LoraConfig(r=16, lora_alpha=8, target_modules="all-linear", init_lora_weights=False)
    oracle = get_peft_model(base, config, NAMES[0])
    for name in NAMES[1:]:
        oracle.add_adapter(name, config)
    oracle.save_pretrained(folder)
    return oracle.eval()


def replies(engine: Engine, cases: list[Case]) -> list[CompletionOutput]:
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=5)
    requests = [engine.submit(tokens, params, adapter=name) for tokens, name in cases]
    while engine.busy:
        engine.step()
    return [request.result.outputs[0] for request in requests]


@torch.no_grad()
def distance(oracle: PeftModel, case: Case, reply: CompletionOutput) -> tuple[float, int]:
    """The largest gap in log-probability, and how many greedy tokens differ."""
    prompt, name = case
    oracle.set_adapter(name)
    logits = oracle(torch.tensor([prompt + reply.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
    steps = zip(logits.log_softmax(-1), reply.logprobs or [], strict=True)
    gap = max(abs(float(row[t]) - s.logprob) for row, scores in steps for t, s in scores.items())
    return gap, int((logits.argmax(-1) != torch.tensor(reply.token_ids)).sum())


def main() -> None:
    arguments = setting.parser(__doc__).parse_args()
    setting.print_machine()
    arguments.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
        oracle, options = (
            make_adapters(arguments.model, Path(folder)),
            Options.parse(lora=folder, speculation="off"),
        )
        with closing(Engine.open(arguments.model, options)) as engine:
            prompts = [engine.tokenizer.encode(question) for question in QUESTIONS[:2]]
            cases: list[Case] = [(prompt, name) for prompt in prompts for name in NAMES]
            assert max(map(len, prompts)) <= 16  # So that no page is reused below.
            together = replies(engine, cases)
            same = together == [replies(engine, [case])[0] for case in cases]
            print(f"The same bits as each alone: {setting.verdict(same)}", flush=True)
            rates = [
                [speed.decode(engine, 16, 16, 12, names) for names in (MIXED, None)]
                for _ in range(3)
            ]
            mixed, base = map(median, zip(*rates, strict=True))
            print(
                f"Decode of 16: {mixed:.1f} tokens/s against the base's {base:.1f}, "
                f"{mixed / base:.2f}x; target 0.8x: {setting.verdict(mixed >= 0.8 * base)}"
            )
    gaps, different = zip(*map(distance, [oracle] * 16, cases, together), strict=True)
    wrong = distance(oracle, cases[1], together[0])[0]
    print(
        f"Against PEFT: {sum(different)} of {8 * len(cases)} greedy tokens differ, and logprobs by "
        f"at most {max(gaps):.1e}. Under the wrong adapter they differ by {wrong:.1f}"
    )


if __name__ == "__main__":
    main()
