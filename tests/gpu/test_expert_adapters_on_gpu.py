"""Adapters on experts, on a simulated accelerator whose kernels are the CPU's."""

import pytest
from support import rewarding, tiny, tuning
from support.adapters import ON_EXPERTS, save_adapter
from support.marks import thorough
from support.replies import TOKENS, least, replies

import outsize
from outsize import OutsizeError
from outsize.ops import hybrid
from outsize.planning import gpu
from outsize.runtime import loading
from outsize.system.sizes import KIB

PROMPTS = TOKENS[:40], TOKENS[:9], TOKENS[5:9]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


@pytest.mark.parametrize(
    ("family", "placement", "spare"),
    [
        thorough("gpt_oss", "gpu", 1 << 24),
        thorough("qwen3_moe", "gpu", 0),
        ("qwen3_moe", "hybrid", 40 * KIB),
        thorough("qwen3_moe", "dynamic", 500 * KIB),
    ],
)
def test_serving_has_the_cpus_bits(
    family, placement, spare, save, simulate, rates, monkeypatch, tmp_path
):
    shape = {"num_experts": 16, "num_experts_per_tok": 4} if family == "qwen3_moe" else {}
    folder = save(model := tiny.random_model(family, num_hidden_layers=3, **shape))
    save_adapter(model, tmp_path / "a", **ON_EXPERTS)
    options = {"lora": tmp_path / "a", "max_model_len": 64, "speculation": "off"}
    expected, _ = replies(folder, PROMPTS, "a", **options)
    simulate()
    if placement == "dynamic":  # At these rates, a hybrid would rather copy.
        rates(2.5e10)
    monkeypatch.setattr(loading, "COPY_SECONDS", 0)
    options["placement"], on_cpu, fetch = placement, [], hybrid._HostOps.expert_adapters
    options["vram"] = least("vram", folder, monkeypatch, **options) + spare
    monkeypatch.setattr(
        hybrid._HostOps, "expert_adapters", lambda *x: on_cpu.append(1) or fetch(*x)
    )
    device = simulate(size=options["vram"])
    assert replies(folder, PROMPTS, "a", **options)[0] == expected
    assert bool(on_cpu) == (placement != "gpu")
    assert device.used == 0


@pytest.mark.thorough
@pytest.mark.usefixtures("fixed_rates")
def test_rl_has_the_cpus_bits(save, simulate, monkeypatch, tmp_path):
    job = save(tiny.random_model("olmoe", num_hidden_layers=2)), rewarding.PROMPTS, rewarding.varied
    options = rewarding.STEPS | {"lora_rank": 9, "lora_targets": "experts,head", "beta": 0.1}
    expected = rewarding.signature(outsize.rl(*job, tmp_path / "cpu", **options))
    simulate()
    with monkeypatch.context() as patch, pytest.raises(OutsizeError) as refusal:  # noqa: PT012
        patch.setattr(gpu, "too_small", lambda _, size: OutsizeError(size))
        outsize.rl(*job, tmp_path / "none", **options, vram=1)
    for seed, vram in enumerate([1 << 26, int(str(refusal.value).split()[0])]):
        device = simulate(size=vram, seed=seed, delays=0.002)
        out = outsize.rl(*job, tmp_path / str(seed), **options, vram=vram)
        assert rewarding.signature(out) == expected
        assert {step["logprob_gap"] for step in tuning.metrics(out)} == {0}
        assert device.used == 0
