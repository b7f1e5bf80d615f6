"""What a routed request comes to."""

from enum import StrEnum
from typing import Any, Generic, TypeVar

import msgspec
from attrs import field, frozen

from routefit_core.errors import Advises, Remedy, RoutefitError, portable
from routefit_core.fallback.verdicts import Verdict
from routefit_core.references.block import References
from routefit_core.routes import Capacity, LookupFailed, Reading, Route
from routefit_core.wire.prompts import Request
from routefit_core.wire.refusals import Refusal
from routefit_core.wire.wordings import RefusalKind

# In the `class Served[T]` form, mypy infers that it is invariant.
ResponseT = TypeVar("ResponseT", covariant=True)


class Spoilt(StrEnum):
    """How a route that raised no error gave no usable answer."""

    CUT = "cut"
    DOUBTFUL = "doubtful"
    EMPTY = "empty"
    NO_SUMMARY = "no_summary"
    WOULD_CUT = "would_cut"


_WORDS: dict[RefusalKind | Spoilt, str] = {
    Spoilt.CUT: "answered from a cut prompt",
    Spoilt.DOUBTFUL: "may have answered from a cut prompt",
    Spoilt.EMPTY: "gave an empty answer from a full window",
    Spoilt.WOULD_CUT: "said that it would cut the prompt",
    Spoilt.NO_SUMMARY: "wrote something that is no summary",
    RefusalKind.CONTEXT_OVERFLOW: "refused as too long",
    RefusalKind.RATE_LIMIT: "rate limited",
    RefusalKind.OUTPUT_LIMIT: "refused the requested output size",
    RefusalKind.PAYLOAD_TOO_LARGE: "refused the request's size in bytes",
    RefusalKind.OTHER: "failed",
}


@frozen
class Failed(Advises):
    """A route was called and did not serve. `error` is the exception, or the response that held the error."""

    route: Route
    refusal: Refusal
    error: object = field(repr=False, eq=False)  # A provider's message can quote the request or a key.
    remedy: Remedy = Remedy.CHECK_SERVER
    spoilt: Spoilt | None = None
    error_class: str | None = field(eq=False)

    @error_class.default
    def _name_the_error(self) -> str | None:
        return type(self.error).__name__ if isinstance(self.error, Exception) else None

    def __reduce__(self) -> tuple[object, ...]:
        return Failed, (self.route, self.refusal, portable(self.error), self.remedy, self.spoilt, self.error_class)

    def __str__(self) -> str:
        refusal = self.refusal
        facts = [
            refusal.status and f"HTTP {refusal.status}",
            self.error_class,
            refusal.prompt_tokens and f"{refusal.prompt_tokens:,} prompt tokens",
            refusal.limit_tokens and f"limit {refusal.limit_tokens:,}",
        ]
        details = ", ".join(str(fact) for fact in facts if fact)
        return f"{self.route}: {_WORDS[self.spoilt or refusal.kind]}" + (f" ({details})" if details else "")


Attempt = Verdict | Failed | LookupFailed
"""What became of a route that did not serve. Its `str` is one line, with no conversation text."""


def explain(attempt: Attempt) -> str:
    """An attempt and its advice, for a framework's error. Frameworks store those, so it names no endpoint."""
    endpoint = attempt.route and attempt.route.endpoint
    return f"{attempt}. {attempt.advice}".replace(f" at {endpoint}:", ":", 1)


class NoRoute(RoutefitError):
    """No route served. Printed, it gives each route, what happened and what to do."""

    def __init__(self, attempts: tuple[Attempt, ...]) -> None:
        super().__init__(attempts)
        self.attempts = attempts

    @property
    def rollover_due(self) -> bool:
        """Whether a shorter conversation would let some route back in."""
        latest = {attempt.route: attempt for attempt in self.attempts}
        return any(attempt.needs_compaction for attempt in latest.values())

    def __str__(self) -> str:
        lines = [f"  {attempt}. {attempt.advice}" for attempt in self.attempts] or ["  The chain is empty."]
        return "\n".join(["No route can take this request.", *lines])


class MessageTooLong(NoRoute):
    """One of the user's messages fits no window, so no compaction can help. `position` counts from 0."""

    def __init__(self, attempts: tuple[Attempt, ...], position: int, size_bytes: int) -> None:
        super().__init__(attempts)
        self.args = (attempts, position, size_bytes)
        self.position = position
        self.size_bytes = size_bytes

    @property
    def rollover_due(self) -> bool:
        return False

    @property
    def headline(self) -> str:
        which = f"The user's message at position {self.position}, of {self.size_bytes:,} bytes,"
        return f"{which} fits no route's window. Shorten it."

    def __str__(self) -> str:
        return "\n".join([self.headline, *(f"  {one}." for one in self.attempts)])


@frozen
class SummaryCall:
    """A call that was made for a summary, and what it cost. Its `response` has the provider's own usage."""

    route: Route
    reading: Reading | None
    output_tokens: int | None
    response: object = field(default=None, repr=False, eq=False)


@frozen
class Compaction:
    """What a step did to give its route a shorter view.

    `messages` is how many a new summary stands for. `failures` has each summary call that gave none. `is_partial` says
    that no summariser has seen part of what the view leaves out. `result_bytes` is the size that tool results were cut
    to, if any were.
    """

    messages: int = 0
    calls: tuple[SummaryCall, ...] = ()
    result_bytes: int | None = None
    failures: tuple[Failed, ...] = ()
    is_partial: bool = False

    @property
    def has_failed(self) -> bool:
        """Whether a summary was wanted, and none came of it, or only part of one."""
        return self.is_partial or (bool(self.failures) and not self.messages)

    def __str__(self) -> str:
        routes = ", ".join(dict.fromkeys(str(call.route) for call in self.calls))
        writers = f" on {routes}" if routes else ""
        notes = [
            self.messages and f"{self.messages:,} messages summarised{writers}",
            self.failures and not self.messages and f"a summary failed ({self.failures[-1]})",
            self.is_partial and "some messages left out with no summary",
            self.result_bytes and f"tool results cut to {self.result_bytes:,} bytes",
        ]
        return ", ".join(str(note) for note in notes if note) or "nothing was summarised"


@frozen
class Served(Generic[ResponseT]):  # noqa: UP046
    """An answer. `request` is what was sent. `history` is all the messages, with any cited text: go on from those."""

    route: Route
    response: ResponseT = field(repr=False)
    request: Request = field(repr=False)
    verdict: Verdict
    attempts: tuple[Attempt, ...]
    references: References | None
    reading: Reading | None
    rollover_due: bool
    truncated: bool
    capacity: Capacity | None = None
    lowered_output_tokens: int | None = None
    summary_due: bool = False
    compaction: Compaction | None = None
    history: list[Any] = field(factory=list, repr=False)

    def __str__(self) -> str:
        notes = [
            f"{self.reading.tokens:,} prompt tokens" if self.reading else "prompt size unknown",
            self.references and f"references fitted to {self.references.max_bytes:,} bytes each",
            self.compaction,
            self.lowered_output_tokens and f"output lowered to {self.lowered_output_tokens:,} tokens",
            self.truncated and "the model may not have seen the whole conversation",
            self.rollover_due and "rollover is due",
        ]
        return f"{self.route}: served, {', '.join(str(note) for note in notes if note)}"


@frozen
class Outcome:
    """Who answered, which routes were passed over, and how full the window is. Its routes have no endpoint.

    `summary_calls` has what each of the step's summary calls cost, without its response.
    """

    route: Route
    skips: tuple[Route, ...]
    prompt_tokens: int | None
    window_tokens: int | None
    truncated: bool
    rollover_due: bool
    summary_due: bool
    summarised_messages: int
    summary_failed: bool = False
    summary_calls: tuple[SummaryCall, ...] = ()


def outcome_fields(served: Served[object]) -> dict[str, Any]:
    """The fields of an `Outcome`, as JSON values."""
    passed = dict.fromkeys(attempt.route for attempt in served.attempts)
    return {
        "route": _name(served.route),
        "skips": [_name(route) for route in passed if route and route != served.route],
        "prompt_tokens": served.reading.tokens if served.reading else None,
        "window_tokens": served.capacity.limit_tokens if served.capacity else None,
        "truncated": served.truncated,
        "rollover_due": served.rollover_due,
        "summary_due": served.summary_due,
        "summarised_messages": served.compaction.messages if served.compaction else 0,
        "summary_failed": bool(served.compaction and served.compaction.has_failed),
        "summary_calls": list(map(_call_fields, served.compaction.calls if served.compaction else ())),
    }


def read_outcome(stored: Any) -> Outcome | None:
    """Read what `outcome_fields` gave. Front ends hand it back, so anything else is `None`."""
    try:
        records = {
            "route": _route_named(stored["route"]),
            "skips": list(map(_route_named, stored["skips"])),
            "summary_calls": list(map(_call_of, stored.get("summary_calls", ()))),
        }
        return msgspec.convert({**stored, **records}, Outcome, from_attributes=True)
    except ValueError, TypeError, KeyError, AttributeError:
        return None


def _name(route: Route) -> str:
    return f"{route.provider}/{route.model}"


def _route_named(name: str) -> Route:
    return Route(*name.split("/", 1))


def _call_fields(call: SummaryCall) -> dict[str, Any]:
    prompt_tokens = call.reading.tokens if call.reading else None
    return {"route": _name(call.route), "prompt_tokens": prompt_tokens, "output_tokens": call.output_tokens}


def _call_of(stored: Any) -> SummaryCall:
    route = _route_named(stored["route"])
    reading = None if stored["prompt_tokens"] is None else Reading(route, stored["prompt_tokens"])
    return SummaryCall(route=route, reading=reading, output_tokens=msgspec.convert(stored["output_tokens"], int | None))
