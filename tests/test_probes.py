"""The hardware profile: what is measured, how it is kept, and that forecasts follow it."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoConfig

from outsize.formats.layouts import BF16, FORMATS
from outsize.planning import probe, profile
from outsize.planning.probe import ComputeRates, DriveRate, Overheads
from outsize.system.processor import Processor
from outsize.system.sizes import GIB, MIB

ONE_CORE = Processor("portable", 1)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The profile's file, on a machine where every probe gives the same small figures."""
    monkeypatch.setattr(profile, "processor_name", lambda: "Example")
    monkeypatch.setattr(probe, "probe_compute", lambda *_: ComputeRates(5.0, 6.0, 7))
    monkeypatch.setattr(probe, "probe_overheads", lambda _: Overheads(8.0, 9.0))
    monkeypatch.setattr(probe, "probe_writes", lambda _: DriveRate(1.0, 2, 3, 4.0))
    return tmp_path / profile.PROFILE_FILE


@pytest.mark.parametrize(("version", "block_seconds"), [(1, 9.0), (2, 1e-5)])
def test_each_version_is_read_and_what_it_lacks_is_measured(version, block_seconds, stored):
    shutil.copy(Path(__file__).parent / f"fixtures/hardware-v{version}.json", stored)
    own = profile.HardwareProfile(stored.parent)
    assert own.overheads(ONE_CORE).block_seconds == block_seconds
    assert own.compute(ONE_CORE, BF16, GIB).bytes_per_second == 2e10


def test_a_drive_of_version_1_is_measured_again(stored):
    key = f"Example, writes to drive {stored.parent.stat().st_dev}"
    old = {"bytes_per_second": 1e9, "request_bytes": 4096, "depth": 4}
    stored.write_text(json.dumps({"version": 1, "rates": {key: old}}))
    own = profile.HardwareProfile(stored.parent)
    assert own.drive_writes(stored.parent) == DriveRate(1.0, 2, 3, 4.0)


def test_a_damaged_or_newer_profile_is_rebuilt(stored):
    newer = json.loads((Path(__file__).parent / "fixtures/hardware-v2.json").read_text())
    newer["version"] = profile.VERSION + 1
    for content in "{", '{"version": 1, "rates": 3}', json.dumps(newer):
        stored.write_text(content)
        rates = profile.HardwareProfile(stored.parent).compute(ONE_CORE, BF16, GIB)
        assert rates.bytes_per_second == 5.0
        assert "5.0" in stored.read_text()


@pytest.mark.usefixtures("quick_probes")
def test_the_probes_give_plausible_figures(tmp_path):
    own = profile.HardwareProfile(tmp_path)
    overheads = own.overheads(Processor.detect(1))
    assert 1e-7 < overheads.block_seconds < 0.1
    assert 1e7 < overheads.attention_operations_per_second < 1e13
    assert 1e-12 < own.drive_writes(tmp_path).cpu_seconds_per_byte < 1e-7


@pytest.mark.thorough
@pytest.mark.usefixtures("quick_probes")
@pytest.mark.parametrize("format", FORMATS.values(), ids=str)
def test_every_format_can_be_probed(format):
    rates = probe.probe_compute(Processor.detect(1), format, 2 * MIB)
    assert 1e6 < rates.bytes_per_second < 1e13
    assert 1e7 < rates.operations_per_second < 1e14


def test_a_forecast_follows_the_measured_overheads(call, tmp_path, monkeypatch):
    def step_seconds(overheads):
        monkeypatch.setattr(profile.HardwareProfile, "overheads", lambda *_: overheads)
        report = json.loads(call("plan", tmp_path, "--context=1000", "--json").out)
        return 1 / report["decode"]["tokens_per_second"]

    monkeypatch.setattr(probe, "probe_compute", lambda *_: ComputeRates(1e15, 1e15, 1))
    monkeypatch.setattr(profile.HardwareProfile, "drive", lambda *_: DriveRate(1e9))
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 3}
    AutoConfig.for_model("llama", **shape).save_pretrained(tmp_path)
    assert step_seconds(Overheads(1e15, 0.01)) == pytest.approx(3 * 0.01, 0.01)
    assert step_seconds(Overheads(1e6, 0)) == pytest.approx(3 * 4 * 256 * 1001 / 1e6, 0.01)
