"""The training loops of Tinker's cookbook, unchanged, against `outsize serve --train-dir`."""

import asyncio
import json

import pytest
from support import tuning

from benchmarks.server import Server

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def server(tiny_folder, tmp_path_factory):
    pytest.importorskip("tinker_cookbook")
    folder = tmp_path_factory.mktemp("cookbook")
    options = ["--train-dir", folder / "runs", "--cache-dir", folder / "cache", "--ram=4GiB"]
    with Server(tiny_folder, "--served-model-name=tiny", *options) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def shared(server, tiny_folder, tmp_path, monkeypatch):
    """The settings that both loops have. The cookbook loads a tokenizer by the model's name."""
    monkeypatch.setenv("TINKER_TELEMETRY", "0")
    monkeypatch.setenv("TINKER_BASE_URL", server.url)
    monkeypatch.setenv("TINKER_API_KEY", "tml-test")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny").symlink_to(tiny_folder)
    own = {"model_name": "tiny", "recipe_name": "test", "renderer_name": "role_colon"}
    return own | {"log_path": str(tmp_path / "log"), "lora_rank": 4, "learning_rate": 1e-2}


def logged(tmp_path, name):
    rows = map(json.loads, (tmp_path / "log/metrics.jsonl").read_text().splitlines())
    return [row[name] for row in rows if name in row]


def test_the_supervised_loop_learns_and_resumes(shared, tmp_path):
    from tinker_cookbook.supervised import data, train, types

    tuning.write_jsonl(tmp_path / "chats.jsonl", tuning.chats(18, longest=10))
    common = types.ChatDatasetBuilderCommonConfig(
        model_name_for_tokenizer="tiny", renderer_name="role_colon", max_length=256, batch_size=4
    )
    rows = data.FromConversationFileBuilder(
        common_config=common, file_path="chats.jsonl", test_size=2
    )
    options = {"save_every": 2, "rolling_save_every": 1, "eval_every": 2}
    for epochs in 1, 2:
        asyncio.run(
            train.main(train.Config(**shared, **options, dataset_builder=rows, num_epochs=epochs))
        )
    losses = logged(tmp_path, "train_mean_nll")
    assert len(losses) == 8
    assert losses[0] > losses[4] > losses[7]


@pytest.mark.parametrize("loss", ["importance_sampling", "stable_reinforce"])
def test_the_rl_loop_finds_no_gap_between_sampler_and_trainer(loss, shared, tmp_path):
    from tinker_cookbook.recipes.math_rl.arithmetic_env import ArithmeticDatasetBuilder
    from tinker_cookbook.rl import train

    problems = ArithmeticDatasetBuilder(
        batch_size=2,
        model_name_for_tokenizer="tiny",
        renderer_name="role_colon",
        n_batches=3,
        group_size=4,
    )
    penalty = {
        "kl_penalty_coef": 0.1,
        "kl_reference_config": train.KLReferenceConfig(base_model="tiny"),
    }
    config = train.Config(**shared, **penalty, dataset_builder=problems, max_tokens=6, loss_fn=loss)
    asyncio.run(train.main(config))
    assert logged(tmp_path, "optim/kl_sample_train_v1") == [0, 0, 0]
