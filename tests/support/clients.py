"""The SDKs' clients, for a `Server`."""

import os

import anthropic
import openai

from support.openapi import Specification


def openai_client(server):
    """Checks each reply against OpenAI's own description, if $OPENAI_OPENAPI names a copy."""
    path = os.environ.get("OPENAI_OPENAPI")
    hooks = {"response": [Specification(path).check] if path else []}
    http = openai.DefaultHttpxClient(event_hooks=hooks, trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0, http_client=http)


def anthropic_client(server, **options):
    options |= {"http_client": anthropic.DefaultHttpxClient(trust_env=False), "max_retries": 0}
    return anthropic.Anthropic(base_url=server.url, api_key="-", **options)
