"""Descriptors that expose one coroutine as both a blocking and an async client method."""

from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Mapping,
)
from datetime import date
from functools import update_wrapper, wraps
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from .session import Session

P = ParamSpec("P")
T = TypeVar("T")

# A mapping with the same fields is accepted in place of any spec.
Fields = Mapping[str, Any]
# A log position, a date or time, or text such as "2h".
PointInTimeLike = int | str | date


class MethodGroup:
    """The base of each group of methods."""

    session: Session


class BlockingMode(MethodGroup):
    """Marks a client whose methods block until they have a result."""


class AsyncMode(MethodGroup):
    """Marks a client whose methods return coroutines and async generators."""


def to_list(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def run_blocking(awaitable: Awaitable[T]) -> T:
    """Run `awaitable` without an event loop. It must not suspend, as over `BlockingTransport`."""
    try:
        awaitable.__await__().send(None)
    except StopIteration as stop:
        return stop.value
    raise RuntimeError("a blocking client cannot wait for an event loop")


class unary_method(Generic[P, T]):
    """A method with one result. Other methods call it as `await Group.name.run(self, …)`."""

    def __init__(self, run: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> None:
        @wraps(run)
        def call_blocking(client: MethodGroup, *args: P.args, **kwargs: P.kwargs) -> T:
            return run_blocking(run(client, *args, **kwargs))

        self.run, self._call_blocking = run, call_blocking
        update_wrapper(self, run)  # pyright: ignore[reportArgumentType]

    @overload
    def __get__(self, client: None, owner: type) -> Self: ...
    @overload
    def __get__(self, client: BlockingMode, owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(self, client: AsyncMode, owner: type) -> Callable[P, Coroutine[Any, Any, T]]: ...
    def __get__(self, client: MethodGroup | None, owner: type) -> Any:
        if client is None:
            return self
        return MethodType(
            self._call_blocking if isinstance(client, BlockingMode) else self.run, client
        )


class streaming_method(Generic[P, T]):
    """A method that yields its results, for use with `for` or `async for`."""

    def __init__(self, run: Callable[Concatenate[Any, P], AsyncGenerator[T]]) -> None:
        @wraps(run)
        def call_blocking(client: MethodGroup, *args: P.args, **kwargs: P.kwargs) -> Generator[T]:
            results = run(client, *args, **kwargs)
            try:
                while True:
                    yield run_blocking(results.__anext__())
            except StopAsyncIteration:
                return
            finally:
                run_blocking(results.aclose())

        self.run, self._call_blocking = run, call_blocking
        update_wrapper(self, run)  # pyright: ignore[reportArgumentType]

    @overload
    def __get__(self, client: None, owner: type) -> Self: ...
    @overload
    def __get__(self, client: BlockingMode, owner: type) -> Callable[P, Generator[T]]: ...
    @overload
    def __get__(self, client: AsyncMode, owner: type) -> Callable[P, AsyncGenerator[T]]: ...
    def __get__(self, client: MethodGroup | None, owner: type) -> Any:
        if client is None:
            return self
        return MethodType(
            self._call_blocking if isinstance(client, BlockingMode) else self.run, client
        )
