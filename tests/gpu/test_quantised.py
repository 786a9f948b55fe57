"""Which quantised checkpoints an accelerator runs."""

import pytest
import torch
from support import tiny
from support.driving import signature
from support.quantising import KINDS, quantise

from outsize import OutsizeError

ON_GPU = {"device": "cuda", "placement": "gpu"}


def checkpoint(kind, save, tmp_path):
    model = tiny.random_model(dtype=torch.bfloat16, hidden_size=192, num_hidden_layers=1)
    return quantise(save(model), tmp_path, *KINDS[kind][:2], lambda name: "up_proj" in name)[0]


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["modelopt-fp8", "ct-fp8-channel", "ct-mxfp4", "ct-int4-g32-f16"])
def test_those_in_its_formats_run(kind, save, tmp_path, simulate):
    expected = signature(folder := checkpoint(kind, save, tmp_path), activations="fp32")
    simulate()
    assert signature(folder, activations="fp32", **ON_GPU) == expected


def test_others_are_refused(save, tmp_path, simulate):
    simulate()
    with pytest.raises(OutsizeError, match="uint4_g64 have no GPU kernel"):
        signature(checkpoint("awq-g64", save, tmp_path), **ON_GPU)
