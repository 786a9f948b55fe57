"""Plans for real sizes of model, without their values."""

import random
from dataclasses import replace

import pytest
from support.simulator import Simulator
from transformers import AutoConfig

from outsize.formats.layouts import BF16, F16
from outsize.memory.arena import footprint
from outsize.memory.kv_spill import spill_ring_bytes, spilled_page_bytes
from outsize.memory.pin_order import PinOrder
from outsize.memory.weight import Role, Weight
from outsize.models.families import build_model, read_config
from outsize.planning import probe
from outsize.planning.gpu import VRAM_RESERVE_BYTES, left_to_cpu, make_gpu_plan
from outsize.planning.needs import Needs
from outsize.planning.plan import Budget
from outsize.system.sizes import GIB, MIB


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_every_plan_adds_up(family):
    config = read_config(AutoConfig.for_model(family, num_hidden_layers=8).to_dict())
    model = build_model(config, lambda *what: Weight.lay_out(*what, BF16, "original"))
    rng, needs = random.Random(0), Needs.of(model, F16, [GIB // 20], gpu=True)
    for _ in range(25):
        vram, ram = (int(GIB * 2 ** rng.uniform(low, 5)) for low in (0, 1))
        budget = Budget(ram, GIB // 2, 8, spill_disk=rng.choice([0, 100 * GIB]))
        plans = [make_gpu_plan(needs, budget, vram, model.weights)]
        if plans[0].streamed:
            names = left_to_cpu(model, plans[0].gpu.room)
            own = replace(needs, pins=PinOrder([w for w in model.weights if w.name not in names]))
            plans.append(make_gpu_plan(own, budget, vram, model.weights, on_cpu=names))
            assert not plans[1].streamed
            roles = {weight.role for weight in model.weights if weight.name in names}
            assert vram < 2 * GIB or family == "llama" or roles <= {Role.EXPERT, Role.EMBEDDING}
        for plan in plans:
            spill, share = plan.spill, plan.gpu
            kv = footprint(plan.kv_pages * plan.kv_page)
            kv += spill_ring_bytes(needs.kv, spill.ring_slots) if spill else 0
            held = plan.pinned + plan.ring * (share.slabs < len(needs.pins.slabs) and not plan.cpu)
            held += plan.workspace + plan.adapters + kv + share.buffer_bytes
            assert held + VRAM_RESERVE_BYTES <= vram
            in_ram = plan.process + share.buffers * share.buffer_bytes + share.kept_bytes
            in_ram += spill.ram_pages * spilled_page_bytes(needs.kv) if spill else 0
            assert in_ram + (plan.cpu.capacity if plan.cpu else 0) <= ram
            assert plan.max_model_len == model.context or not budget.spill_disk


def test_a_recurrent_model_s_long_context_spills_to_ram():
    config = read_config(AutoConfig.for_model("qwen3_5_text", num_hidden_layers=16).to_dict())
    model = build_model(config, lambda *what: Weight.lay_out(*what, BF16, "original"))
    needs, budget = Needs.of(model, F16, [], gpu=True), Budget(16 * GIB, GIB // 2, 8)
    plan = make_gpu_plan(needs, replace(budget, max_model_len=32768), 2 * GIB, model.weights)
    assert plan.streamed
    assert plan.spill.longest(plan.kv_groups) >= plan.max_model_len == 32768
    assert plan.spill.ram_pages == plan.spill.pages
    assert plan.kv_pages >= plan.spill.resident_pages + plan.kv_groups.state_pages


@pytest.mark.usefixtures("quick_probes")
def test_the_probes_run_on_a_device():
    device = Simulator(delays=0)
    rates = probe.probe_gpu(device, device.kernels(), BF16, MIB // 4)
    assert 1e3 < rates.bytes_per_second < 1e13
    assert rates.operations_per_second > rates.bytes_per_second
    assert 1e6 < probe.probe_bus(device).bytes_per_second < 1e13
