"""A long coding conversation, and a loopback server that plays the model's part in it and keeps the bill."""

import json
import re
import threading
from collections import Counter, deque
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer
from random import Random

import tiktoken
from attrs import frozen

from tests.benchmarks.stdlib import excerpt, modules, paragraphs
from tests.benchmarks.wire import record, text_of
from tests.support.provider import assistant

TURNS, WINDOW = 80, 128_000
UNCACHED, CACHED, OUTPUT = 1, 0.1, 5
SYSTEM = "You maintain a Python code base. Its rules follow.\n\n" + "\n\n".join(paragraphs()[:25])
SUMMARY = "The assistant read several modules and explained them to the user. " * 125


@frozen
class Step:
    """What the model says, and the tool that it calls. To say it, it must see the function that it `needs`."""

    text: str
    call: tuple | None = None
    needs: str | None = None


def read(path: str, start: int, count: int) -> str:
    """Read some lines of a file."""
    return "\n".join(modules()[path][start - 1 : start - 1 + count])


def conversation():
    """Each turn's message and steps, and the functions with telling names that the tool showed."""
    pick, turns, names = Random(0), [], []
    for number in range(TURNS):
        path = pick.choice(list(modules()))
        said = (
            f"Task {number}: "
            + pick.choices(
                [
                    f"look through {path} and tell me what could be simpler.",
                    f"check {path} against this rule. {pick.choice(paragraphs())}",
                    f"why does {path} do this?\n{excerpt(pick, path, 40)[1]}",
                ],
                weights=[5, 4, 1],
            )[0]
        )
        steps = []
        for _ in range(pick.randint(1, 6)):
            needs = pick.choice(names) if names and pick.random() < 0.1 else None
            count = pick.randint(30, 250)
            given = {"path": path, "start": excerpt(pick, path, count)[0], "count": count}
            steps.append(Step(f"This may bear on `{needs}`." if needs else "I will read on.", ("read", given), needs))
            names += [name for name in re.findall(r"def (_?[a-z]+_\w{6,})\(", read(**given)) if name not in names]
        turns.append((said, [*steps, Step(pick.choice(paragraphs()))]))
    return turns, names


def defines(name, texts):
    """With `def`, so that an echo of a query does not count."""
    return any(f"def {name}(" in text for text in texts)


def shows(name, texts):
    """Whether they hold a whole line of code that has the name. Punctuation is ignored, as a tool may escape it."""
    lines = {line for module in modules().values() for line in module if name in line}
    found, *wanted = (re.sub(r"\W", "", text) for text in ("".join(texts), *lines))
    return any(line in found for line in wanted if line != name)


@cache
def tokens(text):
    return len(tiktoken.get_encoding("cl100k_base").encode_ordinary(text))


def flat(message):
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    shown = (f"{call['name']}({json.loads(call['arguments'])})" for call in calls)
    return "\n".join([message["role"], text_of(message), *shown])


class Model:
    """It answers with the `steps` in order. `search` makes a call of the library's own search tool from a word."""

    def __init__(self):
        self.steps, self.said, self.search = deque(), "", None
        self.prompt, self.bill, self._prefixes = [], Counter(), set()
        model = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                reply = model.answer(json.loads(self.rfile.read(int(self.headers["content-length"]))))
                self.send_response(200)
                self.send_header("content-type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

            def log_message(self, *_):
                pass

        self._server = HTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def answer(self, request):
        self.bill["calls"] += 1
        prompt = [json.dumps(request.get("tools", [])), *map(flat, request["messages"])]
        step = self._next_step(request["messages"][-1], prompt)
        message = assistant(step.text)
        if step.call:
            function = {"name": step.call[0], "arguments": json.dumps(step.call[1])}
            message["tool_calls"] = [{"id": f"call{self.bill['calls']}", "type": "function", "function": function}]
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if step.call else "stop"}
        named = {"id": f"answer{self.bill['calls']}", "object": "chat.completion", "created": 1, "model": "coder"}
        return named | {"choices": [choice], "usage": self._charge(prompt, tokens(flat(message)))}

    def _next_step(self, last, prompt):
        if last["role"] == "user" and "summar" in text_of(last).replace(self.said, "").lower():
            self.bill["summaries"] += 1
            return Step(record(SUMMARY, text_of(last)))
        self.prompt, step = prompt, self.steps.popleft()
        if step.needs and not defines(step.needs, prompt):
            self.bill["searches"] += 1
            self.steps.appendleft(Step(step.text, step.call))
            return Step("I will look that up.", self.search(step.needs))
        return step

    def _charge(self, prompt, output):
        """The cache holds every run of whole messages that has ever begun a prompt."""
        prefix, cached, size = None, 0, sum(map(tokens, prompt))
        for text in prompt:
            prefix = hash((prefix, text))
            cached += tokens(text) * (prefix in self._prefixes)
            self._prefixes.add(prefix)
        self.bill["cost"] += UNCACHED * (size - cached) + CACHED * cached + OUTPUT * output
        self.bill["largest"] = max(self.bill["largest"], size)
        usage = {"prompt_tokens": size, "completion_tokens": output, "total_tokens": size + output}
        return usage | {"prompt_tokens_details": {"cached_tokens": cached}}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
