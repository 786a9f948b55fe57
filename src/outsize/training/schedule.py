"""Which rows and which learning rate a step gets: functions of its number, so resuming is exact."""

import math
from fractions import Fraction
from hashlib import blake2b

from outsize.options.training import Settings
from outsize.system.sizes import ceil_div

_SHUFFLE_ROUNDS = 6


class Schedule:
    """The rows and learning rate of each step, from 0. An epoch's last batch may be short."""

    def __init__(self, settings: Settings, rows: int) -> None:
        self._settings, self._rows = settings, rows
        self.steps_per_epoch = ceil_div(rows, settings.batch_size)
        limits = [settings.max_steps] if settings.max_steps else []
        if settings.epochs:
            limits.append(math.ceil(Fraction(str(settings.epochs)) * self.steps_per_epoch))
        self.steps = min(limits)

    def rows(self, step: int) -> list[int]:
        epoch, batch = divmod(step, self.steps_per_epoch)
        size = self._settings.batch_size
        places = range(batch * size, min(self._rows, (batch + 1) * size))
        return [self._shuffled(epoch, p) if self._settings.shuffle else p for p in places]

    def lr(self, step: int) -> float:
        """As `transformers.get_scheduler` has it."""
        settings, warmup = self._settings, self._settings.warmup_steps
        if step < warmup:
            return settings.lr * (step / warmup)
        done = (step - warmup) / (self.steps - warmup)
        shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return settings.lr * shares[settings.lr_scheduler]

    def _shuffled(self, epoch: int, place: int) -> int:
        """A Feistel network that walks its cycle until it is in range (Black and Rogaway, 2002).
        Unlike a stored order, it takes no memory."""
        bits = max(4, ceil_div(self._rows.bit_length(), 2))
        while True:
            high, low = divmod(place, 1 << bits)
            for turn in range(_SHUFFLE_ROUNDS):
                key = f"{self._settings.seed} {epoch} {turn} {low}".encode()
                noise = int.from_bytes(blake2b(key, digest_size=8).digest())
                high, low = low, (high ^ noise) % (1 << bits)
            if (place := high << bits | low) < self._rows:
                return place
