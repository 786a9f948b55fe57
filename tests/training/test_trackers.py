"""`--report-to`, against each tracker's own library. All stores are local, and nothing is sent."""

import json
import logging
import signal
import sys
from unittest import mock

import pytest
from support import tuning

import outsize
from outsize.training import trackers
from outsize.training.trainer import Trainer

ROWS = tuning.chats(8, longest=20)
STEPS = {"batch_size": 2, "max_steps": 4, "lr": 1e-2, "eval_data": ROWS[:1]}


@pytest.fixture(autouse=True)
def local_only(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in "TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL", "TRACKIO_WEBHOOK_URL", "WANDB_DIR":
        monkeypatch.delenv(name, raising=False)
    for name in "TRACKIO_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "true")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


def train_with_a_stop(model, out, tracker, caplog):
    """Gives what the tracker should have, as a metric's values by step."""
    step = Trainer.step

    def stopping(trainer, *given):
        if trainer.updates == 2:
            signal.raise_signal(signal.SIGINT)
        return step(trainer, *given)

    with mock.patch.object(Trainer, "step", stopping), pytest.raises(KeyboardInterrupt):
        outsize.train(model, ROWS, out, report_to=tracker, **STEPS)
    outsize.train(model, ROWS, out, report_to=tracker, **STEPS)
    assert "Reporting to" not in caplog.text
    expected = by_step((record["step"], record) for record in tuning.records(out))
    assert [[step for step, _ in x] for x in expected.values()] == [[1, 2, 3, 4], [0, 4]]
    return expected


def by_step(records):
    records = list(records)
    return {
        name: [(step, values[name]) for step, values in records if name in values]
        for name in ("loss", "eval_loss")
    }


@pytest.mark.thorough
def test_trackio_has_one_run_with_every_step(tiny_folder, out, caplog):
    storage = pytest.importorskip("trackio.sqlite_storage").SQLiteStorage
    expected = train_with_a_stop(tiny_folder, out, "trackio", caplog)
    (name,) = storage.get_runs("outsize")
    assert by_step((x["step"], x) for x in storage.get_logs("outsize", name)) == expected
    assert storage.get_run_config("outsize", name)["lr"] == STEPS["lr"]


@pytest.mark.thorough
def test_mlflow_has_one_run_with_every_step(tiny_folder, out, caplog):
    mlflow = pytest.importorskip("mlflow")
    expected, client = train_with_a_stop(tiny_folder, out, "mlflow", caplog), mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("outsize").experiment_id])
    assert (run.info.status, run.data.params["lr"]) == ("FINISHED", "0.01")

    again = trackers.Trackers(["mlflow"], trackers.TrackedRun(out, {}, first_step=4))
    again.add({"step": 4, "loss": 9.0})  # As after a kill.
    again.add({"step": 5, "rewards/regex:^a+$/../b": 1.0})
    again.close()
    assert "Reporting to" not in caplog.text
    history = {name: client.get_metric_history(run.info.run_id, name) for name in expected}
    assert {name: [(x.step, x.value) for x in own] for name, own in history.items()} == expected


@pytest.mark.thorough
def test_wandb_has_one_run_with_every_step(tiny_folder, out, caplog):
    wandb = pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    try:
        expected = train_with_a_stop(tiny_folder, out, "wandb", caplog)
    finally:
        wandb.teardown()
    records = []
    for path in sorted((out / "wandb").glob("offline-run-*/*.wandb")):
        data = path.read_bytes()[7:]  # A header, and then LevelDB's records, all in one block.
        while data:
            size = int.from_bytes(data[4:6], "little")
            records.append(Record.FromString(data[7 : 7 + size]))
            data = data[7 + size :]
    assert len({x.run.run_id for x in records if x.HasField("run")}) == 1
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in x.history.item}
        for x in records
        if x.HasField("history")
    ]
    assert by_step((row["_step"], row) for row in rows) == expected


@pytest.mark.parametrize("failing", ["__init__", "add", "close"])
def test_a_tracker_that_fails_ends_neither_the_run_nor_another(
    failing, tiny_folder, out, monkeypatch, caplog
):
    class Noting(trackers.Tracker):
        module, reserve, steps = "json", 0, []

        def __init__(self, library, run): ...
        def close(self, finished):
            self.steps.append(finished)

        def add(self, step, values):
            self.steps.append(step)

    def fail(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setitem(trackers.TRACKERS, "wandb", Noting)
    monkeypatch.setitem(
        trackers.TRACKERS, "mlflow", type("Failing", (Noting,), {failing: fail, "steps": []})
    )
    outsize.train(tiny_folder, ROWS, out, report_to=["MLflow", "wandb"], **STEPS)
    assert Noting.steps == [0, 1, 2, 3, 4, True]
    (warning,) = [x.getMessage() for x in caplog.records if x.levelno == logging.WARNING]
    assert "Reporting to mlflow has stopped (ConnectionError: no route)" in warning


def test_a_tracker_s_memory_is_in_the_plan(tiny_folder, out, miniature, plans, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", mock.Mock())
    for tracker in None, "wandb":
        outsize.train(tiny_folder, ROWS, out, report_to=tracker, dry_run=True)
    assert plans[1].memory - plans[0].memory == trackers.WeightsAndBiases.reserve


def test_a_missing_library_and_an_unknown_name_are_refused(tiny_folder, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "trackio", None)
    with pytest.raises(outsize.OutsizeError, match="`pip install trackio`"):
        outsize.train(tiny_folder, ROWS, out, report_to="trackio")
    with pytest.raises(outsize.OutsizeError, match="one of tensorboard, trackio, mlflow, wandb"):
        outsize.train(tiny_folder, ROWS, out, report_to="tensorboard,comet")
    assert not out.exists()
