"""Turns texts into the requests of a model that makes embeddings or scores."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from outsize.checkpoint.pooling import PoolingConfig, read_pooling
from outsize.engine.pooling import Pooling
from outsize.errors import ContextError, InputError, ModelError
from outsize.models.decoder import label_count
from outsize.models.model import Model
from outsize.runtime.model_files import ModelFiles
from outsize.text.rendering import Renderer
from outsize.text.tokenizer import Tokenizer
from outsize.text.truncation import truncated

Text = str | Sequence[int]
_ENDS = {"cls": slice(1), "lasttoken": slice(-1, None)}  # These modes need only one row.
_DOCUMENT_PROMPTS = "document", "passage", "corpus"


class PoolingOptions(NamedTuple):
    """What a caller may choose."""

    prompt_name: str | None = None
    prompt: str | None = None
    dimensions: int | None = None
    truncate: bool | int = True  # To the model's length, or to this many tokens.


class PooledInput(NamedTuple):
    """A text or a pair, ready to be a request."""

    tokens: Sequence[int]
    pooling: Pooling


class Pooler:
    """A model's pooling and prompts, as its files give them. Any thread may use it."""

    def __init__(
        self, config: PoolingConfig, model: Model, tokenizer: Tokenizer, scores: bool
    ) -> None:
        self.config, self.scores, self._tokenizer = config, scores, tokenizer
        self.max_length = min(config.max_length or model.context, model.context)
        self._bidirectional = model.bidirectional
        self._renderer = (
            None if config.template_options is None else Renderer(tokenizer.backend, None)
        )
        self.width = 1 if scores else len(config.modes) * model.hidden_size
        for layer in filter(None, config.layers):
            if len(layer.columns) != self.width:
                raise ModelError("A Dense module does not fit the model. Fetch its files again.")
            self.width = layer.columns.shape[1]
        self.width = min(self.width, config.dimensions or self.width)
        if not all(0 <= token < model.vocab_size for token in config.logit_tokens):
            raise ModelError("LogitScore names a token that the model lacks. Fetch it again.")

    @classmethod
    def find(cls, files: ModelFiles, tokenizer: Tokenizer) -> Self | None:
        """None for a model that only generates."""
        config, model = read_pooling(files.source.folder, files.config.values), files.model
        if label_count(files.config) or (config.logit_tokens and model.generates):
            modes = ["cls" if model.bidirectional else "lasttoken"]
            config = replace(config, modes=modes, activation=config.activation or "Sigmoid")
            return cls(config, model, tokenizer, scores=True)
        if model.generates and not config.modes:
            return None
        config = replace(config, modes=config.modes or ["mean"], activation=None, logit_tokens=())
        return cls(config, model, tokenizer, scores=False)

    def embedding(self, text: Text, options: PoolingOptions) -> PooledInput:
        if self.scores:
            raise InputError("This model scores pairs of texts, and makes no embeddings.")
        if (size := options.dimensions) is not None and not 1 <= size <= self.width:
            raise InputError(f"dimensions must be from 1 to {self.width}, not {size}.")
        if not isinstance(text, str):
            if options.prompt or options.prompt_name:
                raise InputError("A prompt cannot go with token ids. Send texts.")
            limit = self._limit(options)
            self._check_cut(len(text) > limit, options)
            return self._input(text[:limit], options)
        prompt = self._prompt(options)
        tokens, _ = self._encode([text], prompt, options)
        skipped = 0
        if prompt and not self.config.include_prompt and not self._renderer:
            alone, _ = self._encode([""], prompt, options)
            skipped = min(len(alone) - self._tokenizer.is_special(alone[-1]), len(tokens) - 1)
        return self._input(tokens, options, skipped)

    def pair(self, query: str, document: str, options: PoolingOptions) -> PooledInput:
        tokens, second_text = self._encode([query, document], self._prompt(options), options)
        return self._input(tokens, options, second_text=second_text)

    def sides(self, options: PoolingOptions) -> tuple[PoolingOptions, PoolingOptions]:
        """For a query and a document that are embedded apart. A given prompt is the query's."""
        prompts, query = self.config.prompts, options
        if "query" in prompts and options.prompt is None and not options.prompt_name:
            query = options._replace(prompt_name="query")
        name = next((name for name in _DOCUMENT_PROMPTS if name in prompts), None)
        return query, options._replace(prompt_name=name, prompt=None)

    def _prompt(self, options: PoolingOptions) -> str:
        prompts, name = self.config.prompts, options.prompt_name or self.config.default_prompt
        if options.prompt is not None and options.prompt_name:
            raise InputError("prompt cannot go with prompt_name. Leave one out.")
        if name is not None and name not in prompts:
            known = f"Choose among {', '.join(prompts)}." if prompts else "It has none."
            raise InputError(f"The model has no prompt named {name[:60]!r}. {known}")
        return options.prompt if options.prompt is not None else prompts[name] if name else ""

    def _limit(self, options: PoolingOptions) -> int:
        if isinstance(options.truncate, bool):
            return self.max_length
        if options.truncate < 1:
            raise InputError("A text cannot be cut to less than one token.")
        return min(options.truncate, self.max_length)

    def _encode(
        self, texts: Sequence[str], prompt: str, options: PoolingOptions
    ) -> tuple[list[int], int | None]:
        limit = self._limit(options)
        if self._renderer:  # Cutting such a text would lose the template's ending.
            roles = ["query", "document"] if texts[1:] else ["user"]
            turns = [("system", prompt)] * bool(prompt) + list(zip(roles, texts, strict=True))
            messages = [{"role": role, "content": content} for role, content in turns]
            text = self._renderer.render(messages, **self.config.template_options or {})
            tokens = self._tokenizer.encode(text, add_special_tokens=False)
            self._check_cut(len(tokens) > limit, options._replace(truncate=False))
            return tokens, None
        texts = [prompt + texts[0], *texts[1:]]
        texts = [text.lower() for text in texts] if self.config.lower_case else texts
        tokens, second_text, is_cut = truncated(self._tokenizer, texts, limit)
        self._check_cut(is_cut, options)
        return tokens, second_text

    def _check_cut(self, is_cut: bool, options: PoolingOptions) -> None:
        if is_cut and options.truncate is False:
            raise ContextError(
                f"A text has over {self.max_length} tokens, the most that this model reads. "
                "Shorten or split it.",
                *(self.max_length + 1, self.max_length),
            )

    def _input(
        self,
        tokens: Sequence[int],
        options: PoolingOptions,
        skipped: int = 0,
        second_text: int | None = None,
    ) -> PooledInput:
        positions, (mode, *others) = range(skipped, len(tokens)), self.config.modes
        positions = positions[_ENDS[mode]] if mode in _ENDS and not others else positions
        details = options.dimensions, second_text, self._bidirectional
        return PooledInput(tokens, Pooling(self.config, positions, *details))
