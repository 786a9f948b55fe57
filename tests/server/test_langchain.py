"""LangChain's, Ollama's and OpenAI's clients through a round of tool use, on real models."""

import json

import ollama
import pytest
from support.clients import openai_client

from benchmarks.server import Server

pytestmark = [pytest.mark.thorough, pytest.mark.hub]
CHAT, EMBEDDER = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = {"role": "user", "content": "Use the get_weather tool: what is the weather in Oslo?"}


def get_weather(city: str) -> str:
    """Gives a city's weather now.

    Args:
        city: Its name.
    """
    return f"It is 17 degrees in {city}."


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    with Server(CHAT, EMBEDDER, "--cache-dir", tmp_path_factory.mktemp("cache")) as server:
        yield server


def test_ollama(real):
    client, options = (
        ollama.Client(real.url, trust_env=False),
        {"temperature": 0, "num_predict": 60},
    )
    parts = list(client.chat(CHAT, [QUESTION], tools=[get_weather], options=options, stream=True))
    asked = client.chat(CHAT, [QUESTION], tools=[get_weather], options=options).message
    (call,) = (call for each in parts for call in each.message.tool_calls or ())
    assert asked.tool_calls == [call]
    result = {
        "role": "tool",
        "tool_name": "get_weather",
        "content": get_weather(**call.function.arguments),
    }
    assert "17" in client.chat(CHAT, [QUESTION, asked, result], options=options).message.content


@pytest.mark.parametrize("protocol", ["ollama", "openai", "responses"])
def test_langchain(real, protocol):
    from langchain_core.tools import tool
    from langchain_ollama import ChatOllama, OllamaEmbeddings
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    if protocol == "ollama":
        chat = ChatOllama(
            model=CHAT,
            base_url=real.url,
            temperature=0,
            num_predict=60,
            validate_model_on_init=True,
        )
        embedder = OllamaEmbeddings(model=EMBEDDER, base_url=real.url)
    else:
        place, stored = {"base_url": f"{real.url}/v1", "api_key": "-"}, protocol == "responses"
        chat = ChatOpenAI(
            model=CHAT, temperature=0, max_tokens=60, use_previous_response_id=stored, **place
        )
        embedder = OpenAIEmbeddings(model=EMBEDDER, check_embedding_ctx_length=False, **place)
    first, *others = chat.bind_tools([weather := tool(get_weather)]).stream([QUESTION])
    (call,) = (asked := sum(others, first)).tool_calls
    assert (call["name"], call["args"]) == ("get_weather", {"city": "Oslo"})
    assert "17" in chat.invoke([QUESTION, asked, weather.invoke(call)]).text
    texts = ["A kitten sleeps.", "Interest rates rose."]
    near, far = (
        sum(a * b for a, b in zip(embedder.embed_query("A cat naps."), each, strict=True))
        for each in embedder.embed_documents(texts)
    )
    assert near > 0.5 > far


def test_openai(real):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": schema}}]
    asked = {
        "model": CHAT,
        "messages": [QUESTION],
        "tools": tools,
        "temperature": 0,
        "max_tokens": 60,
    }
    chunks = openai_client(real).chat.completions.create(stream=True, **asked)
    calls = [call for each in chunks for call in each.choices[0].delta.tool_calls or ()]
    assert json.loads("".join(call.function.arguments for call in calls)) == {"city": "Oslo"}
