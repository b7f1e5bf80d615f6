"""A proxy that notes each call, so that no library is taken at its word."""

import json
import threading
import urllib.error
import urllib.request
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer

from attrs import frozen

from tests.benchmarks.wire import record, text_of
from tests.support.llama import Ollama

SUMMARY = "The user wrote about stale caches and worker logs. " * 9


@frozen
class Call:
    """`id` is also the id of the response, which tells whose answer a library returned."""

    id: str
    messages: list
    status: int
    prompt_tokens: int
    cached_tokens: int


class Proxy:
    """The tiny models say only "ok", so a request that does not end with `said` gets a summary put in its answer."""

    def __init__(self, server):
        self.model, self.window, self.root = server.model, server.window, server.root
        self.is_ollama = isinstance(server, Ollama)
        self.calls, self.is_down, self.said = [], False, ""
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.answer(*fetch(proxy.root + self.path))

            def do_POST(self):
                self.answer(*proxy.forward(self.path, self.rfile.read(int(self.headers["content-length"]))))

            def answer(self, status, reply):
                self.send_response(status)
                self.send_header("content-type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

            def log_message(self, *_):
                pass

        self._server = HTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def forward(self, path, body):
        status, reply = (503, {"error": {"message": "Unavailable."}}) if self.is_down else fetch(self.root + path, body)
        request = json.loads(body)
        if request.get("_debug_render_only"):  # Ollama evaluates nothing for a probe, so it is no call.
            return status, reply
        if status == 200 and not (last := text_of(request["messages"][-1])).endswith(self.said):
            reply["choices"][0]["message"]["content"] = record(SUMMARY, last)
        usage, call_id = reply.get("usage", {}), uuid.uuid4().hex
        cached_tokens = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
        self.calls.append(Call(call_id, request["messages"], status, usage.get("prompt_tokens", 0), cached_tokens))
        return status, reply | {"id": call_id} if status == 200 else reply

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


def fetch(url, body=None):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, body, {"content-type": "application/json"})) as reply:
            return reply.status, json.load(reply)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)
