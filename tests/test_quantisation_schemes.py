"""FP8, NVFP4, compressed-tensors, AWQ and GPTQ, a tensor or a config at a time."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.driving import edit_json
from support.quantising import KINDS

from outsize import OutsizeError, _native
from outsize.checkpoint.part import parts_of
from outsize.checkpoint.quantisation import read_quantisation
from outsize.checkpoint.safetensors_file import read_header
from outsize.formats.interleaving import interleave_rows
from outsize.formats.layouts import BF16
from outsize.formats.unpack import unpack
from outsize.memory.stack import Stack
from outsize.memory.weight import Role, Weight

NAME = "layer.proj.weight"


def stored(folder, config, tensors, stack):
    """The parts of the one matrix, or stack of them, that those tensors hold."""
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "file")
    header = read_header(folder / "file")
    quantisation = read_quantisation({"quantization_config": config})
    (codes,) = header.keys() & {NAME, *quantisation.aliases(NAME)}
    return [
        part.with_companions({name: header[name] for name in part.companions if name in header})
        for part in parts_of(header[codes], stack, quantisation)
    ]


def matrix(rows, columns):
    return Weight.lay_out(NAME, (rows, columns), Role.PROJECTION, BF16, "original")


def interleaved(stored, format, rows, columns):
    """What arrives when a part is read where it lies."""
    file = np.fromfile(stored.fields[0][0], np.uint8)
    fields = [field._replace(start=field.start + file.ctypes.data) for _, field in stored.fields]
    packed = interleave_rows(format, fields, stored.first + rows, columns, stored.nibble_run)
    return packed[format.matrix_bytes(stored.first, columns) :]


def assert_holds(part, expected, first=0):
    packed, format = part.read(first, len(expected)), part.format
    if first == 0 and (rows := part.stored_rows()):
        assert np.array_equal(interleaved(rows, format, *expected.shape), packed)
    assert torch.equal(unpack(torch.from_numpy(packed), format, *expected.shape), expected)
    for isa in _native.supported_isas():
        found, cpu = torch.empty(expected.shape), _native.Cpu(isa, 1)
        cpu.unpack(format.code, packed.ctypes.data, 0, *found.shape, found.data_ptr())
        assert torch.equal(found, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_every_value_is_kept(kind, tmp_path):
    (config, method, format), columns = KINDS[kind], 384 if re.search("g128|bytes", kind) else 320
    torch.manual_seed(0)
    # Scales that are subnormal in f16 or E4M3, and groups whose zero point is at either end.
    values = torch.randn(152, columns) * 10 ** -(5 * torch.rand(152, 1))
    values[3], values[8] = values[3].abs(), -values[8].abs()
    tensors, expected = method(NAME, values)
    assert (expected - values).norm() < 0.35 * values.norm()
    (part,) = stored(tmp_path, config, tensors, Stack(values.shape, [matrix(*values.shape)]))
    assert part.format.name == format
    assert (part.stored_rows() is None) == bool(re.search("asym|awq|gptq|int4-g64", kind))
    assert_holds(part, expected)
    assert_holds(part, expected[21:139], 21)
    forecast = read_quantisation({"quantization_config": config}).forecast
    assert forecast(NAME, Role.PROJECTION, BF16).bits == part.format.bits


@pytest.mark.parametrize(
    ("tool", "config"),
    [
        ("awq", {"quant_method": "awq", "group_size": 64}),
        ("gptq4", {"quant_method": "gptq", "group_size": 64, "bits": 4}),
        ("gptq8", {"quant_method": "gptq", "group_size": 64, "bits": 8}),
        ("nvfp4", {"quant_algo": "NVFP4"}),
    ],
)
def test_it_reads_what_the_tools_themselves_wrote(tool, config, tmp_path):
    """AutoAWQ 0.2.9, AutoGPTQ 0.7.1 and ModelOpt 0.49 packed these, and gave their values."""
    saved = load_file(Path(__file__).parent / "fixtures/quantised-by-tools.safetensors")
    own = {name.replace(f"{tool}/", "layer.proj."): saved[name] for name in saved if tool in name}
    (part,) = stored(tmp_path, config, own, Stack((32, 128), [matrix(32, 128)]))
    assert_holds(part, own["layer.proj.values"])


@pytest.mark.parametrize(
    "kind", ["fp8-block-64", "modelopt-nvfp4", "ct-int4-g32", "ct-int4-g32-asym"]
)
def test_experts_may_be_stacked(kind, tmp_path):
    config, method, _ = KINDS[kind]
    each = [method(NAME, torch.randn(64, 128) * (1 + expert)) for expert in range(3)]
    tensors = {name: torch.stack([own[name] for own, _ in each]) for name in each[0][0]}
    stack = Stack.of(3, [matrix(32, 128) for _ in range(6)], runs=(32, 32))
    halves = [half for _, values in each for half in values.chunk(2)]
    for part, expected in zip(stored(tmp_path, config, tensors, stack), halves, strict=True):
        assert_holds(part, expected)


LAYER = "model.layers.1"
MODULES = ["lm_head", f"{LAYER}.self_attn.q_proj", f"{LAYER}.mlp.experts.3.up_proj"]
GPTQ, AWQ = {"quant_method": "gptq", "bits": 4}, {"quant_method": "awq"}
BY_LAYER = {
    "lm_head": {"quant_algo": "FP8"},
    "model.language_model.layers.1.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (AWQ | {"modules_to_not_convert": ["self_attn", "gate"]}, "bf16 bf16 uint4_g128"),
        (GPTQ | {"lm_head": True, "dynamic": {"-:.*attn": {}}}, "uint4_g128 bf16 uint4_g128"),
        (GPTQ | {"dynamic": {"+:.*experts": {"bits": 8}}}, "bf16 uint4_g128 uint8_g128"),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"]]}, "bf16 uint4_g128 bf16"),
        ({"quant_algo": "FP8", "exclude_modules": ["*.self_attn*"]}, "fp8 bf16 fp8"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": BY_LAYER}, "fp8 bf16 nvfp4_scaled"),
        (
            KINDS["ct-int4-g32"][0] | {"ignore": ["re:model.language_model.*mlp"]},
            "int4_g32 int4_g32 bf16",
        ),
    ],
)
def test_each_tool_names_modules_in_its_own_way(config, expected):
    forecast = read_quantisation({"quantization_config": config}).forecast
    roles = zip(MODULES, [Role.HEAD, Role.PROJECTION, Role.EXPERT], strict=True)
    assert [forecast(f"{name}.weight", role, BF16).name for name, role in roles] == expected.split()


def test_tensors_decide_where_a_config_names_them_in_another_way(tmp_path):
    kinds = "ct-int8-g32", "ct-int4-g32", "ct-int4-g32-asym"
    groups = {kind: KINDS[kind][0]["config_groups"]["group_0"] for kind in kinds}
    config = {"quant_method": "compressed-tensors", "config_groups": groups}
    for kind in kinds:
        tensors, expected = KINDS[kind][1](NAME, torch.randn(16, 64))
        assert_holds(
            *stored(tmp_path, config, tensors, Stack((16, 64), [matrix(16, 64)])), expected
        )


def with_weights(**changes):
    group = (config := KINDS["ct-int4-g32"][0])["config_groups"]["group_0"]
    return config | {"config_groups": {"only": group | {"weights": group["weights"] | changes}}}


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"quant_method": "bitsandbytes"}, "with bitsandbytes, which is not supported"),
        (GPTQ | {"desc_act": True}, "GPTQ in activation order"),
        (GPTQ | {"bits": 3}, "GPTQ in 3 bits"),
        (GPTQ | {"group_size": 16}, "not a multiple of 32"),
        (GPTQ | {"checkpoint_format": "marlin"}, "GPTQ for marlin"),
        (AWQ | {"version": "gemv"}, "AWQ for gemv"),
        ({"quant_algo": "NVFP4_AWQ"}, "ModelOpt's NVFP4_AWQ"),
        (with_weights(actorder="group"), "activation order"),
        (with_weights(num_bits=2), "int2"),
        (with_weights() | {"transform_config": {"config_groups": {}}}, "transforms"),
        (with_weights() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
        (with_weights() | {"ignore": ["re:("]}, "Cannot read the compressed-tensors settings"),
        ({"quant_method": "gptq"}, "lacks 'bits'"),
        *(
            ({"quant_method": "fp8", "weight_block_size": block}, "multiple of 32|Cannot read")
            for block in ([128], [128, 16], [0, 128], ["a", "b"])
        ),
    ],
)
def test_other_variants_are_refused_by_name(config, complaint):
    with pytest.raises(OutsizeError, match=complaint):
        read_quantisation({"quantization_config": config})


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("quantization_config.json", {"quant_method": "exl3"}, "exl3"),
        ("config.json", {"quantization": {"bits": 4}}, "MLX"),
    ],
)
def test_another_method_is_not_planned_as_floats(
    name, content, complaint, tiny_folder, tmp_path, call
):
    (tmp_path / name).write_text("{}")
    shutil.copy(tiny_folder / "config.json", tmp_path)
    edit_json(tmp_path / name, **content)
    for model in tmp_path, tmp_path / "config.json":
        run = call("plan", model)
        assert run.code == 1
        assert re.search(f"quantised with {complaint} .*{name}.*not supported", run.err)


@pytest.mark.parametrize(
    ("kind", "ending", "spoil", "complaint"),
    [
        ("awq-g64", "qzeros", None, "lacks .*qzeros"),
        ("awq-g64", "qweight", lambda x: x.T, "has shape"),
        ("gptq-4-g32", "g_idx", lambda x: x.flip(0), "activation order"),
        ("gptq-4-g32", "scales", lambda x: x.float(), "F32 scales for asymmetric int4"),
        ("gptq-4-g32", "scales", lambda x: x * torch.inf, None),
        ("ct-int4-g32-asym", "zero_point", None, "lacks .*zero_point"),
        ("ct-nvfp4", "global_scale", None, "lacks .*global_scale"),
        ("ct-nvfp4", "global_scale", lambda x: x * 0, None),
        ("modelopt-nvfp4", "weight_scale", lambda x: (x.float() * torch.nan).to(x.dtype), None),
    ],
)
def test_faulty_tensors_are_refused(kind, ending, spoil, complaint, tmp_path):
    config, method, _ = KINDS[kind]
    tensors, _ = method(NAME, torch.randn(32, 128))
    tensor = tensors.pop(name := next(name for name in tensors if name.endswith(ending)))
    tensors |= {name: spoil(tensor)} if spoil else {}

    def read():
        return stored(tmp_path, config, tensors, Stack((32, 128), [matrix(32, 128)]))[0].read(0, 32)

    if complaint is None:  # Its reader then says that they are not finite.
        assert read() is None
    else:
        with pytest.raises(OutsizeError, match=complaint):
            read()
