"""`outsize serve`."""

from outsize.cli.options import Given, Model
from outsize.options.serving import ServerOptions


def serve(model: Model, given: Given[ServerOptions]) -> None:
    """Serve a model over the OpenAI and Anthropic APIs."""
    from outsize.runtime.options import Options
    from outsize.runtime.parallel.opening import lead_or_follow
    from outsize.server import serving

    options = Options.of(given.parsed)
    lead_or_follow(model, options, lambda joined: serving.serve(model, joined, given.parsed))
