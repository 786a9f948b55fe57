"""From any protocol's request to the engine's: rendering, tokenizing and compiling grammars."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from outsize.checkpoint.side_files import SideFiles
from outsize.engine.engine import Engine
from outsize.engine.handle import RequestHandle
from outsize.engine.params import SamplingParams
from outsize.engine.request import Request
from outsize.errors import InputError
from outsize.server.budget import Account, RequestBudget
from outsize.server.conversation import Conversation
from outsize.server.errors import ApiError, unsupported
from outsize.server.fields import GenerationRequest, PooledRequest, TextPrompts
from outsize.text.chat import ChatTemplate, Prompt
from outsize.text.image_parts import MessageImages
from outsize.text.images import InputImage
from outsize.text.infilling import Infilling

_KNOWN_IMAGES = 4096


class RequestProcessor:
    """The slow part of accepting a request. Several threads may use it."""

    def __init__(
        self,
        engine: Engine,
        name: str,
        aliases: Sequence[str] = (),
        budget: RequestBudget | None = None,
    ) -> None:
        self.engine, self.budget = engine, budget or RequestBudget()
        self.context = engine.runner.plan.max_model_len
        self.name, self.own_names = name, list(dict.fromkeys([name, *aliases]))
        self._inputs = engine.input_processor
        self.open_saved: Callable[[str], None] = lambda name: None  # Adds one to the adapters.
        self.is_trained = False  # Whether it is the base of a training service.
        self.infilling, self.created = Infilling.find(engine.tokenizer), int(time.time())
        self._templates: dict[str | None, ChatTemplate] = {}  # Of adapters that have their own.
        self._sound: set[bytes] = set()  # The digests of images that have been checked.
        if both := [name for name in self.own_names if name in self._inputs.adapters]:
            raise InputError(f"The model and an adapter are both named {both[0]}. Rename one.")

    @property
    def names(self) -> list[str]:
        return [*self.own_names, *self._inputs.adapters]

    @property
    def capabilities(self) -> list[str]:
        """In Ollama's words, with `rerank` besides."""
        pooler, template = self.engine.pooler, self.engine.template
        generates = self.engine.runner.model.generates
        found = {
            "embedding": pooler and not pooler.scores,
            "rerank": pooler,
            "completion": generates,
            "tools": generates and template,
            "thinking": generates and template and template.format.reasons,
            "insert": generates and self.infilling,
            "vision": template.image_tokens,
        }
        return [name for name, has in found.items() if has]

    def use_own_template(self, adapter: str) -> None:
        """For an adapter that is served as a model, and may have been trained with another."""
        engine, source = self.engine, self.engine.planner.files.source
        own = SideFiles(source, self._inputs.adapters[adapter].text_source(source)).template
        if isinstance(own, str) and own != SideFiles(source).template:
            images = engine.template.image_tokens
            self._templates[adapter] = ChatTemplate(engine.tokenizer, own, images)

    def remove_adapter(self, name: str) -> None:
        self._inputs.remove_adapter(name)
        self._templates.pop(name, None)

    def adapter_for(self, model: str | None) -> str | None:
        if model and model not in self.own_names:
            self.open_saved(model)
        if model and model not in self.names:
            mend = f"Use {self.name!r}, or see /v1/models."
            message = f"There is no model {model[:200]!r} here. {mend}"
            raise ApiError(404, message, "model_not_found", "model")
        return model if model and model not in self.own_names else None

    def images(self, account: Account) -> MessageImages | None:
        """For a request's images, if the model takes them."""
        if not self.engine.template.image_tokens:
            return None
        return MessageImages(on_image=lambda image: account.charge(image.held_bytes, "images"))

    def render(self, chat: Conversation, model: str | None) -> Prompt:
        self._inputs.check_generates()
        return chat.render(self._template(model), self.budget.longest_text, self.context)

    def decode(self, tokens: Sequence[int]) -> str:
        tokenizer, longest = self.engine.tokenizer, self.budget.longest_text
        if sum(len(tokenizer.token_bytes(token)) for token in tokens) > longest:
            raise InputError(f"The tokens spell over {longest:,} bytes. Send fewer.")
        return tokenizer.decode(tokens)

    def prepare(self, body: GenerationRequest, account: Account) -> RequestHandle:
        """Makes the engine's requests. Each part is charged before more is made of it."""
        self._inputs.check_generates()
        engine, inputs = self.engine, body.inputs(self.images(account))
        given = {name: value for name, value in body.sampling().items() if value is not None}
        params = SamplingParams(**{"max_tokens": None, **engine.defaults.sampling, **given})
        options: dict[str, Any] = {"priority": body.priority}
        reseed = account.stamp.seed if params.seed is None else lambda: None
        params.seed = reseed() if params.seed is None else params.seed
        options["adapter"] = self.adapter_for(body.model)
        account.charge_bad_words(params.bad_words or ())
        answer = params.structured_outputs.as_grammar() if params.structured_outputs else None
        if isinstance(inputs, TextPrompts):
            account.charge_grammar(answer)
            options["grammar"] = answer
            requests = list(self._text_requests(inputs, params, account, reseed, **options))
            parsers = []
        else:
            template = self._template(body.model)
            calls, form = inputs.allowed_calls(template, answer), template.format
            _, tokens, thinking, images = self.render(inputs, body.model)
            grammar = form.grammar(thinking, calls, bool(inputs.tools) and not answer) or answer
            account.charge_grammar(grammar)
            options |= {"thinking": thinking, "grammar": grammar}
            options["shown_tokens"] = template.marker_ids if calls else ()
            requests = [self._inputs.prepare(tokens, params, images=images, **options)]
            for each in images:
                self._check(each.image, account)
            account.charge_prompt(requests[0])
            parsers = [form.parser(thinking, calls, bool(answer)) for _ in range(params.n)]
        account.charge_replies(requests)
        return RequestHandle.of(body.model or self.name, engine, requests, parsers)

    def prepare_pooled(self, body: PooledRequest, account: Account) -> RequestHandle:
        inputs, adapter, requests = body.inputs(self.engine), self.adapter_for(body.model), []
        for request in self._inputs.prepare_pooled(inputs, adapter, body.priority):
            assert self.engine.pooler
            account.charge_prompt(request)
            account.charge(4 * self.engine.pooler.width, "embeddings")
            requests.append(request)
        return RequestHandle.of(body.model or self.name, self.engine, requests)

    def _template(self, model: str | None) -> ChatTemplate:
        return self._templates.get(model, self.engine.template)

    def _check(self, image: InputImage, account: Account) -> None:
        """Finds damage before a stream starts. An agent sends the same images with every turn.

        The damage of one that is too large for that is found when it is encoded.
        """
        if image.digest not in self._sound and image.checking_bytes <= account.room:
            with account.borrowing(image.checking_bytes, "images"):
                image.check()
            if len(self._sound) >= _KNOWN_IMAGES:
                self._sound.clear()
            self._sound.add(image.digest)

    def _text_requests(
        self,
        inputs: TextPrompts,
        params: SamplingParams,
        account: Account,
        reseed: Callable[[], int | None],
        **options: Any,
    ) -> Iterator[Request]:
        tokenizer, first = self.engine.tokenizer, None
        if infilling := self.infilling if inputs.suffix else None:
            ends = () if params.ignore_eos else infilling.end_token_ids
            params.stop_token_ids = [*(params.stop_token_ids or ()), *ends]
        elif inputs.suffix:
            raise unsupported("suffix", "This model has no tokens for filling in the middle.")
        for prompt in inputs.prompts:
            text = None
            if infilling:
                prompt = infilling.prompt(str(prompt), inputs.suffix, inputs.add_special_tokens)
            elif isinstance(prompt, str):
                text, prompt = prompt, tokenizer.encode(prompt, inputs.add_special_tokens)
            if first is None:
                request = first = self._inputs.prepare(prompt, params, text, **options)
            else:
                request = self._inputs.prepare_like(first, prompt, text, reseed())
            account.charge_prompt(request)
            if inputs.echo and not text:
                request.result.prompt = self.decode(request.result.prompt_token_ids)
                account.charge(sys.getsizeof(request.result.prompt), "echoed prompts")
            yield request
