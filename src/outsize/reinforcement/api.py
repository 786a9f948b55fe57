"""`outsize.rl`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from outsize.reinforcement.job import RlJob
from outsize.reinforcement.rewards import Reward, Rewards
from outsize.reinforcement.settings import RlSettings
from outsize.runtime.options import Options
from outsize.training.api import carry_out, taking_part
from outsize.training.data.shapes import parse_variables
from outsize.training.data.sources import Data
from outsize.training.outputs import Outputs
from outsize.training.settings import Settings


def rl(
    model: str | os.PathLike[str],
    data: Data,
    reward: Reward | Sequence[Reward],
    out: str | os.PathLike[str],
    *,
    reward_weights: str | Sequence[float] | None = None,
    num_generations: int = 8,
    max_completion_length: int = 256,
    temperature: float = 1.0,
    top_p: float = 1.0,
    beta: float = 0.0,
    loss: str = "dapo",
    epsilon: float | None = None,
    epsilon_high: float | None = None,
    num_iterations: int = 1,
    columns: str | Mapping[str, str] | None = None,
    chat_template_kwargs: str | Mapping[str, Any] | None = None,
    eval_data: Data | None = None,
    batch_size: int = 8,
    lr: float | None = None,
    lr_scheduler: str = "linear",
    warmup_steps: int = 0,
    weight_decay: float = 0.0,
    max_grad_norm: float = 1.0,
    epochs: float | None = None,
    max_steps: int | None = None,
    max_length: int | None = None,
    seed: int = 0,
    shuffle: bool = True,
    lora_rank: int | None = None,
    lora_alpha: float | None = None,
    save_steps: int | None = None,
    save_dtype: str = "fp32",
    eval_steps: int | None = None,
    tensorboard: bool = False,
    dry_run: bool = False,
    ram: str | int | None = None,
    disk: str | int | None = None,
    weights: str | None = None,
    kv_cache: str = "f16",
    device: str = "auto",
    threads: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    vram: str | int | None = None,
    placement: str | None = None,
    portable_math: bool = False,
    parallel: str | None = None,
) -> Path:
    """Trains `model` on `reward` into the folder `out`, or resumes the run there, and gives that
    folder. The options are those of the command line: see docs/rl.md.
    """
    options = Options.for_training(
        placement, ram=ram, disk=disk, weights=weights, kv_cache=kv_cache, device=device,
        threads=threads, cache_dir=cache_dir, vram=vram, portable_math=portable_math,
        parallel=parallel,
    )  # fmt: skip
    lr = (1e-5 if lora_rank else 1e-6) if lr is None else lr
    settings = Settings.parse(
        batch_size, lr, lr_scheduler, warmup_steps, weight_decay, max_grad_norm,
        epochs, max_steps, max_length, seed, shuffle, lora_rank, lora_alpha,
    )  # fmt: skip
    own = RlSettings.parse(
        num_generations, max_completion_length, temperature, top_p, beta, loss,
        epsilon, epsilon_high, num_iterations,
    )  # fmt: skip
    outputs = Outputs.parse(save_steps, save_dtype, eval_steps, eval_data is not None, tensorboard)
    variables = parse_variables(chat_template_kwargs)
    rewards = Rewards(reward, reward_weights)
    with taking_part(out, options, "rl") as (folder, options):
        job = RlJob(os.fspath(model), folder, options, settings, outputs, own, rewards, variables)
        carry_out(job, data, eval_data, columns, dry_run)
    return Path(out).expanduser().absolute()
