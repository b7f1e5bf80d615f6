"""Write a piece of I/O once, as a generator, and run it sync or async.

A program yields whatever a user's function returned and gets it back, awaited if need be. It can also yield the three
requests below.
"""

import inspect
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeAlias, TypeVar

from attrs import frozen

T = TypeVar("T")
Program: TypeAlias = Generator[Any, Any, T]

STOP_IF_CANCELLED = object()


@frozen
class Blocking:
    """Call a function that may block. Under async, a plain one runs in a thread."""

    function: Callable[..., Any]
    argument: object


@frozen
class Together:
    """Run programs, concurrently under async, and give their results in order."""

    programs: Sequence[Program[Any]]


def is_cancellation(error: BaseException) -> bool:
    """asyncio's, or that of `concurrent.futures`, which is an ordinary `Exception` and must not become a value."""
    return type(error).__name__ == "CancelledError"


def run(program: Program[T]) -> T:
    resume: Callable[[Any], Any] = program.send
    value: Any = None
    while True:
        try:
            value, resume = resume(value), program.send
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        try:
            if type(value) is Together:
                value = [run(one) for one in value.programs]
            elif type(value) is Blocking:
                value = value.function(value.argument)
        except BaseException as error:
            value, resume = error, program.throw
        if hasattr(value, "__await__") and inspect.isawaitable(value):
            if inspect.iscoroutine(value):
                value.close()
            raise TypeError("a sync call was given an async function or client: use asend, astream or aprepare")


async def arun(program: Program[T]) -> T:
    import asyncio  # Slow to import, and sync programs never need it.

    task = asyncio.current_task()
    cancelled_before = task.cancelling() if task else 0
    resume: Callable[[Any], Any] = program.send
    value: Any = None
    while True:
        try:
            value, resume = resume(value), program.send
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        try:
            if value is STOP_IF_CANCELLED and task and task.cancelling():
                await asyncio.sleep(0)
                if task.cancelling() > cancelled_before:  # A user's function swallowed it.
                    raise asyncio.CancelledError
            elif type(value) is Together:
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(arun(one)) for one in value.programs]
                value = [one.result() for one in tasks]
            elif type(value) is Blocking:
                is_async = inspect.iscoroutinefunction(value.function)
                value = (
                    value.function(value.argument)
                    if is_async
                    else await asyncio.to_thread(value.function, value.argument)
                )
            if inspect.isawaitable(value):
                value = await value
        except GeneratorExit:
            raise
        except BaseException as error:
            value, resume = error, program.throw
