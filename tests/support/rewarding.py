"""Prompts and a reward for tiny models."""

from support import tuning

PROMPTS = [{"prompt": row["messages"][:1]} for row in tuning.chats(5, longest=30)]
PROMPTS += [{"prompt": "a"}]  # It has no tokens before its last.
STEPS = {
    "batch_size": 3,
    "num_generations": 3,
    "max_completion_length": 7,
    "max_steps": 3,
    "lr": 3e-3,
}


def varied(completion_ids):
    """It differs within nearly every group."""
    return [sum(ids) % 11 for ids in completion_ids]


def failing_later(completion_ids, trainer_state):
    assert trainer_state.global_step < 2
    return varied(completion_ids)


def signature(out):
    kept = "loss", "grad_norm", "reward", "completion_length", "logprob_gap", "kl", "eval_reward"
    steps = [[step.get(name) for name in kept] for step in tuning.metrics(out)]
    return steps, tuning.signature(out)[1], (out / "completions.jsonl").read_text()
