"""What is known of a run of reinforcement learning before it starts."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from typing import Any

from outsize._native import PAGE_TOKENS
from outsize.engine.defaults import GenerationDefaults
from outsize.errors import InputError
from outsize.models.model import Model
from outsize.planning.needs import Needs
from outsize.planning.sampling import Sampling
from outsize.reinforcement.learner import RlLearner
from outsize.reinforcement.learning import FAMILY_TOKENS, family_sizes
from outsize.reinforcement.prompts import PromptSet
from outsize.reinforcement.rewards import Rewards
from outsize.reinforcement.settings import RlSettings
from outsize.runtime.options import Options
from outsize.system.files import nearest_existing
from outsize.system.sizes import round_up
from outsize.training.data.masks import dated_template
from outsize.training.data.sources import Data
from outsize.training.job import Job, Load
from outsize.training.metrics import Journal
from outsize.training.outputs import Outputs
from outsize.training.report import SHOWN_ROWS, abridged
from outsize.training.run_folder import RunFolder
from outsize.training.schedule import Schedule
from outsize.training.settings import Settings
from outsize.training.trainer import Trainer

SAMPLES_FILE = "completions.jsonl"


class RlJob(Job):
    plotted = "reward"

    def __init__(
        self,
        model: str,
        folder: RunFolder,
        options: Options,
        settings: Settings,
        outputs: Outputs,
        rl: RlSettings,
        rewards: Rewards,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        self.rl, self.rewards = rl, rewards
        super().__init__(model, folder, options, settings, outputs)
        self.variables = dict(variables or {})
        if rl.max_completion_length >= self.max_length:
            raise InputError(
                f"--max-completion-length leaves no room for a prompt in {self.max_length:,} "
                "tokens. Lower it, or raise --max-length."
            )
        self.identity |= asdict(rl) | {"reward": rewards.names, "reward_weights": rewards.weights}
        named = self.loader.config.get("eos_token_id"), self.tokenizer.eos_token_id
        self.eos = GenerationDefaults.read(self.loader.source.folder, *named).eos_token_ids

    @property
    def sampling_needs(self) -> Needs:
        needs = Needs.of(self.model, self.options.kv_format, [0], gpu=bool(self.accelerator))
        # Leased experts also hold their rows grouped, which takes less than all the rest.
        return replace(needs, block_bytes=needs.block_bytes * (2 if self.model.moe_layers else 1))

    @property
    def longest_rollout(self) -> int:
        longest = max(each.longest for each in (self.data, self.eval_data) if each)
        return longest + self.rl.max_completion_length

    def read(
        self, stack: ExitStack, data: Data, eval_data: Data | None, columns: Mapping[str, str]
    ) -> None:
        template = dated_template(self.tokenizer, self.day)
        self.tokenizer.limit = longest = self.max_length - self.rl.max_completion_length

        def prompts(rows: Data) -> PromptSet:
            result = stack.enter_context(closing(PromptSet(nearest_existing(self.folder.path))))
            vocab = self.model.vocab_size
            result.read(rows, columns, self.tokenizer, template, longest, vocab, self.variables)
            return result

        self.data: PromptSet = prompts(data)
        self.eval_data: PromptSet | None = None if eval_data is None else prompts(eval_data)
        self.schedule = Schedule(self.settings, self.data.rows)

    def learner(self, stack: ExitStack, trainer: Trainer, done: int) -> RlLearner:
        samples = stack.enter_context(closing(Journal(self.folder.path / SAMPLES_FILE, done)))
        return RlLearner(self, trainer, samples)

    def describe(self) -> list[list[str]]:
        def described(data: PromptSet) -> str:
            text = f"{data.rows:,} prompts ({', '.join(data.shapes)}), {data.tokens:,} tokens"
            return text + f"; {data.dropped:,} dropped, as too long or missing" * bool(data.dropped)

        rl, weighed = self.rl, zip(self.rewards.weights, self.rewards.names, strict=True)
        each = f"{min(self.settings.batch_size, self.data.rows)} prompts x {rl.num_generations}"
        return [
            ["Data", described(self.data)],
            *[["Evaluation", described(each)] for each in [self.eval_data] if each],
            ["Reward", " + ".join(f"{weight:g} x {name}" for weight, name in weighed)],
            [
                "Steps",
                f"{self.schedule.steps:,} of {rl.loss}, each of {each} completions of up to "
                f"{rl.max_completion_length:,} tokens",
            ],
        ]

    def examples(self) -> list[str]:
        lines = ["Times are for completions of full length. The first prompts:"]
        for row in range(min(SHOWN_ROWS, self.data.rows)):
            text = b"".join(map(self.tokenizer.token_bytes, self.data[row].tokens))
            lines += ["", abridged(text.decode(errors="replace")).rstrip("\n")]
        return lines

    def _load(self) -> Load:
        """As if every completion had its full length, and an advantage."""
        rl, data = self.rl, self.data
        size, length = rl.num_generations, rl.max_completion_length
        prompt, batch = data.tokens // data.rows, min(self.settings.batch_size, data.rows)
        slots = [round_up(prompt + n * length, PAGE_TOKENS) for n in family_sizes([length] * size)]
        fullest = min(size * length, max(length, FAMILY_TOKENS))
        longest, labels = round_up(data.longest + fullest, PAGE_TOKENS), batch * size * length
        sampling = Sampling(self.sampling_needs, self.longest_rollout, batch, size, prompt, length)
        return Load(
            longest,
            batch * len(slots) * longest,
            [slots * batch],
            batch * sum(slots),
            labels,
            prompt + length,
            sampling,
            rl.num_iterations,
        )

    def _length_limit(self, context: int) -> int:
        return self.settings.length_limit(context, default=context)

    def _wants_reference(self) -> bool:
        return self.rl.beta > 0

    def _adapt(self, model: Model) -> Model:
        """Sampler, trainer and reference share this one definition of a log-probability."""
        factor, head = 1 / self.rl.temperature, model.head
        return (
            replace(model, head=lambda ops, x: ops.scale(head(ops, x), factor))
            if factor != 1
            else model
        )
