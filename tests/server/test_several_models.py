"""One server with several models, through real clients."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import ollama
import openai
import pytest
from support import embedders, tiny
from support.adapters import save_adapter
from support.clients import openai_client
from support.driving import edit_json, flip_byte, greedy
from support.embedders import TEXTS
from support.requests import ENDLESS, HELLO, SCHEMA, TOOLS

from benchmarks.server import Server
from outsize import LLM
from outsize.options.serving import ServerOptions
from outsize.server.lineup import entries_of, lineup

CONFIG = """
kv-cache: f32
max-model-len: 20000
models:
  chat: {{model: {chat}, aliases: [gpt-4o]}}
  mixture:
    model: {shelf}/mixture
    weights: q8
    speculation: off
  embedder: {shelf}/embedder
  reranker: {shelf}/reranker
  tuned: {shelf}/tuned
"""
SHORT = {"temperature": 0, "num_predict": 9}


@pytest.fixture(scope="module")
def shelf(folder, tmp_path_factory):
    shelf = tmp_path_factory.mktemp("shelf")
    tiny.save(tiny.random_model("mixtral"), shelf / "mixture")
    tiny.save(tiny.random_model(seed=5, max_position_embeddings=30_000), shelf / "later")
    embedders.save_with_modules(shelf / "embedder")
    embedders.save_plain(shelf / "reranker", scores=True)
    for name, base in ("tuned", folder), ("for-later", shelf / "later"):
        save_adapter(tiny.random_model(), shelf / name)
        edit_json(shelf / name / "adapter_config.json", base_model_name_or_path=str(base))
    (shelf / "link").symlink_to(folder)
    (shelf / "config.yaml").write_text(CONFIG.format(chat=folder, shelf=shelf))
    return shelf


@pytest.fixture(scope="module")
def several(shelf, tmp_path_factory):
    options = "--model-dir", shelf, "--ram=1GiB", "--cache-dir", tmp_path_factory.mktemp("cache")
    with Server(f"--config={shelf}/config.yaml", *options) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def client(several):
    return openai_client(several)


@pytest.fixture(scope="module")
def llama(several):
    return ollama.Client(several.url, trust_env=False)


def say(client, model):
    reply = client.chat.completions.create(model=model, messages=HELLO, max_tokens=9, temperature=0)
    return reply.choices[0].message.content


def alone(model, **options):
    with LLM(model, kv_cache="f32", **options) as llm:
        return llm.chat(HELLO, greedy(9))[0].outputs[0].text


def test_each_model_answers_to_its_names_as_it_would_alone(client, several, folder, shelf):
    listed = {each.id: each.parent for each in client.models.list()}
    assert listed == dict.fromkeys(["chat", "gpt-4o", "mixture", "embedder", "reranker"]) | {
        "tuned": "chat"
    }
    names = ["chat", "gpt-4o", "tuned", "mixture"]
    expected = [alone(folder)] * 2 + [
        alone(shelf / "tuned"),
        alone(shelf / "mixture", weights="q8"),
    ]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(say, [client] * 8, names * 2)) == expected * 2
    with pytest.raises(openai.BadRequestError, match="does not generate"):
        say(client, "embedder")
    assert several.metrics()["generated_tokens_total"] >= 30
    status = {each["name"]: each for each in several.http.get("/status").json()["models"]}
    assert [each["max_model_len"] for each in status.values()] == [20_000, 640, 200, 200]
    assert status["mixture"]["ram"]["weights"] > 0 == status["reranker"]["ram"]["weights"]
    assert status["reranker"]["drive"]["weights"] > 0
    assert (status["mixture"]["limit"] is None, status["reranker"]["limit"]) == (False, None)


def test_embeddings_and_ranks(client, several, shelf):
    texts = [*TEXTS, *(f"text {'a ' * n}" for n in range(300))]  # More than the queue holds.
    with LLM(shelf / "embedder") as llm, LLM(shelf / "reranker") as reranker:
        expected, scores = embedders.vectors(llm, texts), reranker.score("the sky", TEXTS)
    for format in "float", openai.omit:
        reply = client.embeddings.create(model="embedder", input=texts, encoding_format=format)
        assert [each.embedding for each in reply.data] == expected
    body = {"query": "the sky", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 4}
    results = several.http.post("/v1/rerank", json=body).json()["results"]
    best = sorted(((-each.outputs.score, n) for n, each in enumerate(scores)))[:4]
    assert [(-each["relevance_score"], each["index"]) for each in results] == best
    assert results[0]["document"] == {"text": TEXTS[best[0][1]]}
    for wrong in [], ["a", 1], [[]], [10**6], ["a"] * 2049:
        assert several.http.post("/v1/embeddings", json={"input": wrong}).status_code == 400


def test_the_ollama_client(llama, client, several):
    reply = llama.chat("chat:latest", HELLO, options=SHORT | {"num_ctx": 2048}, keep_alive="5m")
    parts = llama.chat("chat", HELLO, options=SHORT, stream=True, logprobs=True)
    assert reply.message.content == "".join(x.message.content for x in parts) == say(client, "chat")
    assert llama.generate("chat", "Hello", options=SHORT).response == reply.message.content
    shaped = llama.chat("chat", HELLO, format=SCHEMA, options={"seed": 1}, think=False)
    assert json.loads(shaped.message.content).keys() == SCHEMA["properties"].keys()
    assert llama.chat("chat", HELLO, tools=TOOLS, options=SHORT).prompt_eval_count > 100
    vector = client.embeddings.create(model="embedder", input="a").data[0].embedding
    assert llama.embed("embedder", ["a", "b"]).embeddings[0] == pytest.approx(vector)
    assert llama.embeddings("embedder", "a").embedding == vector
    assert [each.model for each in llama.list().models] == [x.id for x in client.models.list()]
    assert llama.show("embedder").capabilities == ["embedding"]
    assert llama.show("tuned").modelinfo["llama.context_length"] == 20_000
    assert several.http.get("/api/version").json()["version"]
    for keep_alive, is_loaded in (None, True), (0, False):
        llama.generate("mixture", keep_alive=keep_alive)
        assert ("mixture" in [each.model for each in llama.ps().models]) == is_loaded
    with pytest.raises(ollama.ResponseError, match="no model 'other'") as refusal:
        llama.chat("other", HELLO)
    assert refusal.value.status_code == 404


def test_a_response_follows_a_stored_one(client):
    def ask(given, **more):
        return client.responses.create(
            model="chat", input=given, max_output_tokens=5, temperature=0, **more
        )

    history, last = [], openai.omit
    for text in "One", "Two", "Three":
        history.append({"role": "user", "content": text})
        stored, whole = ask(text, previous_response_id=last), ask(history, store=False)
        assert (stored.output_text, stored.usage.input_tokens) == (
            whole.output_text,
            whole.usage.input_tokens,
        )
        history, last = history + whole.output, stored.id
    with pytest.raises(openai.BadRequestError, match="Previous response with id"):
        ask("Four", previous_response_id=whole.id)


def test_the_command_line_adds_and_removes_beside_a_stream(several, client, shelf, call):
    port = f"--port={several.url.rpartition(':')[2]}"
    with several.http.stream("POST", "/v1/completions", json=ENDLESS) as stream:
        next(lines := stream.iter_lines())
        added = call("models", "add", shelf / "for-later", "--name=new", "--name=newer", port)
        assert str(shelf / "later") in added.out
        assert say(client, "newer") == alone(shelf / "for-later")
        assert (
            "Two models are named 'new'"
            in call("models", "add", shelf / "later", "--name=new", port).err
        )
        assert "has no config.json" in call("models", "add", shelf, port).err
        assert call("models", "remove", "new", port).code == 0
        assert call("models", "remove", shelf / "later", port).code == 0
        assert "error" not in next(lines)
    listed = json.loads(call("models", "list", "--json", port).out)["models"]
    assert [each["name"] for each in listed] == ["chat", "mixture", "embedder", "reranker"]
    with pytest.raises(openai.NotFoundError):
        say(client, "newer")
    assert "No server" in call("models", "list", "--port=0").err


def test_routes_reach_only_the_operators_folders(several, server, client, shelf, folder):
    def add(**body):
        return several.http.post("/v1/models", json=body)

    for outside in str(folder), f"../{folder.name}", "link", "org/model", "\0":
        assert add(model=outside, name="x").status_code == 404
    assert "not an option" in add(model="later", draft=str(folder)).text
    assert "not served here" in add(model="for-later").text
    assert add(model="later", max_model_len=20_000).json()["max_model_len"] == 20_000
    assert add(model="for-later").json()["parent"] == "later"
    assert say(client, "for-later") == alone(shelf / "for-later")
    body = ENDLESS | {"model": "later", "max_tokens": 1500}
    with several.http.stream("POST", "/v1/completions", json=body) as stream:
        next(lines := stream.iter_lines())
        with ThreadPoolExecutor(1) as thread:
            removal = thread.submit(client.models.delete, "later")
            assert list(filter(None, lines))[-1] == "data: [DONE]"  # It is served to its end.
        assert removal.result().deleted
    assert server.http.post("/v1/models", json={"model": "x"}).status_code == 403
    assert server.http.delete("/v1/models/tuned").status_code == 403


def test_a_damaged_model_fails_alone(several, client, shelf):
    path = shutil.copytree(shelf / "later", shelf / "damaged") / "model.safetensors"
    assert several.http.post("/v1/models", json={"model": "damaged"}).is_success
    flip_byte(path, path.stat().st_size // 2)
    with pytest.raises(openai.InternalServerError, match="safetensors"):
        say(client, "damaged")
    assert client.models.delete("damaged").deleted
    assert say(client, "chat")


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("localhost:8000", "http://localhost:8000", 200),
        ("[::1]:8000", "http://[::1]:8000", 200),
        ("192.0.2.7:8000", None, 200),
        ("localhost:8000", "http://localhost:3000", 403),
        ("localhost:8000", "null", 403),
        ("rebound.example:8000", "http://rebound.example:8000", 403),
        ("rebound.example:8000", None, 403),
    ],
)
def test_only_the_pages_own_origin_gets_in(server, host, origin, status):
    headers = {"host": host} | ({"origin": origin} if origin else {})
    assert server.http.get("/status", headers=headers).status_code == status
    assert (
        "default-src 'none'"
        in server.http.get("/", headers=headers).headers["content-security-policy"]
    )


def test_an_adapter_among_the_models_shares_its_base(shelf):
    given = [str(shelf / name) for name in ("for-later", "mixture")]
    first, second = lineup(entries_of(given, ServerOptions()), ServerOptions())
    assert (first.entry.model, [*first.options.adapters]) == (str(shelf / "later"), given[:1])
    assert (second.entry.model, second.options.adapters) == (given[1], {})


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ("port: 0", "Give a MODEL"),
        ("models: {a: {wieghts: q8}}", "Did you mean weights?"),
        ("models: {a: {ram: 1GiB}}", "'ram' is not an option of one model"),
        ("models: {a: {weights: q5}}", "For the model 'a': --weights must be"),
        ("models: {a: {aliases: [1]}}", "A name must be a text"),
        ("models: {a: {lora: 3}}", "lora must name"),
        ("models: {a: b, c: {aliases: a}}", "Two models are named 'a'"),
        ("models: a", "must map names to models"),
    ],
)
def test_a_wrong_config_is_refused(call, tmp_path, config, complaint):
    (path := tmp_path / "config.yaml").write_text(config)
    assert complaint in call("serve", "--config", path).err
