"""A loopback provider that speaks Chat Completions, Responses and Messages, for the real SDKs to call."""

import json
import threading
from collections import defaultdict, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import openai

from routefit_core import Route

# A model's window in tokens, and its characters per token.
MODELS = {"small": (1_000, 4), "medium": (30_000, 4), "large": (500_000, 2)}
SMALL, MEDIUM, LARGE = (Route("test", name) for name in MODELS)


def user(text):
    return {"role": "user", "content": text}


def assistant(text="ok"):
    return {"role": "assistant", "content": text}


def characters(value):
    if isinstance(value, dict):
        return sum(characters(held) for name, held in value.items() if name not in ("role", "type"))
    return sum(map(characters, value)) if isinstance(value, list) else len(value) if isinstance(value, str) else 0


class Provider:
    """Says "ok", or calls the first tool when the user's last words are "use the tool"."""

    def __init__(self, models=MODELS):
        self.models = dict(models)
        self.requests = []
        self.cutting = set()  # Models that drop old messages, as Ollama does.
        self.arguments = {}  # Those of the next tool call.
        self.pages = {}
        self.gets = []
        self._calls = []
        self._scripted = defaultdict(deque)
        provider = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                provider.gets.append(self.path)
                page = provider.pages.get(self.path, 404)
                self.reply(*((page, {"error": "no"}) if isinstance(page, int) else (200, page)))

            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["content-length"])))
                self.reply(*provider._answer(self.path, request))

            def reply(self, status, body):
                if isinstance(body, list):
                    body = ("text/event-stream", "".join(map(_event, body)))
                kind, text = body if isinstance(body, tuple) else ("application/json", json.dumps(body))
                data = text.encode()
                self.send_response(status)
                self.send_header("content-type", kind)
                self.send_header("content-length", str(len(data)))
                self.end_headers()
                self.wfile.write(data)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.root = f"http://127.0.0.1:{self._server.server_port}"
        self.url = f"{self.root}/v1"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def openai(self, kind=openai.OpenAI):
        return kind(base_url=self.url, api_key="unused", max_retries=0)

    def anthropic(self, kind=anthropic.Anthropic):
        return kind(base_url=self.root, api_key="unused", max_retries=0)

    def script(self, model, status, body):
        """Give this answer to the model's next call. A list is a stream, and a pair is a content type and text."""
        self._scripted[model].append((status, body))

    def calls(self):
        """The calls since the last look, such as 'small:400 large'."""
        calls, self._calls = self._calls, []
        return " ".join(calls)

    def _answer(self, path, request):
        self.requests.append(request)
        model = request["model"]
        status, body = self._scripted[model].popleft() if self._scripted[model] else self._serve(path, request)
        self._calls.append(model if status == 200 else f"{model}:{status}")
        return status, body

    def _serve(self, path, request):
        window, width = self.models[request["model"]]
        messages = request.get("messages") or request["input"]
        tokens = characters(messages) // width + 1
        while request["model"] in self.cutting and tokens > window and len(messages) > 1:
            messages = messages[1:]
            tokens = characters(messages) // width + 1
        output = request.get("max_tokens") or request.get("max_completion_tokens") or 0
        if tokens <= window < tokens + output and output > 99:
            return 400, {"error": {"message": f"input and output exceed context limit: {tokens} + {output} > {window}"}}
        if tokens > window:
            message = f"prompt is too long: {tokens} tokens > {window} maximum"
            return 400, {"type": "error", "error": {"type": "invalid_request_error", "message": message}}
        api = _messages if "/messages" in path else _responses if "/responses" in path else _chat
        return 200, api(request | {"arguments": json.dumps(self.arguments)}, tokens)


def _event(event):
    return (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"


def chunk(delta=None, finish=None, **more):
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
    return {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": choices, **more}


def _chat(request, tokens):
    usage = {"prompt_tokens": tokens, "completion_tokens": 1, "total_tokens": tokens + 1}
    message, finish = assistant(), "stop"
    if "ummar" in str(request["messages"][-1]["content"])[-400:]:
        message = assistant("<summary>SUMMARY</summary>")
    if request.get("tools") and str(request["messages"][-1]["content"]).endswith("use the tool"):
        function = {"name": request["tools"][0]["function"]["name"], "arguments": request["arguments"]}
        call = {"index": 0, "id": f"call{len(request['messages'])}", "type": "function", "function": function}
        message, finish = {"role": "assistant", "content": None, "tool_calls": [call]}, "tool_calls"
    named = {"id": f"c{tokens}", "model": request["model"]}
    if not request.get("stream"):
        choice = {"index": 0, "finish_reason": finish, "message": message}
        return {**named, "object": "chat.completion", "created": 1, "choices": [choice], "usage": usage}
    events = [chunk(assistant(""), **named), chunk(message, **named), chunk({}, finish, **named)]
    return events + [chunk(usage=usage, **named)] * bool(request.get("stream_options", {}).get("include_usage"))


def _responses(request, tokens):
    text = {"type": "output_text", "text": "ok", "annotations": []}
    item = {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": [text]}
    usage = {"input_tokens": tokens, "input_tokens_details": {"cached_tokens": tokens - 1}, "output_tokens": 1}
    response = {"id": "r", "object": "response", "model": request["model"], "output": [item], "usage": usage}
    events = [
        {"type": "response.created", "response": response | {"output": [], "usage": None}},
        {"type": "response.output_text.delta", "delta": "ok"},
        {"type": "response.completed", "response": response},
    ]
    return events if request.get("stream") else response


def _messages(request, tokens):
    usage = {"input_tokens": 1, "cache_read_input_tokens": tokens - 1, "output_tokens": 1}
    message = {"id": "m", "type": "message", "role": "assistant", "model": request["model"], "usage": usage}
    if not request.get("stream"):
        return message | {"content": [{"type": "text", "text": "ok"}], "stop_reason": "end_turn"}
    return [
        {"type": "message_start", "message": message | {"content": []}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "ok"}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 1}},
        {"type": "message_stop"},
    ]
