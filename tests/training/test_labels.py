"""Several labels on one row, as when a client sends a teacher's likeliest tokens."""

from types import SimpleNamespace

import numpy as np
import torch
from support import tiny, tuning

from outsize.planning import training
from outsize.training.data.example import Example
from outsize.training.supervised import Sft

ROWS = tuning.chats(2, longest=30)
STEPS = {"batch_size": 2, "max_steps": 1, "lr": 1e-3}
WEIGHTS, OTHER = [0.5, 0.3, -0.1], 7  # For the label, another token, and the label again.


def test_their_gradients_add_up_whatever_the_chunks(tiny_folder, monkeypatch, tmp_path):
    model, segments = tiny.random_model(), Example.segments

    def reference(tokens, labels, num_items_in_batch):
        trained = labels[0, 1:] != -100
        logprobs = model(tokens).logits[0, :-1][trained].log_softmax(1)
        own = logprobs.gather(1, labels[0, 1:][trained, None]).sum()
        total = (WEIGHTS[0] + WEIGHTS[2]) * own + WEIGHTS[1] * logprobs[:, OTHER].sum()
        return SimpleNamespace(loss=-total)

    def tripled(example):
        (own,) = segments(example)
        labels = np.stack([own.labels, np.full_like(own.labels, OTHER), own.labels], 1)
        yield own._replace(rows=own.rows.repeat(3), labels=labels.ravel())

    reference.named_parameters = model.named_parameters
    _, expected, _ = tuning.reference_run(reference, tiny.tokenizer(), ROWS, **STEPS)
    monkeypatch.setattr(Example, "segments", tripled)
    slopes = [-weight for weight in WEIGHTS]
    monkeypatch.setattr(Sft, "_loss", lambda *_: lambda example, _: slopes * example.labels)
    found = []
    for sixteenths in 1, 16:

        def forced(search, policy=(sixteenths, 3)):
            return search.place(training.ActivationPolicy(search._needs.step.longest, *policy))

        monkeypatch.setattr(training.Search, "ample", forced)
        out = tmp_path / str(sixteenths)
        found.append(tuning.train_noting_gradients(tiny_folder, ROWS, out, kv_cache="f32", **STEPS))
    torch.testing.assert_close(found[0], expected, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(*found, rtol=0, atol=0)
