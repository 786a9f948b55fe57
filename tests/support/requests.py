"""Pieces of requests to the served model."""

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "東京", 'a"}']}, "warm": {"type": "boolean"}},
    "required": ["city", "warm"],
    "additionalProperties": False,
}
FUNCTIONS = [
    {"name": "weather", "description": "Forecasts", "parameters": SCHEMA, "strict": True},
    {"name": "visit", "parameters": SCHEMA, "strict": True},
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
ENDLESS = {"prompt": "Hi", "max_tokens": 29_000, "ignore_eos": True, "logprobs": 0, "stream": True}
