"""Tinker's losses and their slopes, against their definitions under PyTorch's autograd."""

import numpy as np
import pytest
import torch

from outsize.server.tinker.losses import Loss

CLIP = {"clip_low_threshold": 0.9, "clip_high_threshold": 1.1}


def surrogate(ratio, gains):
    return -torch.minimum(ratio * gains, ratio.clamp(0.9, 1.1) * gains)


def gspo(now, then, gains):
    return surrogate(((now - then)[4:].mean().detach() + now - now.detach()).exp(), gains)


def cispo(now, then, gains, low=0.9, high=1.1):
    return -(now - then).exp().clamp(low, high).detach() * now * gains


CASES = {
    "importance_sampling": ({}, lambda now, then, gains: -(now - then).exp() * gains),
    "ppo": (CLIP, lambda now, then, gains: surrogate((now - then).exp(), gains)),
    "cispo": (CLIP, cispo),
    "stable_reinforce": ({}, lambda *given: cispo(*given, 0, 4)),
    "dro": ({"beta": 0.3}, lambda now, then, gains: 0.15 * (now - then) ** 2 - now * gains),
    "gspo": (CLIP, gspo),
}


@pytest.mark.parametrize("name", CASES)
def test_a_loss_and_its_slopes(name):
    config, definition = CASES[name]
    for seed in range(10):
        random = np.random.default_rng(seed)
        now = torch.tensor(-random.exponential(size=12), requires_grad=True)
        then, gains = now.detach().numpy() + random.normal(0, 0.4, 12), random.normal(size=12)
        then[:4] = gains[:4] = 0  # The prompt.
        (expected := definition(now, torch.tensor(then), torch.tensor(gains))).sum().backward()
        term = Loss(name, config)(now.detach().numpy(), {"logprobs": then, "advantages": gains})
        np.testing.assert_allclose(term.losses, expected.detach(), atol=1e-12)
        np.testing.assert_allclose(term.slopes, now.grad, atol=1e-12)
