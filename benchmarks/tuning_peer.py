"""The peer for training: `transformers` and PEFT in fp32, one row at a time, so nothing is padded
or recomputed, with fused AdamW. It prints a line of JSON for each step."""

import argparse
import itertools
import json
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, get_scheduler


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-steps", type=int, required=True)
    parser.add_argument("--lora-rank", type=int)
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).train()
    if rank := arguments.lora_rank:
        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        model = get_peft_model(model, config)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, 2e-4 if rank else 2e-5, weight_decay=0, fused=True)
    scheduler = get_scheduler("linear", optimiser, 0, arguments.max_steps)

    def labelled(line: str) -> tuple[torch.Tensor, torch.Tensor]:
        row = json.loads(line)
        turns = [{"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
        turns.append({"role": "assistant", "content": row["answer"]})
        ids = tokenizer.apply_chat_template(turns, return_dict=False)
        labels = [-100] * len(prompt) + ids[len(prompt) : -1] + [-100]  # The last is a line break.
        return torch.tensor([ids]), torch.tensor([labels])

    rows = map(labelled, arguments.gsm8k.read_text().splitlines())
    for _ in range(arguments.max_steps):
        batch = list(itertools.islice(rows, arguments.batch_size))
        count, total = sum(int((labels != -100).sum()) for _, labels in batch), 0.0
        started = time.perf_counter()
        for ids, labels in batch:
            loss = model(ids, labels=labels, num_items_in_batch=count, use_cache=False).loss
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        scheduler.step()
        optimiser.zero_grad()
        seconds, tokens = time.perf_counter() - started, sum(ids.numel() for ids, _ in batch)
        print(json.dumps({"loss": total, "tokens": tokens, "seconds": seconds}), flush=True)


if __name__ == "__main__":
    main()
