"""The memory that the parts of a request take while it is open, and the limits on its text."""

from collections.abc import Iterator, Mapping, Sequence

from outsize.engine.request import Request
from outsize.engine.scores import scores_bytes
from outsize.errors import ContextError, InputError
from outsize.server.budget import Account
from outsize.server.conversation import Conversation
from outsize.server.fields import MAX_MESSAGES
from outsize.system.sizes import KIB
from outsize.text.grammar import Grammar

# Few replies reach their limit, so only this much of each counts against other requests.
USUAL_REPLY_TOKENS = 256
_CHOICE_BYTES = 4 * KIB
_REPLY_TOKEN_BYTES = 96  # Its id in two lists, and its text in the engine and in the reply.
_GRAMMAR_BYTES_PER_CHAR = 128  # What llguidance compiles it to.
_BAD_WORD_BYTES_PER_CHAR = 160


def charge_bad_words(account: Account, words: Sequence[str]) -> None:
    account.charge(_BAD_WORD_BYTES_PER_CHAR * sum(map(len, words)), "bad_words")


def charge_grammar(account: Account, grammar: Grammar | None) -> None:
    if grammar:
        grammar.check_size()
        account.charge(_GRAMMAR_BYTES_PER_CHAR * len(grammar.rules), "schemas")


def charge_prompt(account: Account, request: Request) -> None:
    """Charges for a prompt. Each choice has its own list of the tokens, and of their pages."""
    params, prompt = request.params, request.result.prompt_token_ids
    each = 13 + 10 * params.n
    if params.prompt_logprobs is not None:
        each += scores_bytes(params.prompt_logprobs)
    fixed = _CHOICE_BYTES * params.n + 8 * len(params.logit_bias or ())
    account.charge(fixed + each * len(prompt) + 32 * len(set(prompt)), "prompts and choices")


def charge_replies(account: Account, requests: Sequence[Request]) -> None:
    """Charges for the replies. Those with no `max_tokens` end where the request's memory would."""
    params = requests[0].params
    each = _REPLY_TOKEN_BYTES + (0 if params.logprobs is None else scores_bytes(params.logprobs))
    each *= params.n
    if params.max_tokens is None:
        for request in requests:
            room = max(USUAL_REPLY_TOKENS, account.room // (each * len(requests)))
            request.max_tokens = min(request.max_tokens, room)
    what = "choices, max_tokens and logprobs"
    account.check(each * sum(request.max_tokens for request in requests), what)
    account.charge(each * sum(min(r.max_tokens, USUAL_REPLY_TOKENS) for r in requests), what)


def check_conversation(chat: Conversation, longest_text: int, context: int) -> None:
    """Refuses one that is too long before it is rendered, which cannot be stopped part way."""
    if len(chat.messages) > MAX_MESSAGES:
        raise InputError(f"There may be up to {MAX_MESSAGES:,} messages.")
    tools = [tool.for_template() for tool in chat.tools]
    if (chars := sum(_lengths([chat.messages, tools, chat.variables], 0))) > longest_text:
        raise ContextError(
            f"The prompt has about {chars:,} characters, over the limit of {longest_text:,}. "
            "Shorten it, or raise --request-memory.",
            *(max(chars // 4, context + 1), context),
        )


def _lengths(value: object, depth: int) -> Iterator[int]:
    """The lengths of a value's parts as a template may write them, with indents."""
    yield 4 * depth + (len(value) if isinstance(value, str) else 4)
    if isinstance(value, Mapping):
        yield sum(map(len, value))
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        yield sum(_lengths(item, depth + 1))
