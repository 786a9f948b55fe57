"""GGUF files that llama.cpp's converter wrote, against what `transformers` gave their models."""

import tarfile
from contextlib import closing

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import gguf_files, tiny, tuning
from support.converting import CASES, FIXTURE, KEPT, TOKENS
from support.driving import greedy, ids

import outsize
from outsize import LLM
from outsize.checkpoint.rows import PackedRows
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.options import Options
from outsize.runtime.packed_layer import PackedLayer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with tarfile.open(FIXTURE) as archive:
        archive.extractall(place := tmp_path_factory.mktemp("converted"), filter="data")
    return place


def logprobs(path):
    with LLM(path, kv_cache="f32", activations="fp32") as llm:
        (result,) = llm.generate(ids(TOKENS), greedy(0, prompt_logprobs=tiny.VOCAB_SIZE))
    rows = result.prompt_logprobs[1:]
    return torch.tensor([[row[token].logprob for token in range(KEPT)] for row in rows])


@pytest.mark.parametrize("name", CASES)
def test_logprobs(name, folder):
    expected = torch.from_numpy(np.load(folder / f"{name}.npy"))
    torch.testing.assert_close(logprobs(folder / f"{name}.gguf"), expected, rtol=0, atol=3e-4)


@pytest.mark.parametrize(
    ("name", "tensor"), [("qwen4exp", "indexer.q_proj"), ("deepseek4", "attn_compressor_ape")]
)
def test_a_piece_or_a_vector_of_ours_may_be_quantised(name, tensor, folder, tmp_path):
    def copy(path, in_blocks):
        reader = gguf.GGUFReader(folder / f"{name}.gguf")
        writer = gguf.GGUFWriter(path, name)
        for key, field in reader.fields.items():
            if not key.startswith(("GGUF.", "general.")):
                writer.add_key_value(key, field.contents(), *field.types)
        for each in reader.tensors:
            data, kind = np.array(each.data), each.tensor_type
            if f".{tensor}." in each.name:
                blocks, values = gguf_files.rounded(data, gguf.GGMLQuantizationType.Q4_1)
                data, kind = (blocks, kind.Q4_1) if in_blocks else (values, kind)
            writer.add_tensor(each.name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    small, wide = copy(tmp_path / "small.gguf", True), copy(tmp_path / "wide.gguf", False)
    assert small.stat().st_size < wide.stat().st_size
    assert torch.equal(logprobs(small), logprobs(wide))


def rows_of(files, ending):
    files.prepare()
    weight = next(weight for weight in files.model.weights if weight.name.endswith(ending))
    with closing(files.open_file()) as file:
        rows = PackedRows(files.options.processor.start(), file, files.model.weights)
        return torch.tensor(rows.read(weight, 0, weight.shape[0]))


def test_qwen4_s_draft_layer_is_found(folder):
    layer = PackedLayer.find(ModelFiles(str(folder / "qwen4exp.gguf"), Options.parse()))
    kept = load_file(folder / "qwen4exp.kept")
    expected = torch.cat([kept[f"mtp.fc_{x}.weight"] for x in ("embedding", "hidden")], 1)
    assert torch.equal(rows_of(layer, "eh_proj.weight"), expected)


def test_nemotron_s_queries_are_in_the_order_that_an_adapter_expects(folder):
    (expected,) = load_file(folder / "nemotron_h.kept").values()
    files = ModelFiles(str(folder / "nemotron_h.gguf"), Options.parse())
    assert torch.equal(rows_of(files, "q_proj.weight"), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("name", CASES)
def test_a_full_run_writes_the_same_model(name, folder, tmp_path, fixed_rates):
    path, rows = folder / f"{name}.gguf", tuning.chats(1, longest=5)
    out = outsize.train(path, rows, tmp_path / "out", max_steps=1, lr=1e-12, save_dtype="fp32")
    torch.testing.assert_close(logprobs(out), logprobs(path), rtol=0, atol=3e-4)
