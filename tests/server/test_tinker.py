"""The real `tinker` SDK against `outsize serve --train-dir`."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tinker
import torch
from peft import PeftModel
from support import tiny
from support.clients import openai_client
from tinker import types

from benchmarks.server import Server
from outsize.server.tinker.checkpoints import Checkpoint, Checkpoints, claimed

KEY = "tml-test"
ADAM = types.AdamParams(learning_rate=1e-2, eps=1e-6, weight_decay=0.1, grad_clip_norm=1.0)
RELEASED = Path(__file__).parents[1] / "fixtures/tinker-1"


def start(folder, train_dir):
    options = ["--served-model-name=tiny", "--kv-cache=f32", "--ram=4GiB", "--api-key", KEY]
    options += ["--max-queue=16", "--cache-dir", train_dir.with_name("cache")]
    options += ["--models", json.dumps({"other": str(folder)})]
    server = Server(folder, *options, "--train-dir", train_dir)
    server.http.headers["x-api-key"], server.train_dir = KEY, train_dir
    return server


@pytest.fixture(scope="module")
def server(tiny_folder, tmp_path_factory):
    with start(tiny_folder, tmp_path_factory.mktemp("tinker") / "runs") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def service(server, monkeypatch):
    monkeypatch.setenv("TINKER_TELEMETRY", "0")
    monkeypatch.setenv("TINKER_BASE_URL", server.url)
    with tinker.ServiceClient(base_url=server.url, api_key=KEY) as service:
        yield service


def trainer(service, seed=0, **options):
    return service.create_lora_training_client(
        "tiny", **{"rank": 4, "seed": seed} | options
    ).result()


def datum(tokens, **inputs):
    inputs = {"target_tokens": tokens[1:]} | (inputs or {"weights": [1.0] * (len(tokens) - 1)})
    return types.Datum(model_input=types.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs)


def sequences(seed, count=3):
    random = np.random.default_rng(seed)
    return [random.integers(3, 200, random.integers(5, 40)).tolist() for _ in range(count)]


def logprobs(result):
    return [each["logprobs"].tolist() for each in result.loss_fn_outputs]


def learn(client, seed, steps=3):
    """Sends every call before it waits for any, and gives each step's log-probabilities."""
    passes = []
    for step in range(steps):
        data = [*map(datum, sequences(100 * seed + step))]
        passes.append(client.forward_backward(data, "cross_entropy"))
        last = client.optim_step(ADAM)
    last.result()
    return [logprobs(each.result()) for each in passes]


def in_peft(server, path):
    run, kind, name = Checkpoint.parse(path)
    folder = server.train_dir / run.replace(":", "-") / kind / name
    return PeftModel.from_pretrained(tiny.random_model(), folder, is_trainable=True)


def test_a_supervised_loop_follows_pytorch(service, server):
    client = trainer(service)
    model = in_peft(server, client.save_state("start").result().path)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimiser = torch.optim.AdamW(trained, 1e-2, (0.9, 0.95), 1e-6, 0.1)
    for step, ours in enumerate(learn(client, 0, steps=4)):
        optimiser.zero_grad()
        for tokens, own in zip(map(torch.tensor, sequences(step)), ours, strict=True):
            logits = model(tokens[None, :-1]).logits[0]
            losses = torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")
            torch.testing.assert_close(-torch.tensor(own), losses, rtol=0, atol=1e-3)
            losses.sum().backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
    assert client.get_tokenizer().get_vocab() == tiny.tokenizer().get_vocab()


def test_an_rl_loop_learns_and_its_sampler_is_its_trainer(service):
    client, prompt, rewards = trainer(service), [5, 6, 7, 8], []
    for step in range(6):
        sampler = client.save_weights_and_get_sampling_client().result()
        params = types.SamplingParams(max_tokens=6, seed=step, stop=[])
        group = sampler.sample(types.ModelInput.from_ints(prompt), 16, params).result().sequences
        scores = np.array([np.mean(np.array(each.tokens) < 100) for each in group])
        data = [
            datum(
                prompt + each.tokens,
                logprobs=[0.0] * 3 + each.logprobs,
                advantages=[0.0] * 3 + [gain] * 6,
            )
            for each, gain in zip(group, scores - scores.mean(), strict=True)
        ]
        found = logprobs(client.forward_backward(data, "importance_sampling").result())
        assert [own[3:] for own in found] == [each.logprobs for each in group]
        whole = types.ModelInput.from_ints(prompt + group[0].tokens)
        assert sampler.compute_logprobs(whole).result() == [None, *found[0]]
        client.optim_step(types.AdamParams(learning_rate=2e-2))
        rewards.append(scores.mean())
    assert rewards[-1] > rewards[0] + 0.2


def test_clients_together_are_each_as_alone_while_chat_is_served(service, server):
    def run(seed):
        return learn(trainer(service, seed, rank=2 + seed, train_unembed=seed % 2 == 0), seed)

    def chat():
        body = {"prompt": "Hi", "temperature": 0, "max_tokens": 200, "ignore_eos": True}
        return server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]

    alone, quiet = [*map(run, range(4))], chat()
    with ThreadPoolExecutor(5) as threads:
        busy = threads.submit(chat)
        assert [*threads.map(run, range(4))] == alone
    assert busy.result() == quiet


def test_a_custom_loss_and_several_targets_at_a_position(service, server):
    client, tokens = trainer(service), torch.tensor(sequences(1)[0])
    learn(client, 1, steps=1)
    model = in_peft(server, client.save_state("start").result().path)
    targets = torch.stack([tokens, tokens + 1, tokens + 2], 1)
    weights = torch.zeros(targets.shape)
    weights[2], weights[4, 1] = 0.5, 2  # So few that it travels as a sparse matrix.
    given = types.ModelInput.from_ints(tokens.tolist())
    data = [types.Datum(given, {"target_tokens": targets, "weights": weights})]

    def loss(_, scores):
        return (weights * scores[0] ** 2).sum(), {}

    expected = model(tokens[None]).logits[0].log_softmax(-1).gather(1, targets)
    loss(data, [expected])[0].backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf)
    linear = client.forward(data, "cross_entropy").result()
    assert linear.metrics["loss:sum"] == pytest.approx(-(weights * expected).sum().item(), 1e-4)
    found = client.forward_backward_custom(data, loss).result().loss_fn_outputs[0]["logprobs"]
    torch.testing.assert_close(found.to_torch(), expected, rtol=0, atol=1e-4)
    metrics = client.optim_step(ADAM).result().metrics
    assert metrics["unclipped_grad_l2:mean"] == pytest.approx(norm.item(), 1e-4)


def test_sampling_stops_and_ranks_as_asked(service):
    sampler = service.create_sampling_client(base_model="tiny").result()
    prompt = types.ModelInput.from_ints([5, 6, 7, 8])

    def sample(stop, **options):
        params = types.SamplingParams(max_tokens=8, temperature=0, stop=stop)
        return sampler.sample(prompt, 1, params, **options).result()

    options = {"include_prompt_logprobs": True, "prompt_logprobs_last_n": 2}
    whole = sample([], topk_prompt_logprobs=3, topk_sample_logprobs=2, **options)
    (reply,) = whole.sequences
    assert (len(reply.tokens), reply.stop_reason) == (8, "length")
    assert [top[0] for top in reply.topk_logprobs] == [
        *zip(reply.tokens, reply.logprobs, strict=True)
    ]
    assert [each is None for each in whole.prompt_logprobs] == [True, True, False, False]
    expected = tiny.random_model()(torch.tensor([[5, 6, 7]])).logits[0, -1].topk(3).indices
    assert [token for token, _ in whole.topk_prompt_logprobs[3]] == expected.tolist()
    (cut,) = sample([reply.tokens[3]]).sequences
    assert cut.tokens == reply.tokens[: reply.tokens.index(reply.tokens[3]) + 1]
    assert cut.stop_reason == "stop"
    crowd = [sampler.sample(prompt, 4, types.SamplingParams(max_tokens=2)) for _ in range(30)]
    assert all(len(each.result().sequences) == 4 for each in crowd)  # The queue holds 16.


def reply(server, model):
    body = {"model": model, "prompt": [5, 6], "max_tokens": 8, "temperature": 0, "logprobs": 0}
    return server.http.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]


def test_a_saved_adapter_chats_at_once_and_resumes(service, server):
    client, chat = trainer(service), openai_client(server).with_options(api_key=KEY)
    replies = [reply(server, "tiny")]
    for seed in 0, 1:  # The second replaces the first.
        learn(client, seed, steps=1)
        path = client.save_weights_for_sampler("newest").result().path
        assert reply(server, path) not in replies
        replies.append(reply(server, path))
    assert path in [each.id for each in chat.models.list()]
    turns = [{"role": "user", "content": "Hi"}]
    assert chat.chat.completions.create(model=path, messages=turns, max_tokens=2).model == path
    state = client.save_state("newest").result().path
    resumed = service.create_training_client_from_state_with_optimizer(state).result()
    assert learn(resumed, 2) == learn(client, 2)


@pytest.mark.thorough
def test_checkpoints_outlast_the_server(service, server, tiny_folder):
    client = trainer(service, user_metadata={"note": "first"})
    learn(client, 0)
    state = client.save_state("3").result().path
    path = client.save_weights_for_sampler("3").result().path
    expected = learn(client, 1)

    moved = shutil.copytree(server.train_dir, server.train_dir.with_name("moved"))
    with start(tiny_folder, moved) as again:
        assert reply(again, path) == reply(server, path)
        with tinker.ServiceClient(base_url=again.url, api_key=KEY) as other:
            resumed = other.create_training_client_from_state_with_optimizer(state).result()
            assert learn(resumed, 1) == expected
            afresh = learn(other.create_training_client_from_state(state).result(), 1)
            assert afresh[0] == expected[0]
            assert afresh[1] != expected[1]
            run = other.create_rest_client().get_training_run_by_tinker_path(state).result()
            assert (run.user_metadata, run.last_checkpoint.tinker_path) == (
                {"note": "first"},
                state,
            )
        assert again.stop() == 0


def test_checkpoints_are_listed_kept_and_deleted(service, server):
    client, rest = trainer(service), service.create_rest_client()
    path = client.save_state("a", ttl_seconds=3600, user_metadata={"k": "v"}).result().path
    with pytest.raises(tinker.RequestFailedError, match="overwrite=True"):
        client.save_state("a").result()
    (saved,) = rest.list_checkpoints(client.model_id).result().checkpoints
    assert (saved.tinker_path, saved.user_metadata) == (path, {"k": "v"})
    assert saved.expires_at.timestamp() == pytest.approx(time.time() + 3600, abs=60)
    rest.set_checkpoint_ttl_from_tinker_path(path, None).result()
    assert rest.list_user_checkpoints(limit=1).result().checkpoints[0].expires_at is None
    assert rest.get_weights_info_by_tinker_path(path).result().lora_rank == 4
    assert rest.list_training_runs().result().training_runs[0].training_run_id == client.model_id
    rest.delete_checkpoint_from_tinker_path(path).result()
    with pytest.raises(tinker.NotFoundError):
        service.create_sampling_client(path).result()
    client.save_weights_and_get_sampling_client().result()
    assert list(server.train_dir.glob("*/snapshots/*"))
    service.close("success").result()
    assert not list(server.train_dir.glob("*/snapshots/*"))


def test_a_released_folder_opens_and_expires(tmp_path):
    root = shutil.copytree(RELEASED, tmp_path / "runs")
    with claimed(root):
        checkpoints = Checkpoints(root, None, ["tiny"])
        (run,) = checkpoints.runs()
        assert checkpoints.run(run)["rank"] == 4
        assert sorted(each.name for each in checkpoints.of_run(run)) == ["expired", "kept"]
        checkpoints.expire()
        (kept,) = checkpoints.of_run(run)
        assert checkpoints.record(kept)["user_metadata"] == {"step": "3"}


def test_no_request_names_a_path(service, server):
    client = trainer(service)
    for name in "../up", "/tmp/x", ".hidden", "a/b", "a\n", "", "é", "x" * 200:
        assert_refused(name, client, service, server)


def assert_refused(name, client, service, server):
    for save in client.save_state, client.save_weights_for_sampler:
        with pytest.raises(tinker.RequestFailedError, match="cannot name a checkpoint"):
            save(name).result()
    for uri in f"tinker://{client.model_id}/weights/{name}", name or ".":
        with pytest.raises(tinker.RequestFailedError, match="is not a checkpoint"):
            service.create_training_client_from_state(uri).result()
        body = {"model": uri, "prompt": "Hi"}
        assert server.http.post("/v1/completions", json=body).status_code in (400, 404)


@pytest.mark.parametrize(
    ("loss", "config", "inputs", "complaint"),
    [
        ("ppo", None, {"logprobs": [0.0] * 2}, "needs advantages"),
        ("cross_entropy", {"beta": 1}, {}, "no use for 'beta'"),
        ("cross_entropy", None, {"weights": [1.0]}, r"shape \[2\]"),
        ("cross_entropy", None, {"weights": [1.0, float("nan")]}, "not finite"),
        ("cross_entropy", None, {"weights": [1.0] * 2, "target_tokens": [1, 10**6]}, "token ids"),
    ],
)
def test_a_bad_call_is_refused_and_changes_nothing(loss, config, inputs, complaint, service):
    client = trainer(service)
    with pytest.raises(tinker.BadRequestError, match=complaint):
        client.forward_backward([datum([4, 5, 6], **inputs)], loss, config).result()
    assert learn(client, 0, steps=2) == learn(trainer(service), 0, steps=2)


def test_what_the_server_lacks_is_named(service, server):
    with pytest.raises(tinker.NotFoundError, match="Use 'tiny'"):
        service.create_lora_training_client("Qwen/Qwen3-8B").result()
    with pytest.raises(tinker.BadRequestError, match="adamw"):
        trainer(service, optimizer=types.DimuonOptimizerConfig())
    with pytest.raises(tinker.BadRequestError, match="tokens"):
        trainer(service).forward([datum([5] * 100_000)], "cross_entropy").result()
    with pytest.raises(tinker.AuthenticationError):
        tinker.ServiceClient(base_url=server.url, api_key="tml-wrong").get_server_capabilities()
    assert server.http.post("/api/v1/forward_backward", content=b"\xff" * 9).status_code == 400


def test_a_call_that_is_sent_again_runs_once(service, server):
    first, second = trainer(service), trainer(service)
    data = [*map(datum, sequences(0))]
    for client in first, second:
        client.forward_backward(data, "cross_entropy").result()
        client.optim_step(ADAM).result()
        client.forward_backward(data, "cross_entropy").result()
    again = {"model_id": first.model_id, "seq_id": 2, "adam_params": ADAM.model_dump()}
    call = server.http.post("/api/v1/optim_step", json=again).json()
    assert "metrics" in server.http.post("/api/v1/retrieve_future", json=call).json()
    assert learn(first, 1) == learn(second, 1)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--train-memory=1GiB"], "need --train-dir"),
        (["--train-dir=x", "--api-key=secret"], "begin with tml-"),
    ],
)
def test_options_that_cannot_work(arguments, complaint, call, tiny_folder):
    assert complaint in call("serve", tiny_folder, *arguments).err


def test_the_folder_must_be_free(call, tiny_folder, server):
    for folder, complaint in (tiny_folder, "something else"), (server.train_dir, "Another server"):
        assert complaint in call("serve", tiny_folder, "--port=0", "--train-dir", folder).err


def test_another_model_is_served_beside_training(server, service):
    def say(model):
        body = {"model": model, "prompt": "Hi", "max_tokens": 200, "temperature": 0, "logprobs": 0}
        return server.http.post("/v1/completions", json=body).json()["choices"]

    expected = learn(trainer(service), 1), say("tiny")
    with ThreadPoolExecutor(1) as thread:
        learning = thread.submit(learn, trainer(service), 1)
        assert say("other") == expected[1]
    assert learning.result() == expected[0]
