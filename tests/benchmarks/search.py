"""Does one search of a long history show the line that was asked for? BM25 gets as many bytes to show it in."""

import re
import sqlite3
from random import Random

from routefit import Router
from routefit_core import Route
from tests.benchmarks.replay import conversation, read
from tests.benchmarks.timing import table
from tests.support.provider import assistant, user

QUERIES = 100  # Of each kind
PAGE_BYTES = 2_100  # What routefit's page has for its lines, without the frame
LABEL_BYTES = 30  # What it spends on each line's number, role and offset
WORD = re.compile(r"[A-Za-z]{4,}")


def history_of(turns):
    messages = []
    for said, steps in turns:
        messages.append(user(said))
        for step in steps:
            messages.append(assistant(step.text))
            if step.call:
                messages.append({"role": "tool", "tool_call_id": "read", "content": read(**step.call[1])})
    return messages


def lines_in(messages, *roles):
    """Each distinct line, or sentence of a line."""
    texts = (message["content"] for message in messages if message["role"] in roles)
    return list(dict.fromkeys(line.strip() for text in texts for line in re.split(r"\n|(?<=\.) (?=[A-Z])", text)))


def queries(messages, names):
    """For each kind, pairs of a query and the text that a page must show."""
    pick = Random(1)

    def from_memory(lines, count):
        wordy = [line for line in lines if len(set(WORD.findall(line))) >= 5 and len(line) < 300]
        for line in pick.sample(wordy, QUERIES):
            yield " ".join(pick.sample(sorted(set(WORD.findall(line))), count)), line

    asked = pick.sample(names, QUERIES)
    return {
        "A function's name": [(name, f"def {name}(") for name in asked],
        "Where a function is defined": [(f"where is {name} defined", f"def {name}(") for name in asked],
        "Three words of a tool's line": list(from_memory(lines_in(messages, "tool"), 3)),
        "Two words of a tool's line": list(from_memory(lines_in(messages, "tool"), 2)),
        "Two words of a spoken sentence": list(from_memory(lines_in(messages, "user", "assistant"), 2)),
    }


def bm25_over(lines):
    """SQLite's full-text search, with English stems."""
    database = sqlite3.connect(":memory:")
    database.execute("CREATE VIRTUAL TABLE lines USING fts5(line, tokenize=porter)")
    database.executemany("INSERT INTO lines VALUES (?)", [[line] for line in lines])

    def search(query):
        any_term = " OR ".join(f'"{term}"' for term in query.split() if term not in ("where", "is"))
        page, left_bytes = [], PAGE_BYTES
        for (line,) in database.execute("SELECT line FROM lines(?) ORDER BY rank", [any_term]):
            left_bytes -= LABEL_BYTES + len(line.encode())
            if left_bytes < 0:
                break
            page.append(line)
        return "\n".join(page)

    return search


def main():
    turns, names = conversation()
    messages = history_of(turns)
    chat = Router({Route("local", "m"): lambda *_: "ok"}).conversation()
    searches = {
        "routefit": lambda query: chat.run_session_tool({"messages": messages}, {"query": query}),
        "BM25": bm25_over(lines_in(messages, "user", "assistant", "tool")),
    }
    rows = (
        (kind, *(sum(wanted not in search(query) for query, wanted in asked) for search in searches.values()))
        for kind, asked in queries(messages, names).items()
    )
    table(f"Misses in {QUERIES} searches of each kind", ["Query", *searches], rows)
