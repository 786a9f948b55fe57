import torch
from peft import LoraConfig, get_peft_model

from outsize import LLM
from support.driving import greedy, ids

ON_EXPERTS = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}


def save_adapter(model, folder, seed=0, dtype=torch.float32, **config):
    """Gives PEFT's own model, with a random adapter on `model`."""
    torch.manual_seed(seed)
    config = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | config
    adapted = get_peft_model(model, LoraConfig(**config)).eval()
    values = {
        name: p.detach().to(dtype) for name, p in adapted.named_parameters() if "lora_" in name
    }
    adapted.load_state_dict(values, strict=False)
    adapted.save_pretrained(folder, state_dict=values, save_embedding_layers=False)
    return adapted


@torch.no_grad()
def scores(model, tokens):
    """The log-probability of each token but the first, by `transformers`."""
    logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    return logprobs[range(len(tokens) - 1), tokens[1:]]


def served_scores(model, tokens, adapter=None):
    """The same, by us."""
    with LLM(model, lora={"a": adapter} if adapter else (), kv_cache="f32") as llm:
        (result,) = llm.generate(ids(tokens), greedy(0, prompt_logprobs=0), adapter=adapter and "a")
    return torch.tensor([next(iter(row.values())).logprob for row in result.prompt_logprobs[1:]])
