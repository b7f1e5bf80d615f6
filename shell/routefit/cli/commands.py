"""The `routefit` command: read the arguments and files, ask the core, print."""

import argparse
import gc
import os
import re
import sys
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from io import BufferedReader
from pathlib import Path
from typing import NoReturn, cast

from routefit.cli import report
from routefit.runtime.effects import run
from routefit.services.capacity import catalogs_from, look_up, services_from
from routefit.services.sources import full_id, list_sessions, naming, read_each, read_file, read_stream
from routefit_core import (
    BadInput,
    BudgetPolicy,
    Capacity,
    Mention,
    Reading,
    Route,
    RoutefitError,
    Session,
    find_mentions,
)
from routefit_core._internal import (
    MAX_COUNT,
    Observed,
    overview,
    parse_body,
    quoted,
    read_saved,
    read_session_bytes,
    value_of,
    without_ending,
)

_ROUTE_HELP = "PROVIDER/MODEL, with =WINDOW in tokens to declare its window"
_SESSION_HELP = "a file, - for standard input, or a folder and then mentions, ids or the starts of ids in it"
_HAND_OVER = """To hand a Claude Code session to Codex:
  routefit sessions ~/.claude/projects
  routefit reference --max-bytes 60000 ~/.claude/projects 5b1f | codex exec "Finish this work."
"""
_ANY_ROUTE = "any/any"  # With --max-bytes, no window is looked up.


def main(argv: Sequence[str] | None = None) -> int:
    was_collecting = gc.isenabled()
    gc.disable()  # A large session is millions of objects, none in a cycle.
    try:
        try:
            arguments = _arguments(argv)
            (_list if arguments.command == "sessions" else _size)(arguments)
        finally:
            sys.stdout.flush()  # Here, so that a failure is ours to report, also after --help.
    except RoutefitError as error:
        print(f"routefit: {report.printable(str(error))}", file=sys.stderr)
        return 2
    except MemoryError:
        print("routefit: there is not enough memory to read this input", file=sys.stderr)
        return 2
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again at exit.
        if not isinstance(error, BrokenPipeError):
            print(f"routefit: the output could not be written: {error.strerror}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        if was_collecting:
            gc.enable()
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message} (see {self.prog} --help)")


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="routefit",
        description="Size references and check a fallback chain, with no key or network.",
        epilog=_HAND_OVER,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"routefit {version('routefit')}")
    commands = parser.add_subparsers(dest="command", required=True)
    plan = commands.add_parser("plan", help="show each route's window, verdict and reference budget")
    reference = commands.add_parser(
        "reference",
        help="print the block that one route would get",
        epilog=_HAND_OVER,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    sessions = commands.add_parser("sessions", help="list the sessions in a folder, and the mention that cites each")
    sessions.add_argument("folder", metavar="FOLDER", help="such as ~/.claude/projects, ~/.codex or ~/.dsh/sessions")
    sessions.add_argument(
        "names", metavar="WORDS", nargs="*", default=[], help="each must be in the id, title or workspace"
    )
    plan.add_argument("--route", action="append", required=True, help=f"{_ROUTE_HELP}; repeat it for a chain")
    plan.add_argument(
        "--reading", action="append", default=[], help="ROUTE=TOKENS, or ROUTE=@FILE with a saved response or error"
    )
    plan.add_argument("--json", action="store_true", help="print JSON")
    reference.add_argument("--route", action="append", help=f"{_ROUTE_HELP}; not needed with --max-bytes")
    for command, count in ((plan, "*"), (reference, "+")):
        command.add_argument(
            "--fraction",
            type=float,
            default=float(BudgetPolicy().fraction),
            help="each session's share of the window (default %(default)s)",
        )
        command.add_argument("--max-bytes", help="an exact budget for each session")
        command.add_argument(
            "--catalog", metavar="FILE", help="a models.dev api.json, asked before the built-in catalog"
        )
        command.add_argument("names", metavar="SESSION", nargs=count, help=_SESSION_HELP)
    parser.set_defaults(reading=[])

    arguments, rest = parser.parse_known_args(argv)
    if unknown := [word for word in rest if word.startswith("-") and word != "-"]:
        parser.error(f"unknown option {unknown[0]}")
    arguments.names += rest  # argparse takes only one run of names between the options.
    return arguments


def _list(arguments: argparse.Namespace) -> None:
    words = " ".join(arguments.names)
    if not (listed := value_of(list_sessions(arguments.folder, words))):
        matching = f" that match {quoted(words)}" if words else ""
        print(f"routefit: {arguments.folder!r} has no sessions{matching}", file=sys.stderr)
    report.print_sessions(listed)


def _size(arguments: argparse.Namespace) -> None:
    max_bytes = None if arguments.max_bytes is None else _number(arguments.max_bytes, "--max-bytes", 1)
    policy = BudgetPolicy(fraction=arguments.fraction, max_bytes=max_bytes)
    if not arguments.route and max_bytes is None:
        raise BadInput("give --route, or --max-bytes (see routefit reference --help)")
    chain = _chain(arguments.route or [_ANY_ROUTE])
    is_block = arguments.command == "reference"
    if is_block and len(chain) > 1:
        raise BadInput("reference takes one --route")
    observed = _readings(arguments.reading, chain)
    declared = {route: capacity for route, capacity in chain.items() if capacity}
    needs_windows = policy.needs_capacity or not is_block
    services = (*services_from(declared), *catalogs_from(arguments.catalog or True)) if needs_windows else ()
    sessions = _sessions(arguments.names)
    overviews = [
        value_of(overview(route, run(look_up(services, route)), observed.get(route), sessions, policy, capped=is_block))
        for route in chain
    ]
    if is_block:
        report.print_reference(overviews[0])
    else:
        (report.print_json if arguments.json else report.print_plan)(overviews)


def _number(text: str, what: str, minimum: int) -> int:
    if not re.fullmatch(r"[0-9](?:_?[0-9]){0,15}", text) or not minimum <= int(text) <= MAX_COUNT:
        raise BadInput(f"{what} must be a whole number of at least {minimum}, not {quoted(text)}")
    return int(text)


def _route(text: str) -> Route:
    provider, _, model = text.partition("/")
    if not provider or not model:
        raise BadInput(f"a route is PROVIDER/MODEL, not {quoted(text)}")
    return Route(provider, model)


def _chain(specs: Sequence[str]) -> dict[Route, Capacity | None]:
    chain: dict[Route, Capacity | None] = {}
    for spec in specs:
        name, declared, window = spec.partition("=")
        if (route := _route(name)) in chain:
            raise BadInput(f"{route} is in the chain twice")
        chain[route] = Capacity(_number(window, f"the window of {route}", 1)) if declared else None
    return chain


def _readings(specs: Sequence[str], chain: dict[Route, Capacity | None]) -> dict[Route, Observed]:
    observed: dict[Route, Observed] = {}
    for spec in specs:
        name, _, value = spec.partition("=")
        if not value:
            raise BadInput(f"a reading is ROUTE=TOKENS or ROUTE=@FILE, not {quoted(spec)}")
        if (route := _route(name)) not in chain:
            raise BadInput(f"{route} has a reading, but is not in the chain")
        if route in observed:
            raise BadInput(f"{route} has two readings")
        observed[route] = _observed(route, value)
    return observed


def _observed(route: Route, value: str) -> Observed:
    if value.startswith("@"):
        return read_file(Path(value[1:]), lambda content: parse_body(content).bind(partial(read_saved, route)))
    return Reading(route, _number(value, f"the reading of {route}", 0))


def _sessions(names: Sequence[str]) -> Sequence[Session]:
    if names and names[0] != "-" and os.path.isdir(os.path.expanduser(names[0])):
        folder, *ids = names
        if not ids:
            raise BadInput(f"{folder!r} is a folder: put a session's id after it (see routefit sessions)")
        mentions = [Mention(session_id) for session_id in dict.fromkeys(_id_in(folder, name) for name in ids)]
        return [value_of(read) for read in run(read_each(folder, mentions))]
    if names and find_mentions(names[0]):
        raise BadInput("put the session's folder before its mention, as for routefit sessions")
    by_id: dict[str, str] = {}
    for name in names:
        session_id = "stdin" if name == "-" else without_ending(Path(name).name) or Path(name).stem
        if os.path.realpath(first := by_id.setdefault(session_id, name)) != os.path.realpath(name):
            raise BadInput(f"{first!r} and {name!r} would both be session {quoted(session_id)}")
    return [_from_file(session_id, name) for session_id, name in by_id.items()]


def _id_in(folder: str, name: str) -> str:
    mentions = find_mentions(name)
    return mentions[0].session_id if mentions else full_id(folder, name)


def _from_file(session_id: str, name: str) -> Session:
    parse = partial(read_session_bytes, session_id)
    if name != "-":
        return read_file(Path(name), parse)
    if sys.stdin is None:
        raise BadInput("standard input is closed")
    with naming("standard input"):
        return value_of(parse(read_stream(cast(BufferedReader, sys.stdin.buffer))))
