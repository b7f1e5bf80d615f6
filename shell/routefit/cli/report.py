"""How the commands print."""

import json
import re
import sys
from collections.abc import Sequence
from datetime import datetime
from typing import Any

lazy from rich.console import Console  # Slow to import, and only a plan needs it.
lazy from rich.text import Text

from routefit_core import Capacity, Floor, ListedSession, Missing, Snapshot, Source
from routefit_core._internal import Overview

_BAR_CELLS = 20
_SOURCES = {
    Source.REFUSAL: "stated in its refusal",
    Source.DECLARED: "declared",
    Source.SERVER: "reported by the server",
    Source.OBSERVED: "the most that it was seen to serve",
    Source.CATALOG: "from the offline catalog",
}
# JSON leaves these raw, and some terminals obey them.
_TERMINAL_CONTROLS = re.compile("[\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str, encoding: str = "utf-8") -> str:
    """Escape control characters, and those that the encoding lacks."""
    inert = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return inert.encode(encoding, "backslashreplace").decode(encoding)


def print_reference(overview: Overview) -> None:
    """The block goes to standard output as UTF-8. Standard error says when the model is unknown."""
    block = overview.references.block
    if sys.stdout.isatty():
        block = _TERMINAL_CONTROLS.sub(lambda char: f"\\u{ord(char[0]):04x}", block)
    if isinstance(overview.capacity, Missing) and isinstance(overview.references.budget, Floor):
        print(f"routefit: {overview.verdict.route} gets {overview.references.budget}", file=sys.stderr)
    sys.stdout.buffer.write(block.encode() + b"\n")


def print_sessions(sessions: Sequence[ListedSession]) -> None:
    for session in sessions:
        time = f"{datetime.fromtimestamp(session.modified_at):%Y-%m-%d %H:%M}"
        heading = "  ".join(filter(None, [time, session.id, session.title, session.cwd and f"({session.cwd})"]))
        for line in (heading, f"  {session.mention}"):
            print(printable(line, sys.stdout.encoding))


def print_plan(overviews: Sequence[Overview]) -> None:
    console = Console(soft_wrap=True)
    cells = "#." if console.options.ascii_only else "█░"

    def line(label: str, text: str, style: str = "") -> None:
        console.print(Text.assemble((label, "dim"), (printable(text, console.encoding), style)))

    for number, overview in enumerate(overviews):
        verdict = overview.verdict
        references = overview.references
        if number:
            console.print()
        line("", str(verdict.route), "bold")
        line("  window   ", _window(overview.capacity))
        line("  reading  ", _reading(overview, cells))
        line("  verdict  ", f"{'skip' if verdict.skip else 'try'}: {verdict.why}", "red" if verdict.skip else "green")
        line("  budget   ", str(references.budget))
        if overview.send_bytes != references.max_bytes:
            line("           ", f"the router sends at most {overview.send_bytes:,} bytes of each, to leave room")
        for snapshot in references.snapshots:
            line("  session  ", _survival(snapshot))
    if all(overview.verdict.skip for overview in overviews):
        console.print()
        line("", f"No route is left. {overviews[-1].verdict.advice}", "red")


def _window(capacity: Capacity | Missing) -> str:
    if isinstance(capacity, Missing):
        return f"unknown: {capacity.explain()}"
    cap = f" ({capacity.input_tokens:,} for input)" if capacity.input_tokens else ""
    return f"{capacity.window_tokens:,} tokens{cap}, {_SOURCES[capacity.source]}"


def _reading(overview: Overview, cells: str) -> str:
    tokens = overview.prompt_tokens
    limit = overview.verdict.limit_tokens
    if tokens is None:
        return ": ".join(filter(None, ["none", overview.why_no_count]))
    if limit is None:
        return f"{tokens:,} tokens"
    full = min(_BAR_CELLS, tokens * _BAR_CELLS // limit)
    return f"{cells[0] * full}{cells[1] * (_BAR_CELLS - full)} {tokens:,} tokens, {tokens * 100 // limit}%"


def _survival(snapshot: Snapshot) -> str:
    cut = f" ({snapshot.shortened_messages:,} cut)" if snapshot.shortened_messages else ""
    kept = "all" if snapshot.is_whole else f"{snapshot.kept_messages:,} of"
    return f"{snapshot.session_id}: {kept} {snapshot.total_messages:,} messages{cut}, {snapshot.size_bytes:,} bytes"


def print_json(overviews: Sequence[Overview]) -> None:
    tried = [str(overview.verdict.route) for overview in overviews if not overview.verdict.skip]
    print(json.dumps({"try": tried, "routes": list(map(_as_json, overviews))}, indent=2))


def _as_json(overview: Overview) -> dict[str, Any]:
    capacity = overview.capacity
    verdict = overview.verdict
    budget = overview.references.budget
    return {
        "route": str(verdict.route),
        "window": {"tokens": None, "missing": capacity}
        if isinstance(capacity, Missing)
        else {"tokens": capacity.window_tokens, "input_tokens": capacity.input_tokens, "source": capacity.source},
        "reading": {"tokens": overview.prompt_tokens, "why_none": overview.why_no_count},
        "verdict": {
            "skip": verdict.skip,
            "reason": verdict.reason,
            "why": verdict.why,
            "required_tokens": verdict.required_tokens,
        },
        "budget": {
            "kind": type(budget).__name__.lower(),
            "max_bytes": budget.max_bytes,
            "send_bytes": overview.send_bytes,
            "why": str(budget),
        },
        "sessions": [
            {
                "id": snapshot.session_id,
                "size_bytes": snapshot.size_bytes,
                "total_messages": snapshot.total_messages,
                "kept_messages": snapshot.kept_messages,
                "shortened_messages": snapshot.shortened_messages,
            }
            for snapshot in overview.references.snapshots
        ],
    }
