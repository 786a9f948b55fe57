"""The losses and their gradients, against TRL's own code."""

import random
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from trl import GRPOConfig, GRPOTrainer

from outsize.options.rl import EPSILONS, RlSettings
from outsize.reinforcement.objective import Objective, Sample, advantages


def trl_loss(name, beta, logprobs, inputs, folder):
    """`GRPOTrainer._compute_loss`, with given log-probabilities in place of a model."""
    low, high = EPSILONS[name]
    config = GRPOConfig(
        folder,
        loss_type=name.replace("gspo", "grpo"),
        importance_sampling_level="sequence" if name == "gspo" else "token",
        beta=beta,
        epsilon_high=high,
        max_completion_length=9,
        use_cpu=True,
        bf16=False,
    )
    trainer = SimpleNamespace(
        **vars(config),
        args=config,
        epsilon_low=low,
        model=Mock(),
        accelerator=Mock(num_processes=1, gather=lambda x: x, reduce=lambda x, **_: x),
        aux_loss_enabled=False,
        current_gradient_accumulation_steps=1,
        _entropy_bonus_enabled=False,
        _metrics=defaultdict(lambda: defaultdict(list)),
        _get_per_token_logps_and_entropies=lambda *_, **__: (logprobs, 0 * logprobs, None),
    )
    return GRPOTrainer._compute_loss(trainer, None, inputs)


@pytest.mark.parametrize("beta", [0, 0.3])
@pytest.mark.parametrize("name", EPSILONS)
def test_each_variant_has_trl_s_loss_and_gradient(name, beta, tmp_path):
    torch.manual_seed(0)
    lengths = [1, 7, 3, 7, 5, 2, 6, 4] * 2
    sampled, gains = -torch.rand(16, 7).double() * 3, torch.randn(16).double()
    ours = (sampled + 2 * EPSILONS[name][0] * torch.randn(16, 7)).requires_grad_()
    reference, mask = sampled + torch.randn(16, 7), torch.arange(7) < torch.tensor(lengths)[:, None]
    inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask)
    inputs |= {"advantages": gains, "num_items_in_batch": mask.sum()}
    inputs |= {"old_per_token_logps": sampled, "ref_per_token_logps": reference}
    (expected := trl_loss(name, beta, ours, inputs, tmp_path)).backward()

    total, clipped = 0, 0
    settings = RlSettings(loss=name, beta=beta, max_completion_length=9)
    objective = Objective(settings, 16, sum(lengths))
    for row, length in enumerate(lengths):
        now, then, other = (x[row, :length].tolist() for x in (ours, sampled, reference))
        sample = Sample(then, float(gains[row]), other)
        policy, term = objective.policy(sample, now), objective.loss(sample, now)
        assert term.slopes == pytest.approx(ours.grad[row, :length].tolist(), abs=1e-9)
        total, clipped = total + term.loss, clipped + policy.slopes.count(0)
    assert total == pytest.approx(expected.item(), abs=1e-9)
    assert 0 < clipped < sum(lengths)


@pytest.mark.parametrize("seed", range(5))
def test_advantages(seed):
    rng = random.Random(seed)
    rewards = torch.tensor([rng.uniform(-3, 3) for _ in range(rng.randint(2, 9))]).double()
    centred, given = rewards - rewards.mean(), [None, *rewards.tolist()]
    assert advantages(given, "dr_grpo") == pytest.approx([0, *centred.tolist()])
    scaled = centred / (rewards.std() + 1e-4)
    assert advantages(given, "grpo") == pytest.approx([0, *scaled.tolist()])


@pytest.mark.parametrize("rewards", [[0.1] * 3, [None] * 3, [None, 5.0, None], [0.7, None, 0.7]])
def test_equal_rewards_have_no_advantage(rewards):
    assert advantages(rewards, "dapo") == [0, 0, 0]
