"""Faults that the user can mend. Each message names the cause and the mend."""


class OutsizeError(Exception):
    """The base of every error that Outsize raises on purpose."""


class InputError(OutsizeError, ValueError):
    """An option, prompt or sampling parameter is not valid."""


class KeywordError(InputError, TypeError):
    """A function or class does not take a keyword."""


class ContextError(InputError):
    """A prompt is too long for the context."""

    def __init__(self, message: str, tokens: int = 0, limit: int = 0) -> None:
        super().__init__(message)
        self.tokens, self.limit = tokens, limit


class ModelError(OutsizeError):
    """A model cannot be found, read or run."""


class DamagedError(ModelError):
    """A file cannot be read, or no longer holds what it did."""


class BudgetError(OutsizeError):
    """The job does not fit the memory or disk that it may use."""


class RewardError(OutsizeError):
    """The user's reward or environment failed. What it raised is this error's cause."""


class RankError(OutsizeError):
    """Another process of the job has failed, died or fallen silent. That is logged already."""


def brief(error: BaseException) -> str:
    """Another library's message, as a clause of ours."""
    return " ".join(str(error).split())[:300].rstrip(".")
