"""Exported models, read back by us and by the `gguf` library, and beside the converter's."""

import json
import shlex
import shutil
import tarfile
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from support import converting, exporting, families, gguf_files, tiny, tuning
from support.driving import edit_json, signature, smallest_budget
from support.exporting import floats_of, keys_of, logprobs, tensors_of, types_of, values_of
from support.marks import thorough

import outsize
from outsize import OutsizeError
from outsize.exporting import tensors, writer
from outsize.options.exporting import GGUF_TYPES

QUICK = "llama3", "qwen3_5_moe", "deepseek_v3", "gpt_oss"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


@pytest.fixture(scope="module")
def blocky(tmp_path_factory):
    """Its rows divide into blocks, but for those of `down_proj`."""
    model = gguf_files.small_model(num_hidden_layers=1, intermediate_size=40, dtype=torch.bfloat16)
    return model, tiny.save(model, tmp_path_factory.mktemp("blocky"))


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    with tarfile.open(converting.FIXTURE) as archive:
        archive.extractall(place := tmp_path_factory.mktemp("converted"), filter="data")
    return place


def assert_same_model(first, second, atol=1e-4, **options):
    torch.testing.assert_close(logprobs(first, **options), logprobs(second), rtol=0, atol=atol)


@pytest.mark.parametrize("case", [x if x in QUICK else thorough(x) for x in exporting.CASES])
def test_a_family_reads_back_as_the_same_model(case, save, out):
    folder = save(exporting.model_of(case))
    # The length chooses LongRoPE's table.
    found = [logprobs(x, max_model_len=640) for x in (outsize.export(folder, out), folder)]
    torch.testing.assert_close(*found, rtol=0, atol=1e-4)


# These have what llama.cpp cannot run. That does not change the tensors.
FOR_THE_CONVERTER = {name: own for name, own in converting.CASES.items() if "inkling" not in name}


@pytest.mark.parametrize(
    "name", [x if x in ("kimi-linear", "gemma4.moe") else thorough(x) for x in FOR_THE_CONVERTER]
)
def test_tensors_and_keys_are_those_of_llama_cpp_s_converter(
    name, converted, tmp_path, monkeypatch
):
    for module in "families", "deepseek_families":
        monkeypatch.setattr(f"outsize.exporting.{module}.require", lambda *_, **__: None)
    converting.checkpoint(name, folder := tmp_path / name)
    edit_json(folder / "config.json", architectures=None)  # Some were for the converter alone.
    if name == "deepseek4":
        fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
        edit_json(folder / "config.json", quantization_config=fp8, expert_dtype="fp4")
    ours, theirs = outsize.export(folder, tmp_path / "out.gguf"), converted / f"{name}.gguf"
    kept = {k: x for k, x in floats_of(theirs).items() if name != "qwen4exp" or "blk.3." not in k}
    expected = exporting.unfused(kept, made := floats_of(ours))
    assert made.keys() == expected.keys()
    for key, (kind, data) in made.items():
        assert kind == expected[key][0], key
        np.testing.assert_allclose(data, expected[key][1], rtol=1e-6, err_msg=key, strict=True)
    own, others = keys_of(ours), keys_of(theirs)
    if name == "deepseek4":  # Ours names the commonest format, and these experts are tiny.
        del others["general.file_type"]
    for key in exporting.DIFFERENT_KEYS.get(name, ()):
        del others[f"{name.partition('.')[0]}.{key}"]
    for key, (value, types) in others.items():
        if not key.startswith(("general.", "tokenizer.")) or key.endswith(("tokens", "_type")):
            assert exporting.collapsed(*own[key]) == exporting.collapsed(value, types), key


@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_each_type_is_the_library_s_rounding(kind, blocky, out):
    model, folder = blocky
    made, number = (
        tensors_of(outsize.export(folder, out, type=kind)),
        gguf.GGMLQuantizationType[kind],
    )
    expected = gguf.quantize(model.model.layers[0].mlp.up_proj.weight.detach().numpy(), number)
    assert made["blk.0.ffn_up.weight"][0] == kind
    assert made["blk.0.ffn_up.weight"][1].tobytes() == expected.tobytes()
    in_blocks, kinds = "F" not in kind[:2], {name: own for name, (own, _) in made.items()}
    assert kinds["blk.0.attn_norm.weight"] == "F32"
    assert kinds["blk.0.ffn_down.weight"] == ("F16" if in_blocks else kind)
    assert kinds["output.weight"] == ("Q8_0" if in_blocks else kind)
    assert kind in gguf.LlamaFileType(values_of(out)["general.file_type"]).name


def test_by_default_no_bit_is_lost(blocky, out):
    assert types_of(outsize.export(blocky[1], out))["token_embd.weight"] == "BF16"
    assert signature(out) == signature(blocky[1])


def test_mxfp4_is_for_a_mixture_s_experts_and_routers_stay_in_f32(save, out):
    model = gguf_files.small_model("qwen3_moe", num_hidden_layers=1, norm_topk_prob=True)
    kinds = types_of(outsize.export(save(model), out, type="mxfp4_moe"))
    names = "ffn_up_exps", "attn_q", "ffn_gate_inp"
    assert [kinds[f"blk.0.{x}.weight"] for x in names] == ["MXFP4", "Q8_0", "F32"]


@pytest.mark.parametrize("case", ["qwen3_5_moe", thorough("qwen3_next"), thorough("llama")])
def test_the_bytes_do_not_depend_on_the_slabs(case, save, tmp_path, request):
    folder = save(exporting.model_of(case))
    whole = outsize.export(folder, tmp_path / "a" / "x.gguf", type="F16")
    request.getfixturevalue("miniature")

    def attempt(ram):
        return outsize.export(folder, tmp_path / "b" / "x.gguf", type="F16", ram=ram, threads=2)

    assert attempt(smallest_budget(attempt)).read_bytes() == whole.read_bytes()


def test_a_packed_model(blocky, tmp_path, out, call):
    packed = tmp_path / "packed"
    assert call("pack", blocky[1], "--weights", "q8", "--out", packed).code == 0
    assert types_of(outsize.export(packed, out))["blk.0.attn_q.weight"] == "Q8_0"
    exact = logprobs(blocky[1])
    assert (logprobs(out) - exact).abs().mean() < 0.03 * exact.std()


@pytest.mark.parametrize(
    "name", [x if x == "gemma4.moe" else thorough(x) for x in converting.CASES]
)
def test_a_gguf_file_keeps_its_keys_and_can_change_its_type(name, converted, tmp_path):
    path = converted / f"{name}.gguf"
    assert outsize.export(path, tmp_path / "copy.gguf").read_bytes() == path.read_bytes()
    halved = outsize.export(path, tmp_path / "halved.gguf", type="F16")
    assert keys_of(halved) == keys_of(path) | {
        "general.file_type": (1, [gguf.GGUFValueType.UINT32])
    }
    made = floats_of(halved)
    assert made["token_embd.weight"][0] == "F16"
    for key, (_, data) in floats_of(path).items():
        kind, found = made[key]
        assert np.array_equal(found, data.astype(np.float16) if kind == "F16" else data), key


def test_a_split_file_of_k_quants_becomes_one(tmp_path, out):
    model, kinds = gguf_files.small_model(num_hidden_layers=1), ("Q4_K", "Q6_K", "Q8_0")
    whole = gguf_files.write(model, tmp_path / "whole.gguf", kinds)
    gguf_files.write(model, tmp_path / "x.gguf", kinds, split_max_tensors=7)
    outsize.export(tmp_path / "x-00002-of-00002.gguf", out)
    assert signature(out) == signature(tmp_path / "x-00001-of-00002.gguf")
    assert keys_of(out) == keys_of(whole)
    assert_same_model(whole, outsize.export(whole, tmp_path / "wide.gguf", type="F32"), atol=0)


@pytest.mark.thorough
@pytest.mark.parametrize("case", [x for x in exporting.CASES if x != "phi3-longrope"])
def test_a_full_run_from_a_gguf_file_goes_back(case, save, tmp_path, out, fixed_rates):
    start = outsize.export(save(exporting.model_of(case)), tmp_path / "start.gguf")
    rows = tuning.chats(1, longest=5)
    run = outsize.train(start, rows, tmp_path / "run", max_steps=1, lr=1e-2, save_dtype="fp32")
    assert_same_model(run, outsize.export(run, out))
    assert (logprobs(out) - logprobs(start)).abs().max() > 0.1


@pytest.mark.parametrize(
    ("family", "settings", "complaint"),
    [
        ("inkling2_loop_text", {}, "convert_hf_to_gguf.py"),
        ("qwen4_text", {}, "no architecture for qwen4_text"),
        ("qwen3_moe", {}, "norm_topk_prob is False"),
        ("gemma3_text", {}, "query_pre_attn_scalar is 20"),
        ("deepseek_v3", {"rope_parameters": families.DEEPSEEK_YARN}, "mscale is 1.0"),
        ("qwen2", {"rope_parameters": exporting.YARN | {"attention_factor": 2.0}}, "YaRN"),
        ("qwen2", {"rope_parameters": exporting.LLAMA3}, "no RoPE of the type llama3"),
    ],
)
def test_what_would_run_wrongly_is_refused(family, settings, complaint, save, out):
    with pytest.raises(OutsizeError, match=complaint):
        outsize.export(save(tiny.random_model(family, **settings)), out)
    assert not out.exists()


def test_a_window_that_llama_cpp_ignores_is_pointed_out(save, out, call):
    run = call("export", save(tiny.random_model("mistral", sliding_window=21)), "--out", out)
    assert (run.code, "past 21 tokens" in run.err, str(out) in run.err) == (0, True, True)


def test_a_k_quant_is_left_to_llama_quantize(tiny_folder, tmp_path, call):
    out = tmp_path / "my model.gguf"
    run = call("export", tiny_folder, "--out", out, "--type", "q4_k_m")
    first, second = map(shlex.split, run.err.splitlines()[1:])
    assert (run.code, second) == (1, ["llama-quantize", first[4], str(out), "Q4_K_M"])
    assert call(*first[1:]).code == 0
    assert types_of(first[4])["output.weight"] == "F16"
    assert "--imatrix" in call("export", tiny_folder, "--out", out, "--type", "IQ2_XS").err


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        ("x.gguf", ["--type", "Q9"], "must be one of F32"),
        ("x.gguf", ["--merge"], "is for an adapter"),
        ("x.gguf", ["--weights", "q4"], "Use --type alone"),
        ("x.gguf", ["--ram", "1MiB"], "smallest budget"),
        ("x", [], "like x.gguf"),
        ("x-00001-of-00002.gguf", [], "split model"),
        ("kept.GGUF", [], "there already"),
        ("kept.GGUF/x.gguf", [], "Cannot write"),
    ],
)
def test_bad_options(name, options, complaint, tiny_folder, tmp_path, call):
    (folder := tmp_path / "out").mkdir()
    (folder / "kept.GGUF").write_text("Mine")
    run = call("export", tiny_folder, "--out", folder / name, *options)
    assert (run.code, complaint in run.err) == (1, True)
    assert [path.read_text() for path in folder.iterdir()] == ["Mine"]


def test_a_full_disk_or_an_interruption_leaves_nothing(tiny_folder, tmp_path, monkeypatch):
    (folder := tmp_path / "out").mkdir()
    (folder / ".x.gguf.0123.tmp").write_text("From a kill")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=writer.DISK_MARGIN))
        with pytest.raises(OutsizeError, match="of disk"):
            outsize.export(tiny_folder, folder / "x.gguf")

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(tensors, "rounded", interrupt)
    with pytest.raises(KeyboardInterrupt):
        outsize.export(tiny_folder, folder / "x.gguf")
    assert not list(folder.iterdir())


@pytest.mark.parametrize(("value", "kind"), [(float("nan"), "F32"), (1e5, "F16")])
def test_values_that_the_type_cannot_hold_are_refused(value, kind, save, out):
    model = tiny.random_model(num_hidden_layers=1)
    model.lm_head.weight.data[3, 4] = value
    with pytest.raises(OutsizeError, match="not finite"):
        outsize.export(save(model), out, type=kind)


def test_the_template_the_ends_and_the_sampling_carry_over(tiny_folder, tmp_path, out, caplog):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    sampling = {"do_sample": True, "temperature": 1, "top_k": 7, "repetition_penalty": 1.25}
    edit_json(folder / "generation_config.json", eos_token_id=[2, 9, 10, 11], **sampling)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("Tools")
    values = values_of(outsize.export(folder, out))
    assert values["tokenizer.chat_template"] == tiny.TEMPLATE
    assert values["tokenizer.chat_template.tool_use"] == "Tools"
    assert (values["tokenizer.ggml.add_bos_token"], values["tokenizer.ggml.eos_token_id"]) == (1, 1)
    assert "will run past [11]" in caplog.text
    with outsize.LLM(out):
        (path,) = (tmp_path / "cache").glob("gguf/*/generation_config.json")
        assert json.loads(path.read_text()) == sampling | {"eos_token_id": [1, 2, 9, 10]}
