"""`original` weights against `transformers` in fp32: greedy tokens, and KL divergence."""

from contextlib import closing
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks import ours, setting
from outsize import SamplingParams
from outsize.engine.engine import Engine
from outsize.runtime.options import Options

QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "A train covers 150 km in 2.5 hours. How long does it take for 210 km? Think step by step.",
    "Erzähle eine kurze Geschichte über einen Fuchs. 🦊",
)


class Parity(NamedTuple):
    tokens: int
    different: int
    widest_tie: float  # How much likelier `transformers` finds its own choice, at worst.
    mean_kl: float


def divergence(reference: Tensor, other: Tensor) -> Tensor:
    """KL(reference, other) for each row of log-probabilities."""
    reference, other = reference.double().log_softmax(-1), other.double().log_softmax(-1)
    return (reference.exp() * (reference - other)).sum(-1)


@torch.no_grad()
def measure(model: str, max_tokens: int, kv_cache: str = "f16") -> Parity:
    """`transformers` scores our replies, so one near-tie does not hide the tokens after it."""
    oracle = AutoModelForCausalLM.from_pretrained(setting.checkpoint(model), dtype=torch.float32)
    gaps, divergences = [], []
    with closing(Engine.open(model, Options.parse(kv_cache=kv_cache))) as engine:
        for question in QUESTIONS:
            messages = [{"role": "user", "content": question}]
            prompt = engine.template.prompt(messages).tokens
            request = engine.submit(prompt, SamplingParams(temperature=0, max_tokens=max_tokens))
            while engine.busy:
                engine.step()
            reply = request.result.outputs[0].token_ids
            tokens = prompt + reply[:-1]
            expected = oracle(torch.tensor([tokens])).logits[0, -len(reply) :].log_softmax(-1)
            gaps.append(expected.amax(-1) - expected[range(len(reply)), reply])
            actual = ours.logprobs(engine, tokens, range(len(prompt) - 1, len(tokens)))
            divergences.append(divergence(expected, actual))
    gap, mean_kl = torch.cat(gaps), float(torch.cat(divergences).mean())
    return Parity(len(gap), int(gap.count_nonzero()), float(gap.max()), mean_kl)


def main() -> None:
    parser = setting.parser(__doc__)
    parser.add_argument("--kv-cache", default="f16")
    arguments = parser.parse_args()
    setting.print_machine()
    parity = measure(arguments.model, 128, arguments.kv_cache)
    print(f"{parity.different} of {parity.tokens} greedy tokens differ", end="")
    print(f", by at most {parity.widest_tie:.1e} in log-probability")
    print(
        f"Mean KL {parity.mean_kl:.1e}; target under 1e-4: {setting.verdict(parity.mean_kl < 1e-4)}"
    )


if __name__ == "__main__":
    main()
