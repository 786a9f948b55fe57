import torch
from peft import LoraConfig, get_peft_model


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
