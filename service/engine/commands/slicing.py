"""Commands whose validation the engine can suspend, in order to serve reads."""

import asyncio
import time
from collections.abc import Generator
from typing import Any, TypeVar

from .transaction import Command, ResponseT, Transaction

T = TypeVar("T")

# A computation that may be suspended at each `yield`, and returns a `T`.
Sliced = Generator[None, None, T]

# A read needs a few iterations of the event loop, each of which may include one slice.
_SLICE_SECONDS = 0.005
# A command with more items than this takes longer than one slice.
MAX_UNSLICED_ITEMS = 500


class SlicedCommand(Command[ResponseT]):
    """A command whose validation may take long. It is still executed and committed atomically."""

    def count_items(self) -> int:
        """Return the number of items to validate, from which the engine estimates the cost."""
        raise NotImplementedError

    def run_in_slices(self, tx: Transaction) -> Sliced[ResponseT]:
        """Like `run`, but yield after validating each item, and never after emitting an event.

        Only reads run at a `yield`, so the state does not change between slices.
        """
        raise NotImplementedError

    def run(self, tx: Transaction) -> ResponseT:
        return run_to_completion(self.run_in_slices(tx))


def run_to_completion(computation: Sliced[T]) -> T:
    """Run all slices of `computation` without suspending it, and return its result."""
    try:
        while True:
            next(computation)
    except StopIteration as stop:
        return stop.value


async def run_cooperatively(computation: Sliced[T]) -> T:
    """Return the result of `computation`, yielding to the event loop every `_SLICE_SECONDS`."""
    try:
        while True:
            deadline = time.perf_counter() + _SLICE_SECONDS
            next(computation)
            while time.perf_counter() < deadline:
                next(computation)
            await asyncio.sleep(0)
    except StopIteration as stop:
        return stop.value


def is_large_command(command: Command[Any]) -> bool:
    return isinstance(command, SlicedCommand) and command.count_items() > MAX_UNSLICED_ITEMS
