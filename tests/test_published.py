"""Published models' configs and tensor names, the defaults of `transformers`, and what `plan` says
of configs that cannot run."""

import json
import re
import tomllib
from pathlib import Path

import pytest
import torch
from support import tiny
from support.driving import edit_json
from transformers import AutoConfig, AutoModelForCausalLM

from outsize import OutsizeError
from outsize.checkpoint.locator import TensorLocator
from outsize.checkpoint.multimodal import text_config
from outsize.checkpoint.source import Source
from outsize.formats.layouts import BF16
from outsize.memory.weight import Weight
from outsize.models.families import FAMILIES, build_model, read_config

FOLDER = Path(__file__).parent / "fixtures" / "published"
CONFIGS = {path.stem: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))}
TENSORS = tomllib.loads((FOLDER / "tensors.toml").read_text())
FEW_EXPERTS = {"n_routed_experts": 12, "num_experts": 12}


def built(config):
    return build_model(read_config(config), lambda *x: Weight.lay_out(*x, BF16, "original"))


def expanded(pattern):
    if not (choice := re.search(r"\{(.*?)\}", pattern)):
        return [pattern]
    return [x for own in choice[1].split(",") for x in expanded(pattern.replace(choice[0], own, 1))]


@pytest.mark.parametrize("name", TENSORS)
def test_a_checkpoint_s_tensors_are_those_of_its_family(name, tmp_path):
    config = text_config(CONFIGS[name])
    config |= {key: count for key, count in FEW_EXPERTS.items() if key in config}
    counts = {"N": config["num_hidden_layers"], "E": 12, "S": config.get("split_ngram_parts")}
    patterns = [x for each in TENSORS[name].split() for x in expanded(each)]
    index = {pattern: pattern for pattern in patterns}  # Each has a shard of its own.
    for letter, count in counts.items():
        place = re.compile(rf"(?<=[._]){letter}\b")
        index = {
            place.sub(str(number), key): shard
            for key, shard in index.items()
            for number in range(count if place.search(key) else 1)
        }
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    model = built(config)
    given = model.weights, model.stored(), model.tied, None, model.alternatives
    locator = TensorLocator(Source(name, tmp_path), *given)
    locator.check()
    later_pieces = re.compile(r".*[kv]_conv1d")  # They are read with the first.
    used = locator.shards_with_more_than(set())
    assert used == sorted(x for x in patterns if not later_pieces.match(x))


@pytest.mark.thorough
@pytest.mark.parametrize("name", [*CONFIGS, *FAMILIES])
def test_parameters_are_counted_as_transformers_counts_them(name, tmp_path, call, quick_probes):
    stored = CONFIGS.get(name) or AutoConfig.for_model(name).to_dict()
    if name == "glm4_moe":  # Its default head would rotate an odd number of columns.
        stored["head_dim"] = 128
    (path := tmp_path / "config.json").write_text(json.dumps(stored))
    config = text_config(stored)
    config.pop("quantization_config", None)
    run = call("plan", path, "--json")
    assert run.code == 0, run.err
    assert (report := json.loads(run.out))["unknown_settings"] == []
    if name != "qwen4_exp_text":  # Its defaults lack an indexer, so `transformers` cannot build it.
        with torch.device("meta"):
            theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
        assert report["parameters"] == theirs.num_parameters()


def test_a_plan_names_settings_that_nothing_reads(save, call, quick_probes):
    edit_json((folder := save(tiny.random_model())) / "config.json", spiral_turns=3, use_cache=True)
    assert re.search(r"these settings have no effect: spiral_turns\s*\n", call("plan", folder).out)


def test_an_unknown_family_is_described(tmp_path, call):
    config = CONFIGS["Qwen3-Next-80B-A3B-Thinking"] | {"model_type": "qwen9"}
    config |= {"layer_types": ["spiral", "full_attention"], "spiral_turns": 3, "swiglu_limit": 7}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    assert (run := call("plan", path)).code
    assert (
        "'qwen9' is not supported. The nearest family is qwen3_next. Layer types that no family "
        "has: spiral. Settings that no family has: spiral_turns. Settings that only other "
    ) in " ".join(run.err.split())
    assert "swiglu_limit" in run.err


@pytest.mark.parametrize("config", [{}, {"model_type": [], "text_config": {"layer_types": [[]]}}])
def test_a_config_that_tells_nothing_is_refused(config):
    with pytest.raises(OutsizeError, match=r"is not supported\. "):
        read_config(config)


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("deepseek_v3", "scoring_func", "softmax"),
        ("minimax_m2", "use_qk_norm", False),
        ("llama", "is_causal", False),
        ("inkling2_loop_text", "local_layer_ids", [0, 2]),
        ("kimi_linear", "linear_attn_config", {"use_full_rank_gate": True}),
        ("mistral", "rope_parameters", tiny.GROWING),
        ("muse_glimmer_text", "layer_rope_theta", [0, 5.0] * 26),
    ],
)
def test_an_option_that_transformers_passes_over_is_refused(family, name, value):
    with pytest.raises(OutsizeError, match=name):
        built({"model_type": family, name: value})
