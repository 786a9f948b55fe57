"""The models that a server has, by name."""

from collections.abc import Sequence

from outsize.engine.engine import Engine
from outsize.options.served_models import check_distinct
from outsize.server.budget import RequestBudget
from outsize.server.processor import RequestProcessor


class ServedModels:
    """A `RequestProcessor` for each model, which also answers to the names of its adapters."""

    def __init__(self, budget: RequestBudget) -> None:
        self.budget = budget
        # It is replaced and never changed, so that any thread may go through it.
        self.processors: Sequence[RequestProcessor] = ()
        self.first_name: str | None = None  # The first that was given, which may be an adapter's.

    @property
    def names(self) -> list[str]:
        return [name for each in self.processors for name in each.names]

    def check_unused(self, names: Sequence[str]) -> None:
        check_distinct([*self.names, *names])

    def add(self, engine: Engine, name: str, aliases: Sequence[str] = ()) -> RequestProcessor:
        processor = RequestProcessor(engine, name, aliases, self.budget)
        self.check_unused(processor.names)
        if engine.template.image_tokens:
            self.budget.allow_images()
        self.processors = [*self.processors, processor]
        return processor

    def remove(self, processor: RequestProcessor) -> None:
        self.processors = [each for each in self.processors if each is not processor]

    def find(self, name: str | None) -> RequestProcessor:
        processors = self.processors
        found = next((each for each in processors if name in each.names), processors[0])
        found.adapter_for(name)  # It refuses any other name, unless a trainer has saved that.
        return found

    def default_name(self, capability: str) -> str:
        """For a request that names no model: the first that can answer it, if any can."""
        able = [each for each in self.processors if capability in each.capabilities]
        if capability == "rerank":  # An embedding model can, but less well.
            able.sort(key=lambda each: "embedding" in each.capabilities)
        first = (able or self.processors)[0]
        return self.first_name if self.first_name and self.first_name in first.names else first.name
