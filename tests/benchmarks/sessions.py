"""Large saved sessions: reading one, listing many, and citing one under async."""

import asyncio
import json
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from routefit import Router, list_sessions
from routefit_core import Route
from tests.benchmarks.logs import claude_code, codex, write_log
from tests.benchmarks.timing import median_ms, medians, table
from tests.support.provider import user
from tests.support.texts import chat

MB = 1_000_000
FORMATS = {"Claude Code": claude_code, "Codex": codex}
MEASURE = """
import json, pathlib, sys, time, routefit, routefit_core
status = lambda name: int(pathlib.Path("/proc/self/status").read_text().split(name)[1].split()[0]) / 1024
path, route = pathlib.Path(sys.argv[1]), routefit_core.Route("local", "small")
before, start = status("VmRSS:"), time.process_time()
{}
print((time.process_time() - start) * 1e3, status("VmHWM:") - before)
"""
READERS = {
    "`json.loads`, keeping the rows": "rows = [json.loads(line) for line in path.open('rb')]",
    "`json.loads`, dropping each row": "for line in path.open('rb'): json.loads(line)",
    "routefit": "routefit.ReferencePreparer(path.parent, catalog=False).prepare(route, [path.stem]).unwrap()",
}


def ms_and_mib(code, path):
    return [*map(float, subprocess.check_output([sys.executable, "-c", MEASURE.format(code), path]).split())]


def reading(folder):
    for name, rows in FORMATS.items():
        path = write_log(folder / "log.jsonl", rows(), 50 * MB)
        figures = medians(*(partial(ms_and_mib, code, path) for code in READERS.values()), rounds=5)
        yield from ((name, reader, *found) for reader, found in zip(READERS, figures, strict=True))


def listing(folder):
    paths = []
    for name, rows in FORMATS.items():
        first = write_log(folder / f"{name}.jsonl", rows(), MB)
        paths += [first, *(shutil.copy(first, first.with_stem(f"{name} {number}")) for number in range(999))]

    def parse(_):
        for path in paths:
            with path.open("rb") as file:
                for line in file:
                    json.loads(line)

    assert sum(bool(one.title) for one in list_sessions(folder).unwrap()) == len(paths)
    parsing, ours = median_ms(parse, lambda _: list_sessions(folder).unwrap(), rounds=3)
    yield parsing, ours, parsing / ours


async def send_ms(sessions):
    """The whole send, and the longest that a task which sleeps for 1 ms at a time was kept waiting."""
    talk = Router({Route("local", "small"): lambda *_: "ok"}, catalog=False).conversation(sessions=sessions)
    sending = asyncio.create_task(talk.asend({"messages": [user("Well?")]}, cite=["big"]))
    start, longest = time.perf_counter(), 0
    while not sending.done():
        before = time.perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - before)
    assert sending.result().unwrap().references
    return (time.perf_counter() - start) * 1e3, longest * 1e3


def citing(folder):
    def row(name, sessions):
        ((whole, longest),) = medians(lambda: asyncio.run(send_ms(sessions)), rounds=3)
        return name, whole, longest, f"{longest / whole:.0%}"

    for name, rows in FORMATS.items():
        path = write_log(folder / "big.jsonl", rows(), 200 * MB)
        yield row(f"A {name} log", folder)
    messages = chat("english", 1_000, 1_000) * 193
    yield row("A JSON Lines file of messages", write_log(path, iter(messages * 2), 200 * MB).parent)
    path.rename(folder / "big.json").write_text(json.dumps(messages))
    yield row("A file with one JSON array of messages", folder)
    yield row("A list of messages in memory", {"big": messages})


def main():
    for title, header, rows in (
        ("Reading a 50 MB log", ["Log", "Reader", "ms", "Peak MiB"], reading),
        ("Listing 2,000 logs of 1 MB", ["Parsing, ms", "Listing, ms", "Times faster"], listing),
        ("Citing 200 MB under async", ["Source", "The send, ms", "Longest block, ms", "Share"], citing),
    ):
        with tempfile.TemporaryDirectory() as folder:
            table(title, header, rows(Path(folder)))
