"""Quantised checkpoints, each with its twin in fp32.

compressed-tensors makes and dequantises its own. The others are written to the layouts that their
tools publish, and their twins come from the numbers before those are packed.
"""

import json
import re
import shutil
from functools import partial

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def write(folder, tensors, quantisation):
    """Scales go in a shard of their own, as some do in real checkpoints."""
    for old in folder.glob("*.safetensors"):
        old.unlink()
    places = {name: f"{'a' if 'scale' in name else 'b'}.safetensors" for name in tensors}
    for shard in set(places.values()):
        own = {name: tensors[name].contiguous() for name in tensors if places[name] == shard}
        save_file(own, folder / shard, {"format": "pt"})
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    config |= {"quantization_config": quantisation} if quantisation else {}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def quantise(source, out, config, method, chosen=lambda name: "_proj" in name):
    """The folders of a checkpoint and its twin. `method(name, matrix)` gives a matrix's tensors,
    and the values that they stand for."""
    tensors = {k: v for path in source.glob("*.safetensors") for k, v in load_file(path).items()}
    twin = {name: tensor.float() for name, tensor in tensors.items()}
    for name in [name for name in tensors if tensors[name].ndim > 1 and chosen(name)]:
        own, twin[name] = method(name, tensors.pop(name))
        tensors |= own
    for folder in (folders := (out / "quantised", out / "twin")):
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    return write(folders[0], tensors, config), write(folders[1], twin, None)


def extremes(matrix, block):
    """Of each block. A side of None is the whole of it."""
    rows, columns = (own or whole for own, whole in zip(block, matrix.shape[-2:], strict=True))
    padded = torch.nn.functional.pad(
        matrix, (0, -matrix.shape[-1] % columns, 0, -matrix.shape[-2] % rows)
    )
    blocks = padded.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))

    def spread(values):
        values = values.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
        return values[..., : matrix.shape[-2], : matrix.shape[-1]].float()

    return blocks.amin((-3, -1)), blocks.amax((-3, -1)), spread


def compressed_tensors(format, dtype=torch.bfloat16, **weights):
    """As (config, method), like the others."""
    scheme = QuantizationScheme(targets=["Linear"], weights=(args := QuantizationArgs(**weights)))
    compressor = BaseCompressor.get_value_from_registry(format)
    blocks = {"tensor": (None, None), "channel": (1, None), "block": args.block_structure}

    def method(name, matrix):
        matrix = matrix.to(dtype)
        low, high, _ = extremes(matrix, blocks.get(args.strategy, (1, args.group_size)))
        low, high = (x[0] if args.strategy == "tensor" else x for x in (low, high))
        whole = generate_gparam(low.min(), high.max()) if "nvfp4" in format else None
        scale, zero = calculate_qparams(low, high, args, whole)
        own = {"weight": matrix, "weight_scale": scale, "weight_zero_point": zero}
        own |= {"weight_global_scale": whole} if whole is not None else {}
        own = compressor.compress(own, scheme)
        if "fp4" in format:  # Its own way rounds them to bf16.
            codes = unpack_fp4_from_uint8(own["weight_packed"], *matrix.shape, torch.float32)
            scale = own["weight_scale"]
            scale = (scale if whole is not None else decompress_mx_scale(scale)).float()
            values = dequantize(codes, scale, args=args, global_scale=whole)
        else:
            wide = own | {"weight_scale": own["weight_scale"].float()}
            values = compressor.decompress(wide, scheme)["weight"]
        assert values.dtype is torch.float32
        return {name.removesuffix("weight") + key: own[key] for key in own}, values

    group = scheme.model_dump(mode="json") | {"format": format}
    config = {"quant_method": "compressed-tensors", "format": format, "ignore": ["lm_head"]}
    return config | {"config_groups": {"group_0": group}}, method


def fp8(config, suffix, block, dtype=torch.float32, shape=None):
    def method(name, matrix):
        low, high, spread = extremes(matrix.float(), block)
        scales = torch.maximum(-low, high) / 448
        scales = (2 ** scales.log2().ceil() if dtype.itemsize == 1 else scales).to(dtype)
        codes = (matrix / spread(scales.float())).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored = scales.view(torch.uint8) if dtype.itemsize == 1 else scales
        own = {name: codes, name + suffix: stored if shape is None else shape(stored)}
        return own, codes.float() * spread(scales.float())

    return config, method


def modelopt_nvfp4(name, matrix):
    low, high, spread = extremes(matrix.float(), (1, 16))
    whole = matrix.float().abs().max() / (6 * 448)
    scales = (torch.maximum(-low, high) / 6 / whole).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    steps = spread(scales.float() * whole)
    sizes = torch.bucketize((matrix / steps).abs(), (E2M1[1:] + E2M1[:-1]) / 2)
    codes = (sizes + 8 * (matrix < 0)).byte()
    own = {name: codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scale": scales}
    own |= {f"{name}_scale_2": whole, name.replace("weight", "input_scale"): torch.tensor(0.1)}
    return own, E2M1[sizes].copysign(matrix.float()) * steps


def words(values, bits, order=None):
    """Packs the last dimension, with the first of `order` in the lowest bits."""
    fields = values.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1)


def transposed(tool, bits, group_size, dtype=torch.float16, **settings):
    """AWQ or GPTQ, by rounding to nearest."""

    def method(name, matrix):
        low, high, spread = extremes(matrix.float(), (1, max(group_size, 0)))
        scales = ((high - low) / (2**bits - 1)).clamp(min=1e-5).to(dtype)
        zeros = (-low / scales).round().clamp(0, 2**bits - 1)
        codes = (matrix / spread(scales) + spread(zeros)).round().clamp(0, 2**bits - 1)
        if tool == "awq":
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            own = {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order)}
        else:
            less = settings.get("checkpoint_format", "gptq") == "gptq"
            own = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - int(less), bits)}
            own["g_idx"] = torch.arange(matrix.shape[1]) // (group_size % 2**30)
        own = {key: tensor.int() for key, tensor in own.items()} | {"scales": scales.T}
        values = (codes - spread(zeros)) * spread(scales)
        return {name.removesuffix("weight") + key: own[key] for key in own}, values

    return {"quant_method": tool, "bits": bits, "group_size": group_size, **settings}, method


def _modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}


def _in_blocks(*block, **options):
    config = {"quant_method": "fp8", "weight_block_size": block}
    return fp8(config, "_scale_inv", block, **options)


_packed = partial(compressed_tensors, "pack-quantized", num_bits=4)
_bytes = partial(compressed_tensors, "int-quantized", num_bits=8)
_floats = partial(compressed_tensors, "float-quantized", type="float")
_fp4 = partial(compressed_tensors, type="float", num_bits=4)
F16, F32, E8M0 = torch.float16, torch.float32, torch.float8_e8m0fnu
# Each one's config and method, and the format that it should be held in.
KINDS = {
    "fp8-tensor": (
        *fp8({"quant_method": "fp8"}, "_scale_inv", (None, None), shape=torch.squeeze),
        "fp8",
    ),
    "fp8-channel": (*fp8({"quant_method": "fp8"}, "_scale", (1, None)), "fp8"),
    "fp8-block-128": (*_in_blocks(128, 128), "fp8"),
    "fp8-block-64": (*_in_blocks(24, 64, dtype=torch.bfloat16), "fp8_g32"),
    "fbgemm": (*fp8({"quant_method": "fbgemm_fp8"}, "_scale", (1, None)), "fp8"),
    "modelopt-fp8": (*fp8(_modelopt("FP8"), "_scale", (None, None), shape=torch.squeeze), "fp8"),
    "modelopt-fp8-block": (
        *fp8(_modelopt("FP8_PB_WO"), "_scale", (128, 128), shape=lambda x: x[:, None, :, None]),
        "fp8",
    ),
    "modelopt-mxfp8": (*fp8(_modelopt("MXFP8"), "_scale", (1, 32), E8M0), "fp8_g32"),
    "modelopt-nvfp4": (_modelopt("NVFP4"), modelopt_nvfp4, "nvfp4_scaled"),
    "ct-fp8-tensor": (*_floats(strategy="tensor"), "fp8"),
    "ct-fp8-channel": (*_floats(strategy="channel"), "fp8"),
    "ct-fp8-block": (*_floats(strategy="block", block_structure=[128, 128]), "fp8"),
    "ct-nvfp4": (
        *_fp4(
            "nvfp4-pack-quantized",
            strategy="tensor_group",
            group_size=16,
            scale_dtype=torch.float8_e4m3fn,
            zp_dtype=torch.float8_e4m3fn,
        ),
        "nvfp4_scaled",
    ),
    "ct-mxfp4": (
        *_fp4("mxfp4-pack-quantized", group_size=32, scale_dtype=torch.uint8, zp_dtype=torch.uint8),
        "mxfp4",
    ),
    "ct-int4-g32": (*_packed(group_size=32), "int4_g32"),
    "ct-int4-g32-f16": (*_packed(F16, group_size=32), "q4_0"),
    "ct-int4-g32-asym": (*_packed(group_size=32, symmetric=False), "uint4_g32"),
    "ct-int4-g64": (*_packed(group_size=64), "uint4_g64"),
    "ct-int4-g128": (*_packed(group_size=128), "uint4_g128"),
    "ct-int4-g128-asym": (*_packed(F16, group_size=128, symmetric=False), "uint4_g128"),
    "ct-int4-channel-asym": (*_packed(strategy="channel", symmetric=False), "uint4_g128"),
    "ct-int4-tensor-asym": (*_packed(strategy="tensor", symmetric=False), "uint4_g128"),
    "ct-int4-in-bytes": (*_bytes(num_bits=4, group_size=128), "int8_g128"),
    "ct-int8-g32": (*_packed(num_bits=8, group_size=32), "int8_g32"),
    "ct-int8-g32-f16": (*_packed(F16, num_bits=8, group_size=32), "q8_0"),
    "ct-int8-g64-asym": (*_packed(num_bits=8, group_size=64, symmetric=False), "uint8_g32"),
    "ct-int8-g128": (*_packed(num_bits=8, group_size=128), "int8_g128"),
    "ct-w8a8-channel": (*_bytes(strategy="channel"), "int8_g128"),
    "ct-w8a8-channel-asym": (*_bytes(strategy="channel", symmetric=False), "uint8_g128"),
    "ct-w8a8-tensor-f32": (*_bytes(F32, strategy="tensor"), "int8_g128"),
    "awq-g64": (*transposed("awq", 4, 64, version="GEMM"), "uint4_g64"),
    "awq-g128": (*transposed("awq", 4, 128, torch.bfloat16), "uint4_g128"),
    "gptq-4-g32": (*transposed("gptq", 4, 32), "uint4_g32"),
    "gptq-4-g128-v2": (*transposed("gptq", 4, 128, checkpoint_format="gptq_v2"), "uint4_g128"),
    "gptq-4-channel": (*transposed("gptq", 4, -1, desc_act=True), "uint4_g128"),
    "gptq-8-g32-v2": (*transposed("gptq", 8, 32, checkpoint_format="gptq_v2"), "uint8_g32"),
    "gptq-8-g128": (*transposed("gptq", 8, 128), "uint8_g128"),
}


def as_deepseek_v4(saved, fp8=True):
    """From the tensors of `save_pretrained`, those of a published checkpoint and of its twin:
    experts in FP4 as signed bytes, most other matrices in FP8, and E8M0 for every `.scale`."""
    real = [("model.", ""), ("embed_tokens", "embed"), ("hc_head.hc_", "hc_head_")]
    tensors, twin = {}, {}
    for name, tensor in saved.items():
        for old, new in (*real, ("attn.norm", "attn.kv_norm")):
            name = name.replace(old, new)
        tensors[name] = twin[name] = tensor
        if ".experts." in name:
            low, high, spread = extremes(tensor.float(), (1, 32))
            scales = 2 ** (torch.maximum(-low, high).clamp(min=1e-9) / 6).log2().ceil()
            sizes = torch.bucketize((tensor / spread(scales)).abs(), (E2M1[1:] + E2M1[:-1]) / 2)
            codes = (sizes + 8 * (tensor < 0)).byte()
            tensors[name] = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int8)
            twin[name] = E2M1[sizes].copysign(tensor.float()) * spread(scales)
            tensors[name.replace("weight", "scale")] = scales.to(torch.float8_e8m0fnu)
        elif fp8 and re.search(r"(attn\.w\w+|indexer\.wq_b|experts\.w\d)\.weight", name):
            own, twin[name] = _E8M0_BLOCKS(name, tensor)
            tensors[name] = own[name]
            tensors[name.replace("weight", "scale")] = own[name + "s"].view(torch.float8_e8m0fnu)
    return tensors, twin


_E8M0_BLOCKS = fp8({}, "s", (128, 128), torch.float8_e8m0fnu)[1]
