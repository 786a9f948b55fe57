"""What is known of a run of reinforcement learning before it starts."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from typing import Any

from outsize._native import PAGE_TOKENS
from outsize.checkpoint.records import digest
from outsize.checkpoint.side_files import SideFiles
from outsize.engine.defaults import GenerationDefaults
from outsize.engine.writer import ReplyWriter
from outsize.errors import InputError
from outsize.models.model import Model
from outsize.options.rl import RlSettings
from outsize.options.training import Outputs, Settings
from outsize.planning.needs import Needs
from outsize.planning.rollouts import RolloutNeeds
from outsize.planning.training_plan import StepSizes
from outsize.reinforcement.grpo import Grpo
from outsize.reinforcement.policy_update import MAX_GROUP_TOKENS, group_sizes
from outsize.reinforcement.prompts import PromptSet
from outsize.reinforcement.rewards import Rewards
from outsize.reinforcement.rollouts import RolloutEngine
from outsize.reinforcement.sampling import BatchSampler
from outsize.reinforcement.tools import Tools
from outsize.runtime.options import Options
from outsize.system.files import nearest_existing
from outsize.system.sizes import round_up
from outsize.text.chat import ChatTemplate
from outsize.training.data.masks import dated_template
from outsize.training.data.sources import Data
from outsize.training.job import Job
from outsize.training.metrics import JsonlLog
from outsize.training.report import SHOWN_ROWS, abridged
from outsize.training.run_folder import RunFolder
from outsize.training.schedule import Schedule
from outsize.training.trainer import Trainer

SAMPLES_FILE = "completions.jsonl"


class RlJob(Job):
    """A run of reinforcement learning."""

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
        tools: Tools,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        self.rl, self.rewards, self.tools = rl, rewards, tools
        super().__init__(model, folder, options, settings, outputs, variables)
        if rl.max_completion_length >= self.max_length:
            raise InputError(
                f"--max-completion-length leaves no room for a prompt in {self.max_length:,} "
                "tokens. Lower it, or raise --max-length."
            )
        self.identity |= asdict(rl) | {"reward": rewards.names, "reward_weights": rewards.weights}
        described = f"{', '.join(tools.names)} ({digest([*tools.schemas.values()])[:8]})"
        self.identity["tools"] = described if tools else None
        self.template = dated_template(self.tokenizer, self.day)
        if tools.names and self.template:
            self.template.format.calls  # noqa: B018 - it refuses a form that cannot be read
        named = self.loader.config.get("eos_token_id"), self.tokenizer.eos_token_id
        own = self.start and self.start.eos_token_ids
        self.eos = GenerationDefaults.read(self.loader.source.folder, *named, own).eos_token_ids

    def read(
        self, stack: ExitStack, data: Data, eval_data: Data | None, columns: Mapping[str, str]
    ) -> None:
        self.tokenizer.limit = longest = self.max_length - self.rl.max_completion_length

        def prompts(rows: Data) -> PromptSet:
            folder, template = nearest_existing(self.folder.path), self.template
            result = stack.enter_context(closing(PromptSet(folder, self.tools)))
            vocab = self.model.vocab_size
            result.read(rows, columns, self.tokenizer, template, longest, vocab, self.variables)
            return result

        self.data: PromptSet = prompts(data)
        self.eval_data: PromptSet | None = None if eval_data is None else prompts(eval_data)
        self.schedule = Schedule(self.settings, self.data.rows)

    def method(self, stack: ExitStack, trainer: Trainer, done: int) -> Grpo:
        sampler = BatchSampler(self, trainer, self.open_engine(stack, trainer))
        return Grpo(self, trainer, sampler, self.open_samples(stack, done))

    def open_engine(self, stack: ExitStack, trainer: Trainer) -> RolloutEngine:
        writer = ReplyWriter(trainer.state.cpu, self.tokenizer, self.eos)
        return RolloutEngine(stack, trainer, self._rollout_needs(), writer, self.folder.state)

    def open_samples(self, stack: ExitStack, done: int) -> JsonlLog:
        return stack.enter_context(closing(JsonlLog(self.folder.path / SAMPLES_FILE, done)))

    def side_files(self) -> SideFiles:
        """They show tools, and stop a reply with calls, as the rollouts did."""
        files, template = super().side_files(), ChatTemplate(self.tokenizer)
        if self.tools.names:
            files.stop_at(template.end_token_ids)
            if source := template.source_with_tools():
                files.use_template(source)
        return files

    def longest_prompt(self, tokens: int) -> int:
        """What a row's prompt of that length may grow to, with an environment's observation."""
        more = self.tools.options.max_observation_length * bool(self.tools.factories)
        return min(tokens + more, self.max_length - self.rl.max_completion_length)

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
            *[["Tools", ", ".join(self.tools.names)]] * bool(self.tools.names),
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

    def _step_sizes(self) -> StepSizes:
        """As if every completion had its full length, and an advantage."""
        data, sampling = self.data, self._rollout_needs()
        batch, size = sampling.prompts, sampling.group
        prompt, length = sampling.prompt_tokens, sampling.length
        slots = [round_up(prompt + n * length, PAGE_TOKENS) for n in group_sizes([length] * size)]
        fullest = min(size * length, max(length, MAX_GROUP_TOKENS))
        longest = round_up(self.longest_prompt(data.longest) + fullest, PAGE_TOKENS)
        largest, labels = batch * len(slots) * longest, batch * size * length
        if self.tools.factories:  # Each completion may have a prompt of its own.
            alone = round_up(self.longest_prompt(data.longest) + length, PAGE_TOKENS)
            largest = max(largest, batch * size * alone)
        return StepSizes(
            longest,
            largest,
            [slots * batch],
            batch * sum(slots),
            labels,
            prompt + length,
            sampling,
            self.rl.num_iterations,
        )

    def _rollout_needs(self) -> RolloutNeeds:
        rl, data, on_gpu = self.rl, self.data, bool(self.accelerator)
        longest = max(each.longest for each in (data, self.eval_data) if each)
        return RolloutNeeds(
            Needs.of(
                self.model, self.options.kv_format, [self.layout.block_cache_bytes], gpu=on_gpu
            ),
            in_ram=not on_gpu,
            longest=self.longest_prompt(longest) + rl.max_completion_length,
            prompts=min(self.settings.batch_size, data.rows),
            group=rl.num_generations,
            prompt_tokens=data.tokens // data.rows,
            observation_tokens=self.longest_prompt(longest) - longest,
            length=rl.max_completion_length,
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
