"""A run's tools and environments, which keep TRL's contract, and each rollout's use of them."""

import inspect
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from outsize.errors import InputError, brief
from outsize.options.rl import ToolOptions
from outsize.reinforcement.user_code import UserCode, accepted, blaming
from outsize.reinforcement.workers import EventLoop, Worker
from outsize.text.tools import MAX_TOOLS, Tool

Function = Callable[..., Any]
Schemas = list[dict[str, Any]]
POLL_SECONDS = 0.05  # How often a wait for the user's code looks for Ctrl-C.
SELECTOR = "environment"  # The column that chooses among several.
_NOT_TOOLS = ("reset", "get_reward")


class Toolbox:
    """What one rollout can call: the run's functions, and the methods of an environment of its own.

    They all run on one thread, which has also made the environment, as SQLite and others require.
    """

    def __init__(self, functions: Sequence[Function], loop: EventLoop, timeout: float) -> None:
        self.functions, self.timeout = list(functions), timeout
        self.environment: Any = None
        self.is_spoilt = False  # Whether a call was abandoned, and may yet change the environment.
        self._loop, self._worker = loop, Worker(loop)

    def open(self, factory: Function) -> None:
        self.environment = environment = self.run(factory).result()
        # Those of the class, since listing an instance's members would evaluate its properties.
        names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
        if "reset" not in names:
            raise InputError(f"{type(environment).__name__} needs a method reset(self, **row).")
        public = [name for name in names if not name.startswith("_") and name not in _NOT_TOOLS]
        self.functions += [getattr(environment, name) for name in public]

    def start(self, call: Callable[[], Any], convert: Function = lambda x: x) -> Future[Any]:
        """`convert` takes the result, also off the engine's thread."""
        worker = self._worker
        return worker.submit(lambda: convert(worker.awaited(call())))

    def run(
        self, call: Callable[[], Any], between: Callable[[], None] = lambda: None
    ) -> Future[Any]:
        """Waits for a call, and gives its outcome. `between` may raise, to stop the wait."""
        outcome, deadline = self.start(call), time.monotonic() + self.timeout
        while not wait([outcome], POLL_SECONDS).done:
            between()
            if time.monotonic() > deadline:
                self.abandon()
                cause = f"it took more than {self.timeout:g} s. Raise --tool-timeout."
                (outcome := Future[Any]()).set_exception(InputError(cause))
        return outcome

    def abandon(self) -> None:
        """Gives up the call that is under way. Later ones get a new thread."""
        self.close()
        self._worker, self.is_spoilt = Worker(self._loop), True

    def reset(self, row: Mapping[str, Any], seed: int, between: Callable[[], None]) -> Future[Any]:
        """As `run`. Its result is the first observation."""
        reset = self.environment.reset
        with _seeded(seed):
            return self.run(lambda: reset(**accepted(reset, row)), between)

    def close(self) -> None:
        self._worker.close()


class Tools:
    """A run's tools and environments. An environment is made once, and reset for each rollout."""

    def __init__(self, options: ToolOptions, code: UserCode) -> None:
        given = options.tools if isinstance(options.tools, list | tuple) else [options.tools]
        find = partial(code.find, option="--tool", forms="FILE.py:FUNCTION or MODULE:FUNCTION")
        self.options, self._functions = options, [find(x) for x in given if x is not None]
        self.factories = _factories(options.environment_factory, code)
        self.schemas: dict[str | None, Schemas] = {}  # For each environment, or None for the one.
        self.rewards: list[Function] = []  # One for each class that has `get_reward`.
        self._loop, self._boxes = EventLoop(), defaultdict[str | None, list[Toolbox]](list)

    def __enter__(self) -> "Tools":
        """Makes one of each environment, to learn its tools."""
        try:
            firsts = self.lend(list(self.factories) or [None])
            for name, box in zip(self.factories or [None], firsts, strict=True):
                self.schemas[name] = _schemas(box.functions)
        except BaseException:
            self.__exit__()
            raise
        kinds = dict.fromkeys(type(box.environment) for box in firsts)
        self.rewards = [self._reward(kind) for kind in kinds if hasattr(kind, "get_reward")]
        return self

    def __exit__(self, *_: object) -> None:
        for box in self._every_box():
            box.close()
        self._loop.close()

    def __bool__(self) -> bool:
        return bool(self._functions or self.factories)

    @property
    def names(self) -> list[str]:
        every = (schema for own in self.schemas.values() for schema in own)
        return sorted({schema["function"]["name"] for schema in every})

    def environment_of(self, columns: Mapping[str, Any]) -> str | None:
        """The name of a row's, if there are several."""
        if None in self.schemas:
            return None
        if not isinstance(name := columns.get(SELECTOR), str) or name not in self.factories:
            known = ", ".join(map(str, self.factories))
            raise InputError(f"its {SELECTOR} must be one of {known}, not {repr(name)[:40]}.")
        return name

    def lend(self, environments: Sequence[str | None]) -> list[Toolbox]:
        """A toolbox for each rollout of a batch, which is its own until the next batch."""
        for boxes in self._boxes.values():
            for box in [box for box in boxes if box.is_spoilt]:
                box.close()
                boxes.remove(box)
        lent, taken = [], Counter[str | None]()
        for name in environments:
            if taken[name] == len(boxes := self._boxes[name]):
                boxes.append(Toolbox(self._functions, self._loop, self.options.tool_timeout))
                if self.factories:
                    with blaming("The environment's factory"):
                        boxes[-1].open(self.factories[name])
            lent.append(boxes[taken[name]])
            taken[name] += 1
        return lent

    def _every_box(self) -> list[Toolbox]:
        return [box for boxes in self._boxes.values() for box in boxes]

    def _reward(self, kind: type[Any]) -> Function:
        def reward(environments: Sequence[Any]) -> list[float | None]:
            by_id = {id(box.environment): box for box in self._every_box()}
            return [
                box.run(box.environment.get_reward).result()
                if type(box.environment) is kind
                else None
                for box in (by_id[id(each)] for each in environments)
            ]

        reward.__name__ = kind.__name__
        return reward


def _factories(given: object, code: UserCode) -> dict[str | None, Function]:
    if given is None:
        return {}
    find = partial(code.find, option="--environment-factory", forms="FILE.py:CLASS or MODULE:CLASS")
    found = find(given, kind=(Callable, Mapping))
    if not isinstance(found, Mapping):
        return {None: found}
    if not found or not all(isinstance(name, str) for name in found):
        raise InputError('Several environments are given by name, like {"maths": MathsClass}.')
    return {name: find(factory) for name, factory in found.items()}


def _schemas(functions: Sequence[Function]) -> Schemas:
    from transformers.utils.chat_template_utils import get_json_schema

    if len(functions) > MAX_TOOLS:
        raise InputError(f"There are more than {MAX_TOOLS} tools. Leave some out.")
    schemas: dict[str, Any] = {}
    for function in functions:
        name = getattr(function, "__name__", repr(function))
        Tool(name, None, None)  # It checks the name.
        if name in schemas:
            raise InputError(f"Two tools are named {name}. Rename one.")
        try:
            schemas[name] = get_json_schema(function)
        except Exception as error:  # A hint may be any expression.
            raise InputError(
                f"The tool {name} cannot be described: {brief(error)}. It needs type hints, and a "
                "docstring that lists its arguments under `Args:`."
            ) from None
    return list(schemas.values())


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """An environment that draws its task at random then draws the same one on any rank, and after
    resuming."""
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
