"""Quantised checkpoints on an accelerator."""

import pytest
import torch
from support import gguf_files, tiny
from support.driving import signature
from support.marks import thorough
from support.quantising import KINDS, quantise

ON_GPU = {"device": "cuda", "placement": "gpu"}
SCHEMES = "modelopt-fp8", "fp8-block-64", "ct-mxfp4", "ct-nvfp4", "ct-int4-g32-f16", "gptq-8-g128"


def assert_runs_as_on_the_cpu(model, simulate):
    expected = signature(model, activations="fp32")
    simulate()
    assert signature(model, activations="fp32", **ON_GPU) == expected


@pytest.mark.parametrize("kind", ["awq-g64", *map(thorough, SCHEMES)])
def test_safetensors_run(kind, save, tmp_path, simulate):
    model = tiny.random_model(dtype=torch.bfloat16, hidden_size=192, num_hidden_layers=1)
    folder, *_ = quantise(save(model), tmp_path, *KINDS[kind][:2], lambda name: "up_proj" in name)
    assert_runs_as_on_the_cpu(folder, simulate)


def test_gguf_files_with_codebooks_run(tmp_path, simulate):
    gguf_files.write(gguf_files.small_model(), path := tmp_path / "model.gguf", ["Q2_K", "IQ3_S"])
    assert_runs_as_on_the_cpu(path, simulate)
