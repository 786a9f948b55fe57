"""Faults as clients see them."""

import re
from typing import Any

from pydantic import ValidationError

from outsize.errors import ContextError, InputError, OutsizeError
from outsize.reporting.progress import log

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}
_UNION_MEMBER = re.compile(r".*\[|(str|int|_[A-Z][A-Za-z]+)$")  # How pydantic names one in a path.


class ApiError(OutsizeError):
    """An error with its HTTP status, and OpenAI's `code` and `param`."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @classmethod
    def of(cls, error: BaseException, path: str) -> "ApiError":
        """Any error, as the client of the route at `path` should see it."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ValidationError):
            return _invalid_field(error)
        if isinstance(error, ContextError):
            return _overflow(error, path)
        if isinstance(error, InputError):
            return cls(400, str(error))
        if isinstance(error, OutsizeError):
            log.error("Error: %s", error)
            return cls(500, str(error))
        log.error("A request failed.", exc_info=error)
        return cls(500, "The request failed on a fault of the server's. Its log has the cause.")

    def body(self) -> dict[str, Any]:
        """OpenAI's shape. The outer `type` makes it Anthropic's too."""
        kind = _TYPES.get(self.status, "invalid_request_error")
        error = {"message": str(self)[:2000], "type": kind, "param": self.param, "code": self.code}
        return {"type": "error", "error": error}

    def plain_body(self) -> dict[str, Any]:
        """Ollama's shape."""
        return {"error": str(self)[:2000]}


def unsupported(param: str, mend: str = "Leave it out.") -> ApiError:
    return ApiError(400, f"{param} is not supported. {mend}", "unsupported_parameter", param)


def _overflow(error: ContextError, path: str) -> ApiError:
    """Gateways and agents know an overflow by its first words, and then shorten the prompt."""
    opening = f"This model's maximum context length is {error.limit} tokens."
    if path.startswith("/v1/messages"):
        most = min(error.limit, error.tokens - 1)  # The reply needs a token.
        opening = f"prompt is too long: {error.tokens} tokens > {most} maximum."
    return ApiError(400, f"{opening} {error}", "context_length_exceeded")


def _invalid_field(error: ValidationError) -> ApiError:
    """Of the alternatives that a value failed, the deepest is nearest to what was meant."""
    fault = max(error.errors(include_url=False), key=lambda fault: len(fault["loc"]))
    steps = [str(step)[:80] for step in fault["loc"] if not _UNION_MEMBER.match(str(step))]
    param = ".".join(steps)
    if fault["type"] == "extra_forbidden":
        return unsupported(param)
    cause = fault["msg"].partition(" or instance of")[0]  # One of our classes.
    return ApiError(400, f"{param or 'The body'}: {cause}.", param=param or None)
