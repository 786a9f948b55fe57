"""Vision towers from GGUF files, against the models that those were written from."""

import shutil

import pytest
import torch
from huggingface_hub import constants
from support import gguf_files, mmproj_files, vision
from support.hub import REPO, serving
from support.vision import encode, model_inputs, open_tower, picture, their_rows

from outsize.checkpoint.hub import find_source
from outsize.checkpoint.vision import find_tower
from outsize.errors import ModelError
from outsize.models.vision.families import build_processor
from outsize.runtime import loading
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.options import Options

WIDE = {"hidden_size": 64}  # Whole blocks, which `intermediate_size` is not, as in real towers.
CLIPPED = {"use_clipped_linears": True, "standardize": True, "position_embedding_size": 840}
IMAGE = picture(67, 41)


def assert_matches(files, model, **settings):
    placeholder = build_processor(files.config).placeholder
    expected = their_rows(
        model, model_inputs(model.config.model_type, placeholder, [IMAGE], **settings)
    )
    torch.testing.assert_close(encode(files, IMAGE), expected, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize(
    ("family", "config", "kind", "swapped"),
    [
        ("idefics3", {}, "F16", True),
        ("idefics3", WIDE, "Q8_0", False),
        ("qwen3_5", WIDE, "Q8_0", False),
        ("gemma3", WIDE, "Q8_0", False),
        ("gemma3", {}, "F32", True),
        ("gemma4", CLIPPED, "BF16", False),
    ],
    ids=str,
)
def test_embeddings(tmp_path, family, config, kind, swapped):
    model = vision.tiny_vlm(tmp_path / "model", family, config)
    path = mmproj_files.write(
        model, tmp_path / "eyes.gguf", kind, extra=["a.blk.0"], swapped=swapped
    )
    settings = {"max_soft_tokens": 280} if family == "gemma4" else {}
    assert_matches(open_tower(tmp_path / "model", tmp_path, path), model, **settings)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A model, and a folder with its two files."""
    folder, model = (
        tmp_path_factory.mktemp("pair"),
        vision.random_vlm("idefics3", text=gguf_files.SHAPE),
    )
    gguf_files.write(gguf_files.small_model(), folder / "smol-2-Q8_0.gguf")
    mmproj_files.write(model, folder / "mmproj-smol-2-f16.gguf", "F16")
    return model, folder


def test_the_one_beside_a_model_is_found(pair, tmp_path):
    model, folder = pair[0], shutil.copytree(pair[1], tmp_path / "files")
    path, own = folder / "smol-2-Q8_0.gguf", folder / "mmproj-smol-2-f16.gguf"
    for name in "mmproj-smol-1-f16.gguf", "mmproj-smol-2-Q8_0.gguf":
        shutil.copy(own, folder / name)
    mmproj_files.write(model, folder / "mmproj-F16.gguf", keys={"vision.projection_dim": 64})
    (folder / "mmproj-Damaged.gguf").write_bytes(b"GGUF")
    files = open_tower(path, tmp_path)
    assert files.source.name == str(own)
    assert_matches(files, model)
    assert open_tower(path, tmp_path, "mmproj-smol-1-f16.gguf").source.name.endswith("1-f16.gguf")

    loading.pack(ModelFiles(str(path), Options.parse(cache_dir=tmp_path)), tmp_path / "packed")
    for each in folder.glob("mmproj-smol*"):
        each.unlink()
    assert find_tower(find_source(str(path), tmp_path), tmp_path) is None
    assert_matches(open_tower(tmp_path / "packed", tmp_path), model)


def test_from_the_hub(pair, tmp_path, monkeypatch):
    model, folder = pair
    with serving(folder, tmp_path, monkeypatch):
        named = open_tower(folder / "smol-2-Q8_0.gguf", tmp_path, f"{REPO}:mmproj-smol-2-f16.gguf")
        files = open_tower(REPO, tmp_path)
        assert files.source.name == named.source.name
        assert files.needs_download
        assert_matches(files, model)
        with pytest.raises(ModelError, match="has no file"):
            open_tower(REPO, tmp_path, f"{REPO}:other.gguf")
        ModelFiles(REPO, Options.parse(cache_dir=tmp_path)).prepare()
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert_matches(open_tower(REPO, tmp_path), model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keys": {"projector_type": "pixtral"}}, "type pixtral"),
        ({"keys": {"projector_type": "gemma3"}}, "for another model"),
        ({"keys": {"vision.projection_dim": 64}}, "for another model"),
        ({"keys": {"vision.patch_size": None}}, "lacks 'patch_size'"),
        ({"keys": {"vision.patch_size": 2}}, "does not suit"),
        ({"keys": {"vision.block_count": 3}}, "lacks v.blk.2"),
        ({"extra": ["v.pre_ln.weight"]}, "has v.pre_ln.weight"),
    ],
)
def test_a_wrong_file_is_refused(pair, tmp_path, changes, message):
    model, folder = pair
    path = mmproj_files.write(model, tmp_path / "eyes.gguf", **changes)
    with pytest.raises(ModelError, match=message):
        open_tower(folder / "smol-2-Q8_0.gguf", tmp_path, path).prepare()


def test_a_missing_file_is_refused(pair, tmp_path):
    with pytest.raises(ModelError, match="There is no file"):
        open_tower(pair[1] / "smol-2-Q8_0.gguf", tmp_path, tmp_path / "eyes.gguf")
