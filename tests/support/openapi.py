"""Validates replies against OpenAI's OpenAPI description."""

import json
from pathlib import Path

import jsonschema

# The schema of each route's whole reply, and of its events.
SCHEMAS = {
    "/v1/chat/completions": ("CreateChatCompletionResponse", "CreateChatCompletionStreamResponse"),
    "/v1/completions": ("CreateCompletionResponse", "CreateCompletionResponse"),
    "/v1/responses": ("Response", "ResponseStreamEvent"),
    "/v1/models": ("ListModelsResponse", None),
}


class Specification:
    def __init__(self, path):
        self._components = json.loads(Path(path).read_text(), object_hook=_nullable)["components"]
        # It omits the nulls that OpenAI's own completions have: mid-stream, and first in an echo.
        reply = self._components["schemas"]["CreateCompletionResponse"]
        choice = reply["properties"]["choices"]["items"]["properties"]
        choice["finish_reason"] = _nullable(choice["finish_reason"] | {"nullable": True})
        for name in "token_logprobs", "top_logprobs":
            column = choice["logprobs"]["anyOf"][0]["properties"][name]
            column["items"] = _nullable(column["items"] | {"nullable": True})

    def check(self, response):
        text = response.read().decode()
        whole, event = SCHEMAS.get(response.url.path, ("Model", None))
        if not response.is_success:
            self._validate("ErrorResponse", text)
        elif text.startswith("{"):
            self._validate(whole, text)
        else:
            for line in text.splitlines():
                if line.startswith("data: {"):
                    self._validate(event, line.removeprefix("data: "))

    def _validate(self, name, text):
        schema = {"$ref": f"#/components/schemas/{name}", "components": self._components}
        jsonschema.Draft202012Validator(schema).validate(json.loads(text))


def _nullable(schema):
    """The file declares OpenAPI 3.1, but also uses the `nullable` of 3.0."""
    if schema.get("nullable") is not True:
        return schema
    return {"anyOf": [{k: v for k, v in schema.items() if k != "nullable"}, {"type": "null"}]}
