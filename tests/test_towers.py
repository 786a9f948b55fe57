"""Vision towers and their processors against `transformers`, on tiny random models."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import vision
from support.bench import ISAS
from support.driving import edit_json
from support.marks import thorough
from support.vision import encode, model_inputs, open_tower, picture, their_rows
from transformers import AutoConfig, AutoModel
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from outsize.checkpoint.hub import find_source
from outsize.checkpoint.source import ConfigSource
from outsize.checkpoint.vision import find_tower
from outsize.errors import InputError, ModelError
from outsize.models.families import read_config
from outsize.models.vision.families import build_processor
from outsize.runtime import loading
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.options import Options
from outsize.runtime.packed_model import PackedModel

KINDS = "idefics3", "qwen3_5", "gemma3", "gemma4"
SIZES = [(67, 41), (20, 150), (9, 9), (300, 2), (64, 64), (31, 33)]
STILL = {"temporal_patch_size": 1}
VARIANTS = [
    *((family, {}, {}) for family in KINDS),
    ("gemma4", {"use_clipped_linears": True, "standardize": True, "num_key_value_heads": 2}, {}),
    ("smolvlm", {"hidden_act": "gelu"}, {"do_image_splitting": False, "resample": 3}),
    thorough("idefics3", {"image_size": 27}, {"max_image_size": {"longest_edge": 27}}),
    thorough("qwen3_5_moe", {"rope_parameters": {"rope_theta": 30.0}}, {"do_normalize": False}),
    thorough("qwen4", STILL | {"spatial_merge_size": 3}, STILL | {"merge_size": 3}),
    thorough("qwen4_moe", {}, {"size": {"shortest_edge": 1000, "longest_edge": 1000}}),
    thorough("qwen4_exp", {}, {}),
]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Gives a family's model, with a copy of its folder."""
    known = {}

    def get(family):
        if family not in known:
            folder = tmp_path_factory.mktemp(family)
            known[family] = vision.tiny_vlm(folder, family), folder
        model, folder = known[family]
        return model, shutil.copytree(folder, tmp_path_factory.mktemp("copy") / "model")

    return get


def prompt_ids(family, processor, size):
    known, layout = vision.tokenizer(family), processor.layout(*size)
    counts, token = (t.tokens for t in layout.tiles), known.convert_tokens_to_ids(processor.token)
    short = known.encode(f"a{layout.text}b", add_special_tokens=False)
    return [each for each in short for _ in range(next(counts) if each == token else 1)]


@pytest.mark.parametrize(("family", "config", "settings"), VARIANTS, ids=str)
def test_tokens_and_embeddings(tmp_path, family, config, settings):
    model = vision.tiny_vlm(tmp_path / "model", family, config, settings=settings)
    files = open_tower(tmp_path / "model", tmp_path)
    processor = build_processor(files.config)
    for size in SIZES[: 2 if config or settings else None]:
        image = picture(*size)
        inputs = model_inputs(family, f"a{processor.placeholder}b", [image], **settings)
        assert prompt_ids(family, processor, size) == inputs["input_ids"][0].tolist()
        expected = their_rows(model, inputs)
        torch.testing.assert_close(encode(files, image), expected, rtol=1e-4, atol=2e-4)
    language = sum(p.numel() for p in [*model.get_decoder().parameters(), model.lm_head.weight])
    weights = [w for w in files.model.weights if "put_m" not in w.name and ".std_" not in w.name]
    assert sum(w.parameters for w in weights) == model.num_parameters() - language


@pytest.mark.parametrize("family", KINDS)
def test_pixels_are_the_same_bits(made, tmp_path, family):
    processor = build_processor(open_tower(made(family)[1], tmp_path).config)
    for size in SIZES:
        theirs = model_inputs(family, processor.placeholder, [picture(*size)])
        values = theirs["pixel_values"]
        if family == "gemma4":
            values = 2 * (values[theirs["image_position_ids"][..., 0] >= 0] - 0.5)
        if family == "qwen3_5":
            values = values.view(len(values), 3, 2, -1)[:, :, 0]
        ours = np.concatenate(list(processor.patches(picture(*size))))[:, :48]
        assert np.array_equal(np.sort(ours.ravel()), np.sort(values.numpy().ravel()))


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_5", "gemma3", "gemma4"])
def test_a_config_alone_gives_the_defaults_of_transformers(tmp_path, family):
    parts = {"text_config": {"num_hidden_layers": 2}, "vision_config": {}}
    parts |= {"scale_factor": 7} if family == "smolvlm" else {}
    if family == "gemma3":
        parts |= {"vision_config": {"vision_use_head": False}, "mm_tokens_per_image": 49}
    (path := tmp_path / "config.json").write_text(json.dumps(parts | {"model_type": family}))
    with torch.device("meta"):
        model = AutoModel.from_config(AutoConfig.for_model(family, **parts))
    files = PackedModel(find_tower(ConfigSource(path), tmp_path), Options.parse(cache_dir=tmp_path))
    expected = model.num_parameters() - model.get_decoder().num_parameters()
    assert sum(weight.parameters for weight in files.model.weights) == expected


def real_processor(family, max_tokens=None, **settings):
    sizes = {"image_size": 512, "patch_size": 16, "scale_factor": 4, "preprocessor": settings}
    return build_processor(read_config({"model_type": f"{family}_tower"} | sizes), max_tokens)


def test_layouts_at_real_sizes():
    sides = np.exp(np.random.default_rng(0).uniform(0, 9, (1000, 2))).astype(int).tolist()
    qwen, gemma, idefics = map(real_processor, ["qwen", "gemma4", "idefics3"])
    fixed = real_processor("qwen", min_pixels=50_000, max_pixels=50_000)
    limited = [real_processor(family, n) for family in ("qwen", "gemma4") for n in (1, 60)]
    longest = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
    tiling = vision.image_processor("idefics3", **longest)
    for width, height in [*sides, *((side, side) for side in range(1, 200))]:
        ((rows, columns, _),) = gemma.layout(width, height).tiles
        assert (48 * rows, 48 * columns) == get_aspect_ratio_preserving_size(
            height, width, 16, 2520, 3
        )
        if max(width, height) > 200 * min(width, height):
            with pytest.raises(InputError, match="too narrow"):
                qwen.layout(width, height)
            continue
        for processor, pixels in (qwen, (1 << 16, 1 << 24)), (fixed, (50_000, 50_000)):
            ((rows, columns, _),) = processor.layout(width, height).tiles
            assert (32 * rows, 32 * columns) == smart_resize(height, width, 32, *pixels)
        assert (
            len(idefics.layout(width, height).tiles)
            == tiling.get_number_of_image_patches(height, width)[0]
        )
        for processor in qwen, gemma, idefics, fixed, *limited:
            tokens = sum(tile.tokens for tile in processor.layout(width, height).tiles)
            assert 0 < tokens <= processor.max_tokens
    assert [each.max_tokens for each in (*limited, idefics)] == [1, 60, 1, 60, 17 * 64]


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_the_same_bits_whatever_the_threads_and_instructions(made, tmp_path, monkeypatch, family):
    folder, image = made(family)[1], picture(67, 41)
    expected = encode(open_tower(folder, tmp_path, threads=1), image)
    for isa in ISAS:
        monkeypatch.setenv("OUTSIZE_ISA", isa)
        files = open_tower(folder, tmp_path, threads=3)
        assert files.options.processor.isa == isa
        assert torch.equal(encode(files, image), expected)


@pytest.mark.parametrize(
    "prefix", ["vision_tower.vision_model", "model.vision_tower.vision_model", "model.vision_tower"]
)
def test_gemma_3_under_each_releases_names(made, tmp_path, prefix):
    model, folder = made("gemma3")
    expected, path = (
        encode(open_tower(folder, tmp_path), picture(9, 9)),
        folder / "model.safetensors",
    )
    save_file(
        {name.replace("model.vision_tower", prefix): x for name, x in model.state_dict().items()},
        path,
    )
    assert torch.equal(encode(open_tower(folder, tmp_path), picture(9, 9)), expected)


@pytest.mark.parametrize("setting", [None, "vision"])
def test_gemma_4_says_whether_an_images_tokens_see_ahead(made, tmp_path, setting):
    model, folder = made("gemma4")
    text = model.config.text_config.to_dict() | {"use_bidirectional_attention": setting}
    edit_json(folder / "config.json", text_config=text)
    assert build_processor(open_tower(folder, tmp_path).config).bidirectional == bool(setting)


def test_settings_within_the_processors_file(made, tmp_path):
    _, folder = made("qwen3_5")
    settings = json.loads((folder / "preprocessor_config.json").read_text()) | {"max_pixels": 640}
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    assert len(encode(open_tower(folder, tmp_path), picture(200, 200))) == 9


def test_only_the_towers_shards_are_read(tmp_path):
    model = vision.tiny_vlm(folder := tmp_path / "model", "idefics3", max_shard_size=100_000)
    files = open_tower(folder, tmp_path)
    others = {path.name for path in folder.glob("*.safetensors")} - {*files.source.shards()}
    assert others
    for name in others:
        assert all("vision" not in tensor for tensor in load_file(folder / name))
        (folder / name).write_bytes(b"")
    expected = their_rows(model, model_inputs("idefics3", "<image>", [picture(9, 9)]))
    torch.testing.assert_close(encode(files, picture(9, 9)), expected, rtol=1e-4, atol=2e-4)


def test_a_packed_model_has_its_tower(made, tmp_path):
    (_, folder), out = made("gemma3"), tmp_path / "packed"
    expected = encode(open_tower(folder, tmp_path), picture(9, 9))
    loading.pack(ModelFiles(str(folder), Options.parse(cache_dir=tmp_path, weights="q8")), out)
    shutil.rmtree(folder)
    assert torch.equal(encode(open_tower(out, tmp_path), picture(9, 9)), expected)
    shutil.rmtree(out / "tower")
    with pytest.raises(ModelError, match="packed without its vision tower"):
        open_tower(out, tmp_path)


def test_a_model_for_text_has_none(tiny_folder, tmp_path):
    assert find_tower(find_source(str(tiny_folder), tmp_path), tmp_path) is None


@pytest.mark.parametrize(
    ("family", "config", "settings", "message"),
    [
        ("idefics3", {"hidden_act": "relu"}, {}, "hidden_act 'relu'"),
        ("idefics3", {"num_channels": 1}, {}, "three channels"),
        ("idefics3", {"image_size": 20}, {}, "scale_factor must divide"),
        ("idefics3", {}, {"max_image_size": {"longest_edge": 32}}, "max_image_size"),
        ("idefics3", {}, {"do_resize": False}, "do_resize"),
        ("idefics3", {}, {"size": 5}, "size 5"),
        ("idefics3", {}, {"image_std": [1, 0, 1]}, "image_std"),
        ("idefics3", {}, {"image_mean": "grey"}, "image_mean"),
        ("qwen3_5", {"deepstack_visual_indexes": [1]}, {}, "deepstack_visual_indexes"),
        ("qwen3_5", {"rope_parameters": {"rope_type": "yarn"}}, {}, "axial"),
        ("qwen3_5", {"out_hidden_size": 8}, {}, "out_hidden_size"),
        ("qwen3_5", {}, {"merge_size": 4}, "merge_size is 4"),
        ("gemma3", {}, {"do_pan_and_scan": True}, "do_pan_and_scan"),
    ],
)
def test_what_cannot_run_is_named(made, tmp_path, family, config, settings, message):
    model, folder = made(family)
    edit_json(folder / "config.json", vision_config=model.config.vision_config.to_dict() | config)
    edit_json(folder / "preprocessor_config.json", **settings)
    with pytest.raises(ModelError, match=message):
        build_processor(open_tower(folder, tmp_path).config)
