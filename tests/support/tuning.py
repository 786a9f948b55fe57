"""Training data, a plain PyTorch loop as the oracle, and ways to look into a run."""

import json
import math
import random
import re
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file
from transformers import get_scheduler

import outsize
from outsize.checkpoint.hub import find_source
from outsize.checkpoint.namings import naming_of
from outsize.checkpoint.rows import SlabRows
from outsize.memory.weight import Role, Weight
from outsize.training.opening import first_factor
from outsize.training.trainer import Trainer
from support import driving, tiny


def chats(count, seed=0, longest=60):
    rng = random.Random(seed)

    def words():
        return "".join(rng.choices("abcdefgh ", k=rng.randint(1, longest))) + "."

    def turns():
        roles = ["user", "assistant"] * rng.choice([1, 1, 2])
        return [{"role": role, "content": words()} for role in roles]

    return [{"messages": turns()} for _ in range(count)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def labelled(tokenizer, messages):
    """Ids and labels, for a template that only ever appends, and ends a turn with a line break."""

    def ids(turns, **options):
        return tokenizer.apply_chat_template(turns, return_dict=False, **options)

    tokens = ids(messages)
    labels = [-100] * len(tokens)
    for place, message in enumerate(messages):
        if message["role"] == "assistant":
            start = len(ids(messages[:place], add_generation_prompt=True))
            end = len(ids(messages[: place + 1])) - 1
            labels[start:end] = tokens[start:end]
    return torch.tensor([tokens]), torch.tensor([labels])


def with_adapter(model, rank, alpha):
    """PEFT's model, starting where ours does."""
    from peft import LoraConfig, get_peft_model  # `make gpu-check` does without it.

    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    linear = [name for name in linear if "indexer" not in name and "o_a_proj" not in name]
    kind = "_attn" if model.config.model_type in tiny.MIXTURES else "proj"
    kind = "_attn" if getattr(model.config, "enable_moe_block", False) else kind
    if model.config.model_type == "nemotron_h":
        kind, linear = "proj", [name for name in linear if "out_proj" not in name]
    chosen = (name for name in linear if re.search(rf"{kind}|per_layer|hyper_con|\.ple\.", name))
    targets = "|".join(name for name in chosen if "kv_b" not in name)
    model = get_peft_model(model, LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets))
    for name, parameter in model.named_parameters():
        if "lora_A" in name:
            weight = Weight(name.replace(".default", ""), parameter.shape, Role.PROJECTION, None, 0)
            parameter.data.copy_(torch.from_numpy(first_factor(weight, 0)))
    return model


def reference_run(model, tokenizer, rows, *, batch_size, max_steps, lr, **options):
    """Gives each step's figures, and the first step's gradients."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimiser = torch.optim.AdamW(trained.values(), lr, weight_decay=options.get("weight_decay", 0))
    kind = options.get("lr_scheduler", "linear").replace("constant", "constant_with_warmup")
    scheduler = get_scheduler(kind, optimiser, options.get("warmup_steps", 0), max_steps)
    batches = [rows[first : first + batch_size] for first in range(0, len(rows), batch_size)]
    steps, gradients = [], None
    for step in range(max_steps):
        batch = [labelled(tokenizer, row["messages"]) for row in batches[step % len(batches)]]
        count, total = sum(int((labels != -100).sum()) for _, labels in batch), 0
        for tokens, labels in batch:
            loss = model(tokens, labels=labels, num_items_in_batch=count).loss
            loss.backward()
            total += loss.item()
        gradients = gradients or {_saved_name(n): _gradient(p) for n, p in trained.items()}
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), options.get("max_grad_norm", 1))
        figures = {"loss": total, "grad_norm": float(norm), "lr": scheduler.get_last_lr()[0]}
        steps.append(figures | {"tokens": sum(tokens.numel() for tokens, _ in batch)})
        optimiser.step()
        scheduler.step()
        optimiser.zero_grad()
    return steps, gradients, {_saved_name(name): p.detach() for name, p in trained.items()}


def _gradient(parameter):
    """None reaches an indexer."""
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()


def _saved_name(name):
    return name.replace(".default.", ".")


def records(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def metrics(out):
    """Those of the steps that were taken, without the scores of step 0."""
    return [record for record in records(out) if record["step"]]


def tensors(out):
    return {name: t for path in out.glob("*.safetensors") for name, t in load_file(path).items()}


def signature(out):
    """Every bit of a run's result."""
    steps = [(m["step"], m["loss"], m["grad_norm"], m["lr"], m["tokens"]) for m in metrics(out)]
    return steps, {path.name: hash(path.read_bytes()) for path in out.glob("*.safetensors")}


def smallest_budget(*arguments, **options):
    return driving.smallest_budget(lambda ram: outsize.train(*arguments, **options | {"ram": ram}))


def train_noting_gradients(*arguments, **options):
    """Gives the first step's gradients."""
    step, gradients = Trainer.step, {}

    def noting(trainer, *given):
        outcome, layout = step(trainer, *given), trainer.layout
        for weight in layout.trained if (first := not gradients) else ():
            parts = []
            for slab in weight.slabs:
                partition = layout.gradients[slab]
                rows = SlabRows(trainer.state.cpu).unpack(
                    weight, slab, trainer.memory.ram.hold(partition)
                )
                parts.append(
                    torch.zeros(rows.shape)
                    if trainer.memory.ram.is_empty(partition)
                    else torch.tensor(rows)
                )
                trainer.memory.ram.release(partition)
            gradients[weight.name] = torch.cat(parts)
        if first and not options.get("lora_rank"):
            naming, own = (
                naming_of(find_source(str(arguments[0]), Path()).config()),
                dict(gradients),
            )
            gradients.clear()
            for name, stack in naming.regroup(trainer.model.stored()).items():
                if stack.parts and stack.parts[0].name in own:
                    whole = _stacked(stack, [own[part.name] for part in stack.parts])
                    pieces = naming.pieces(name)
                    gradients.update(zip(pieces, whole.chunk(len(pieces)), strict=True))
        return outcome

    with mock.patch.object(Trainer, "step", noting):
        outsize.train(*arguments, **options)
    return gradients


def _stacked(stack, parts):
    turns = len(runs := stack.runs or [len(parts[0])])
    if len(parts) == 1:
        padding = parts[0].new_zeros(math.prod(stack.shape) - parts[0].numel())
        return torch.cat([parts[0].flatten(), padding]).view(stack.shape)
    pieces = [part.split(runs[place % turns]) for place, part in enumerate(parts)]
    matrices = [
        torch.cat(
            [run for turn in zip(*pieces[first : first + turns], strict=True) for run in turn]
        )
        for first in range(0, len(parts), turns)
    ]
    return torch.stack([x.T if stack.transposed else x for x in matrices]).view(stack.shape)


def as_stored(model, values, folder):
    """Under a checkpoint's names, which for experts are not those of `transformers` in memory."""
    model.save_pretrained(folder, state_dict={name: x.clone() for name, x in values.items()})
    return by_module(tensors(folder), model)


def by_module(values, model):
    """Under one spelling, since `save_pretrained` does not always keep to a real checkpoint's."""
    naming = naming_of(model.config.to_dict())
    return {naming.module_name(name): x for name, x in values.items()}
