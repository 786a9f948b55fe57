import pytest
from support import templates, tiny
from support.adapters import save_adapter
from support.clients import anthropic_client, openai_client

from benchmarks.server import Server


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A model whose template knows tools and reasoning, and whose call marker is special."""
    folder = tmp_path_factory.mktemp("served")
    tiny.save(tiny.random_model(max_position_embeddings=30_000), folder)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = templates.HERMES
    tokenizer.save_pretrained(folder)
    save_adapter(tiny.random_model(), folder / "adapters/tuned")
    return folder


@pytest.fixture(scope="session")
def server(folder, tmp_path_factory):
    options = ["--served-model-name=tiny", "--lora", folder / "adapters", "--kv-cache=f32"]
    options += ["--ram=4GiB"]  # Which sets the memory for requests, whatever the machine.
    with Server(folder, *options, "--cache-dir", tmp_path_factory.mktemp("cache")) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def client(server):
    return openai_client(server)


@pytest.fixture(scope="session")
def claude(server):
    return anthropic_client(server, _strict_response_validation=True)
