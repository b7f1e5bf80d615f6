"""Write a piece of I/O once, as a generator, and run it sync or async.

A program yields whatever a user's function returned and gets it back, awaited if need be. It can also yield the
requests below.
"""

import inspect
import logging
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from typing import Any
lazy import asyncio  # Slow to import, and a sync program never needs it.

from attrs import frozen

type Program[T] = Generator[Any, Any, T]

STOP_IF_CANCELLED = sentinel("STOP_IF_CANCELLED")
_background_tasks: set[object] = set()  # An event loop holds its tasks only weakly.
log = logging.getLogger("routefit")


class Misuse(TypeError):
    """A bug in the host's use of routefit, which must never become a value."""


@frozen
class Blocking:
    """Call a function that may block. Under async, a plain one runs in a thread."""

    function: Callable[..., Any]
    argument: object


@frozen
class Together:
    """Run programs, concurrently under async, and give their results in order."""

    programs: Sequence[Program[Any]]


@frozen
class Start:
    """Run a program in the background, and put its result in a future."""

    program: Program[Any]
    result: Future[Any]


@frozen
class Wait:
    """Give a future's result, or raise `TimeoutError`. The work goes on."""

    result: Future[Any]
    seconds: float


def is_cancellation(error: BaseException) -> bool:
    """asyncio's, or that of `concurrent.futures`, which is an ordinary `Exception` and must not become a value."""
    return type(error).__name__ == "CancelledError"


def calling(function: Callable[..., Any], *arguments: object) -> Program[Any]:
    return (yield function(*arguments))


def caught[T](program: Program[T]) -> Program[T | Exception]:
    """Give a program's error as a value, unless it is a cancellation or a `Misuse`."""
    try:
        return (yield from program)
    except Exception as error:
        if is_cancellation(error) or isinstance(error, Misuse):
            raise
        return error


def run_either_way(program: Program[Any]) -> Any:
    """Run a program around a call that may be sync or async. If that gives an awaitable, so does this."""
    first = next(program)
    return arun(program, first) if inspect.isawaitable(first) else run(program, first)


def run[T](program: Program[T], value: Any = None) -> T:
    """`value` is what the program has yielded, if it has been started."""
    resume: Callable[[Any], Any] = program.send
    while True:
        try:
            value = resume(value)
            resume = program.send
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        try:
            if type(value) in (Blocking, Together, Start, Wait):
                value = _perform(value)
        except BaseException as error:
            value = error
            resume = program.throw
        if hasattr(value, "__await__") and inspect.isawaitable(value):
            if inspect.iscoroutine(value):
                value.close()
            raise Misuse("a sync call was given an async function or client: use asend, astream or aprepare")


def _perform(request: Blocking | Together | Start | Wait) -> object:
    if isinstance(request, Blocking):
        return request.function(request.argument)
    if isinstance(request, Together):
        return [run(one) for one in request.programs]
    if isinstance(request, Start):
        return _in_thread(partial(run, request.program), request.result)
    return request.result.result(request.seconds)


async def arun[T](program: Program[T], value: Any = None) -> T:
    task = asyncio.current_task()
    cancelled_before = task.cancelling() if task else 0
    while True:
        resume: Callable[[Any], Any] = program.send
        try:
            if value is STOP_IF_CANCELLED and task and task.cancelling():
                await asyncio.sleep(0)
                if task.cancelling() > cancelled_before:  # A user's function swallowed it.
                    raise asyncio.CancelledError
            elif type(value) in (Blocking, Together, Start, Wait):
                value = await _aperform(value)
            if hasattr(value, "__await__") or inspect.isawaitable(value):
                value = await value
        except GeneratorExit:
            raise
        except BaseException as error:
            value = error
            resume = program.throw
        try:
            value = resume(value)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]


async def _aperform(request: Blocking | Together | Start | Wait) -> object:
    if isinstance(request, Blocking):
        work = partial(request.function, request.argument)
        if inspect.iscoroutinefunction(request.function):
            return work()
        return await asyncio.wrap_future(_in_thread(work, Future()))
    if isinstance(request, Together):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(arun(one)) for one in request.programs]
        return [one.result() for one in tasks]
    if isinstance(request, Start):
        request.result.set_running_or_notify_cancel()  # From now on, no one who waits for it can cancel it.
        _background_tasks.add(task := asyncio.create_task(_in_task(request)))
        task.add_done_callback(_background_tasks.discard)
        return None
    if request.result.done():
        return request.result.result()
    return await asyncio.wait_for(asyncio.wrap_future(request.result), request.seconds)


async def _in_task(request: Start) -> None:
    try:
        request.result.set_result(await arun(request.program))
    except BaseException as error:
        # If this task's own loop is closing, that cancels no turn on another.
        is_closing = (task := asyncio.current_task()) is not None and task.cancelling()
        request.result.set_exception(TimeoutError() if is_closing else error)


def _in_thread[T](work: Callable[[], T], result: Future[T]) -> Future[T]:
    """The thread is a daemon, unlike a pool's, so that work which hangs can't keep the process from ending."""

    def finish() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    result.set_running_or_notify_cancel()
    threading.Thread(target=copy_context().run, args=(finish,), daemon=True).start()
    return result
