"""`outsize plan`, for models and machines that are not here."""

import json

import pytest
from transformers import AutoConfig

from outsize import OutsizeError
from outsize.memory import usage
from outsize.planning import described
from outsize.planning.hardware import read_hardware
from outsize.system.sizes import GIB, MIB

MACHINE = """name = "Workstation"
cores = 16
ram = "16GiB"
disk = "1TiB"
memory_gb_s = 80
fp32_gflops = 1500
int8_gops = 6000
drive_read_gb_s = 5
drive_write_gb_s = 3
"""
GPU = '[gpu]\nvram = "8GiB"\nmemory_gb_s = 900\nbf16_tflops = 100\nbus_gb_s = 25\n'
EIGHT_BILLION = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}


@pytest.fixture
def plan(call, tmp_path, cache_dir, monkeypatch):
    # A plan counts the process, and this one's size depends on the tests that ran before.
    monkeypatch.setattr(usage, "process_bytes", lambda: 300 * MIB)

    def run(*given, hardware=MACHINE, as_json=True, model="config.json", family="llama", **shape):
        shape = EIGHT_BILLION | {"vocab_size": 128256, "dtype": "bfloat16"} | shape
        AutoConfig.for_model(family, **shape).save_pretrained(tmp_path / "model")
        (tmp_path / "machine.toml").write_text(hardware)
        given = "--hardware", tmp_path / "machine.toml", *given, *["--json"] * as_json
        done = call("plan", tmp_path / "model" / model, *given)
        assert not cache_dir.exists()  # Nothing had to be measured.
        return json.loads(done.out) if as_json and not done.code else done

    return run


def test_serving_follows_the_described_limits(plan):
    report = plan("--compression=off", "--ram=8GiB")
    assert report["parameters"] == 8_030_261_248
    decode, streamed = report["decode"], report["bytes"]["streamed"]
    assert (decode["bottleneck"], decode["tokens_per_second"]) == (
        "disk",
        pytest.approx(5e9 / streamed, 0.05),
    )
    rates = {each["ram"] / GIB: each["decode"]["tokens_per_second"] for each in report["budgets"]}
    assert list(rates.values()) == sorted(set(rates.values()))
    assert rates[max(rates)] == pytest.approx(described.READ_SHARE * 80e9 / 15.01e9, 0.03)
    assert report["prefill"]["tokens_per_second"] == pytest.approx(
        described.FLOAT_SHARE * 1500 / 14, 0.15
    )


def test_a_token_waits_for_its_experts_even_on_a_fast_drive(plan):
    def token(drive):
        hardware = MACHINE.replace("read_gb_s = 5", f"read_gb_s = {drive}")
        report = plan("--compression=off", hardware=hardware, family="mixtral", num_hidden_layers=8)
        assert report["decode"]["bottleneck"] != "disk"
        return 1 / report["decode"]["tokens_per_second"], report["bytes"]["streamed"]

    (slower, streamed), (faster, _) = token(40), token(80)
    assert slower - faster == pytest.approx(streamed / 80e9, 0.1)


def test_batches_and_contexts(plan):
    def decode(*given):
        return plan("--weights=q8", *given, model="", num_hidden_layers=4)["decode"][
            "tokens_per_second"
        ]

    assert 3 * decode() < decode("--batch=4") > 1.05 * decode("--batch=4", "--context=2000")


def test_what_a_gpu_would_buy(plan):
    report = plan("--weights=q4", hardware=MACHINE + GPU, num_hidden_layers=8)
    assert (
        report["decode"]["tokens_per_second"]
        > 5 * report["without_gpu"]["decode"]["tokens_per_second"]
    )
    assert any("vram" in each for each in report["budgets"])
    text = plan(hardware=MACHINE + GPU, as_json=False, num_hidden_layers=8).out
    assert "with no GPU" in text
    assert "--vram 6GiB" in text


@pytest.mark.parametrize("hardware", [MACHINE, MACHINE + GPU], ids=["cpu", "gpu"])
def test_training(plan, hardware):
    small = {"num_hidden_layers": 2, "vocab_size": 8000, "hardware": hardware}
    report = plan("--train", "--ram=4GiB", "--batch-size=2", **small)
    assert report["bytes"]["memory"] <= 4 * GIB
    assert report["bytes"]["written"] > GIB
    rates = [each["tokens_per_second"] for each in report["budgets"] if "ram" in each]
    assert rates[0] < rates[-1] > report["tokens_per_second"]
    text = plan("--train", "--lora-rank=8", "--max-length=64", as_json=False, **small).out
    assert "LoRA of rank 8" in text
    assert "8 rows of 64 tokens" in text


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        (["--lora-rank=8"], "--lora-rank needs --train"),
        (["--train", "--batch=4"], "--batch cannot go with --train"),
        (["--threads=4"], "--threads cannot go with the cores"),
        (["--context=0"], "--context must be"),
        (["--context=9999"], "Only 2,048 tokens fit"),
    ],
)
def test_bad_options(plan, given, complaint):
    assert complaint in plan(*given, num_hidden_layers=1).err


def test_a_description_as_editors_save_it(tmp_path):
    (tmp_path / "clean").write_text(MACHINE + GPU)
    (tmp_path / "saved").write_text(
        (MACHINE + GPU).replace("gpu", "GPU").replace("\n", "\r\n"), "utf-16"
    )
    assert read_hardware(tmp_path / "saved") == read_hardware(tmp_path / "clean")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("memory = 80", "'memory' is not one of"),
        ("ram = 64", "ram must be a size with a unit"),
        ("memory_gb_s = nan", "must be a number from"),
        ("[gpu]\nvram = '1GiB'", "lacks memory_gb_s, bf16_tflops, bus_gb_s"),
        ("ram = 64GiB", "not valid TOML"),
    ],
)
def test_a_bad_description(tmp_path, text, complaint):
    (tmp_path / "machine.toml").write_text(text)
    with pytest.raises(OutsizeError, match=complaint):
        read_hardware(tmp_path / "machine.toml")


@pytest.mark.usefixtures("quick_probes")
def test_the_doctor_describes_this_machine(call, tmp_path):
    (tmp_path / "machine.toml").write_text(call("doctor", "--toml").out)
    hardware = read_hardware(tmp_path / "machine.toml")
    assert [name for name, value in vars(hardware).items() if not value] == ["gpu"]


@pytest.mark.parametrize(
    ("family", "shape", "ram", "pays"),
    [
        ("qwen3_5_text", {"mtp_num_hidden_layers": 1}, "8GiB", True),
        ("qwen3_5_text", {}, "8GiB", False),
        ("glm4_moe", {"num_hidden_layers": 6, "n_routed_experts": 32}, "16GiB", True),
        # Verifying two tokens would read nearly twice the experts from the drive.
        ("glm4_moe", {"num_hidden_layers": 24}, "16GiB", False),
    ],
)
def test_a_layer_for_multi_token_prediction_drafts_where_it_pays(family, shape, ram, pays, plan):
    report = plan("--compression=off", f"--ram={ram}", family=family, head_dim=128, **shape)
    assert ("multi-token" in report["draft"]) == pays
