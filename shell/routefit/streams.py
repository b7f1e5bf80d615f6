"""A stream that has begun to answer."""

from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Self

from routefit.runtime.driver import Driver, Suspended
from routefit.runtime.effects import Program, arun, is_cancellation, run
from routefit_core import Request, Served
from routefit_core.hosting import StreamSoFar
from routefit_core.routing import Replied, Send

_END = sentinel("_END")


class Stream(Iterator[Any], AsyncIterator[Any], AbstractAsyncContextManager["Stream"]):
    """The events of the route that answered, for `for` after `stream` and `async for` after `astream`.

    Use it in `with` or `async with`, so that leaving early closes the connection. `route`, `request` and `history` are
    known from the start, and `served` once the last event has been read.
    """

    def __init__(self, driver: Driver, sent: Send, upstream: SenderStream) -> None:
        self.route = sent.route
        self.request: Request = sent.request
        self.history = sent.shaped.history.as_list
        self._driver = driver
        self._upstream = upstream

    @property
    def served(self) -> Served[Any] | None:
        """The outcome, with the last event as its `response`. `None` unless the stream has ended well."""
        return self._driver.state.served

    def _next(self) -> Program[Any]:
        if self._upstream.unread:
            return self._upstream.unread.popleft()
        if self._upstream.closed:
            return _END
        event = yield from self._upstream.next()
        if event is _END:
            yield from self._driver.feed(self._upstream.replied(committed=True))
        return event

    def _close(self) -> Program[None]:
        self._upstream.unread.clear()
        yield from self._upstream.close()

    def __next__(self) -> Any:
        if (event := run(self._next())) is _END:
            raise StopIteration
        return event

    async def __anext__(self) -> Any:
        if (event := await arun(self._next())) is _END:
            raise StopAsyncIteration
        return event

    def __enter__(self) -> Self:
        if self._upstream.is_async:
            raise TypeError("this stream is async: use `async with`")
        return self

    def __exit__(self, *_: object) -> None:
        run(self._close())

    async def __aexit__(self, *_: object) -> None:
        await arun(self._close())


class SenderStream:
    """A sender's stream, sync or async. It is closed at its end, and on any error or cancellation."""

    def __init__(self, stream: Any, *, is_async: bool) -> None:
        if hasattr(stream, "keys") or hasattr(stream, "__pydantic_extra__") or isinstance(stream, str):
            raise TypeError("the sender returned one response, not a stream: pass on the request's 'stream'")
        self.is_async = is_async and hasattr(stream, "__aiter__")
        self._stream = stream
        self._iterator = aiter(stream) if self.is_async else iter(stream)
        self.unread: deque[Any] = deque()
        self._so_far = StreamSoFar()
        self.last: Any = None
        self.closed = False

    def open(self) -> Program[Replied | Suspended]:
        """Read for as long as the stream can fall back."""
        while (event := (yield from self.next())) is not _END:
            self.unread.append(event)
            if self._so_far.has_content:
                return Suspended()
            if self._so_far.refusal:
                yield from self.close()
                break
        return self.replied(committed=False)

    def read_all(self) -> Program[list[Any]]:
        while (event := (yield from self.next())) is not _END:
            self.unread.append(event)
        return list(self.unread)

    def replied(self, *, committed: bool) -> Replied:
        return Replied(self._so_far.reply(), self.last, committed)

    def next(self) -> Program[Any]:
        try:
            event = yield anext(self._iterator, _END) if self.is_async else next(self._iterator, _END)
        except GeneratorExit:
            raise
        except BaseException:
            yield from self.close()
            raise
        if event is _END:
            yield from self.close()
        else:
            self._so_far = self._so_far.after(event)
            self.last = event
        return event

    def close(self) -> Program[None]:
        if not self.closed:
            self.closed = True
            name = "aclose" if self.is_async and hasattr(self._stream, "aclose") else "close"
            if close := getattr(self._stream, name, None):
                try:
                    yield close()
                except BaseException as error:
                    if is_cancellation(error):
                        yield close()  # Cancelled half way: finish before the cancellation goes on.
                    raise
