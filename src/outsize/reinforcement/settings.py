"""What reinforcement learning adds to a run's settings."""

from dataclasses import dataclass

from outsize.engine.params import MAX_CHOICES
from outsize.errors import InputError
from outsize.options.checks import choose, number, whole
from outsize.reinforcement.objective import VARIANTS

MAX_ITERATIONS = 1000
TEMPERATURES = 0.01, 100


@dataclass(frozen=True)
class RlSettings:
    num_generations: int
    max_completion_length: int
    temperature: float
    top_p: float
    beta: float
    loss: str
    epsilon: float
    epsilon_high: float
    num_iterations: int

    @classmethod
    def parse(
        cls,
        num_generations: int = 8,
        max_completion_length: int = 256,
        temperature: float = 1.0,
        top_p: float = 1.0,
        beta: float = 0.0,
        loss: str = "dapo",
        epsilon: float | None = None,
        epsilon_high: float | None = None,
        num_iterations: int = 1,
    ) -> "RlSettings":
        loss, (coldest, hottest) = choose("--loss", loss, tuple(VARIANTS)), TEMPERATURES
        low, high = VARIANTS[loss].epsilons if epsilon is None else (epsilon, epsilon)
        if not coldest <= number("--temperature", temperature) <= hottest:
            raise InputError(
                f"--temperature must be from {coldest} to {hottest}, since a prompt's completions "
                "have to differ."
            )
        if not 1e-6 <= number("--top-p", top_p) <= 1:
            raise InputError(f"--top-p must be above 0 and at most 1, not {top_p!r}.")
        return cls(
            whole("--num-generations", num_generations, 2, MAX_CHOICES),
            whole("--max-completion-length", max_completion_length, 1),
            float(temperature),
            float(top_p),
            number("--beta", beta),
            loss,
            number("--epsilon", low),
            number("--epsilon-high", high if epsilon_high is None else epsilon_high),
            whole("--num-iterations", num_iterations, 1, MAX_ITERATIONS),
        )
