"""The settings that decide what a run computes. Resuming needs every one to be the same."""

from dataclasses import dataclass

from outsize.checkpoint.adapters import MAX_RANK
from outsize.errors import InputError
from outsize.options.checks import choose, number, whole

SCHEDULERS = ("constant", "linear", "cosine")
DEFAULT_MAX_LENGTH = 2048
MAX_BATCH_SIZE = 1 << 16


@dataclass(frozen=True)
class Settings:
    batch_size: int
    lr: float
    lr_scheduler: str
    warmup_steps: int
    weight_decay: float
    max_grad_norm: float
    epochs: float | None
    max_steps: int | None
    max_length: int | None
    seed: int
    shuffle: bool
    lora_rank: int | None
    lora_alpha: float | None

    @classmethod
    def parse(
        cls,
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
    ) -> "Settings":
        if lora_rank is not None:
            lora_rank = whole("--lora-rank", lora_rank, 1, MAX_RANK)
            alpha = 2 * lora_rank if lora_alpha is None else lora_alpha
            lora_alpha = number("--lora-alpha", alpha, positive=True)
        elif lora_alpha is not None:
            raise InputError("--lora-alpha scales an adapter. Give --lora-rank too.")
        if epochs is None and max_steps is None:
            epochs = 1
        return cls(
            whole("--batch-size", batch_size, 1, MAX_BATCH_SIZE),
            number("--lr", (2e-4 if lora_rank else 2e-5) if lr is None else lr),
            choose("--lr-scheduler", lr_scheduler, SCHEDULERS),
            whole("--warmup-steps", warmup_steps, 0),
            number("--weight-decay", weight_decay),
            number("--max-grad-norm", max_grad_norm),
            None if epochs is None else number("--epochs", epochs, positive=True),
            None if max_steps is None else whole("--max-steps", max_steps, 1),
            None if max_length is None else whole("--max-length", max_length, 2),
            whole("--seed", seed, 0, (1 << 64) - 1),
            bool(shuffle),
            lora_rank,
            lora_alpha,
        )

    def length_limit(self, context: int, default: int = DEFAULT_MAX_LENGTH) -> int:
        if self.max_length and self.max_length > context:
            raise InputError(
                f"--max-length is {self.max_length:,}, but the model's context is {context:,} "
                "tokens. Choose that or less."
            )
        return self.max_length or min(context, default)
