"""A loopback provider that speaks Chat Completions, Responses and Messages, for the real SDKs to call."""

import json
import sys
import threading
import time
from collections import defaultdict, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from traceback import print_exc

import anthropic
import openai

from routefit_core import Route
from tests.support.rules import blocks, faults_in, reasoning_comes_back, signature

# A model's window in tokens, and its characters per token.
MODELS = {"small": (1_000, 4), "medium": (30_000, 4), "large": (500_000, 2)}
SMALL, MEDIUM, LARGE = (Route("test", name) for name in MODELS)
# Long enough to pass for the summary of any history, and short enough for that of the least piece.
SUMMARY = f"<summary>SUMMARY{' of what was said.' * 22}</summary>"


def user(text):
    return {"role": "user", "content": text}


def assistant(text="ok"):
    return {"role": "assistant", "content": text}


def characters(value):
    if isinstance(value, dict):
        return sum(characters(held) for name, held in value.items() if name not in ("role", "type"))
    return sum(map(characters, value)) if isinstance(value, list) else len(value) if isinstance(value, str) else 0


class Provider:
    """Says "ok", writes a summary when asked, or calls the first tool when the user's last words are "use the tool".

    A request that breaks its API's rules gets a 400, and fails the test when the provider is closed.
    """

    def __init__(self, models=MODELS):
        self.models = dict(models)
        self.requests = []
        self.cutting = set()  # Models that drop old messages, as Ollama does.
        self.demands = {}  # The rules that a model has besides its API's.
        self.faults = []
        self.arguments = {}  # Those of the next tool call.
        self.on_request = lambda request: None
        self.pages = {}
        self.gets = []
        self.headers = []  # Those of each POST.
        self._calls = []
        self._scripted = defaultdict(deque)
        provider = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                provider.gets.append(self.path)
                page = provider.pages.get(self.path, 404)
                self.reply(*((page, {"error": "no"}) if isinstance(page, int) else (200, page)))

            def do_POST(self):
                provider.headers.append(self.headers)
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
        self._server.handle_error = lambda *_: None if isinstance(sys.exception(), ConnectionError) else print_exc()
        self.root = f"http://127.0.0.1:{self._server.server_port}"
        self.url = f"{self.root}/v1"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        assert not self.faults, f"a real provider would have refused: {self.faults}"

    def openai(self, kind=openai.OpenAI):
        return kind(base_url=self.url, api_key="unused", max_retries=0)

    def anthropic(self, kind=anthropic.Anthropic):
        return kind(base_url=self.root, api_key="unused", max_retries=0)

    def script(self, model, status, body):
        """Give this answer to the model's next call. A list is a stream, and a pair is a content type and text."""
        self._scripted[model].append((status, body))

    def script_call(self, model, function):
        """Have the model's next answer be this Chat Completions tool call."""
        message = assistant(None) | {"tool_calls": [{"id": "scripted", "type": "function", "function": function}]}
        choice = {"index": 0, "finish_reason": "tool_calls", "message": message}
        self.script(model, 200, chunk() | {"object": "chat.completion", "choices": [choice]})

    def calls(self):
        """The calls since the last look, such as 'small:400 large'."""
        calls, self._calls = self._calls, []
        return " ".join(calls)

    def _answer(self, path, request):
        self.requests.append(request)
        if self.on_request(request):
            time.sleep(0.1)  # The hook has had the client hang up.
        model = request["model"]
        api = "messages" if "/messages" in path else "responses" if "/responses" in path else "chat"
        if faults := faults_in(api, request, self.demands.get(model, ())):
            self.faults += faults
            status, body = 400, _invalid(faults[0])
        else:
            status, body = self._scripted[model].popleft() if self._scripted[model] else self._serve(api, request)
        self._calls.append(model if status == 200 else f"{model}:{status}")
        return status, body

    def _serve(self, api, request):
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
            return 400, _invalid(f"prompt is too long: {tokens} tokens > {window} maximum")
        reasons = reasoning_comes_back in self.demands.get(request["model"], ())
        answer = {"chat": _chat, "responses": _responses, "messages": _messages}[api]
        return 200, answer(request | {"arguments": json.dumps(self.arguments), "reasons": reasons}, tokens)


def _invalid(message):
    return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}


def _last_words(request):
    messages = request.get("messages") or request["input"]
    last = user(messages) if isinstance(messages, str) else messages[-1]
    return "".join(str(block.get("text") or block.get("content") or "") for block in blocks(last))


def asks_for_summary(request):
    return "ummar" in _last_words(request)[-400:].rpartition("</earlier-conversation>")[2]


def _text(request):
    return SUMMARY if asks_for_summary(request) else "ok"


def _calls_a_tool(request):
    return request.get("tools") and _last_words(request).endswith("use the tool")


def _event(event):
    return (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"


def chunk(delta=None, finish=None, **more):
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
    return {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": choices, **more}


def _chat(request, tokens):
    usage = {"prompt_tokens": tokens, "completion_tokens": 1, "total_tokens": tokens + 1}
    message, finish = assistant(_text(request)), "stop"
    if _calls_a_tool(request):
        function = {"name": request["tools"][0]["function"]["name"], "arguments": request["arguments"]}
        call = {"index": 0, "id": f"call{len(request['messages'])}", "type": "function", "function": function}
        message, finish = {"role": "assistant", "content": None, "tool_calls": [call]}, "tool_calls"
    message |= {"reasoning_content": "Hm."} if request["reasons"] else {}
    named = {"id": f"c{tokens}", "model": request["model"]}
    if not request.get("stream"):
        choice = {"index": 0, "finish_reason": finish, "message": message}
        return {**named, "object": "chat.completion", "created": 1, "choices": [choice], "usage": usage}
    events = [chunk(assistant(""), **named), chunk(message, **named), chunk({}, finish, **named)]
    return events + [chunk(usage=usage, **named)] * bool(request.get("stream_options", {}).get("include_usage"))


def _responses(request, tokens):
    text = {"type": "output_text", "text": _text(request), "annotations": []}
    item = {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": [text]}
    usage = {"input_tokens": tokens, "input_tokens_details": {"cached_tokens": tokens - 1}, "output_tokens": 1}
    response = {"id": f"r{tokens}", "object": "response", "model": request["model"], "output": [item], "usage": usage}
    response |= {"created_at": 1, "status": "completed"}
    events = [
        {"type": "response.created", "response": response | {"output": [], "usage": None, "status": "in_progress"}},
        {"type": "response.output_text.delta", "delta": text["text"]},
        {"type": "response.completed", "response": response},
    ]
    return events if request.get("stream") else response


def _messages(request, tokens):
    usage = {"input_tokens": 1, "cache_read_input_tokens": tokens - 1, "output_tokens": 1}
    message = {"id": "m", "type": "message", "role": "assistant", "model": request["model"], "usage": usage}
    content, stop = [{"type": "text", "text": _text(request)}], "end_turn"
    if _calls_a_tool(request):
        call = {"type": "tool_use", "id": f"call{len(request['messages'])}", "name": request["tools"][0]["name"]}
        content, stop = [call | {"input": json.loads(request["arguments"])}], "tool_use"
    if (request.get("thinking") or {}).get("type") in ("enabled", "adaptive"):
        content.insert(0, {"type": "thinking", "thinking": "Hm.", "signature": signature(request, request["messages"])})
    if not request.get("stream"):
        return message | {"content": content, "stop_reason": stop}
    return [
        {"type": "message_start", "message": message | {"content": []}},
        *(event | {"index": index} for index, block in enumerate(content) for event in _block_events(block)),
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 1}},
        {"type": "message_stop"},
    ]


def _block_events(block):
    if block["type"] == "tool_use":
        empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    else:
        empty = dict.fromkeys([name for name in block if name != "type"], "")
        deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty]
    return [
        {"type": "content_block_start", "content_block": block | empty},
        *({"type": "content_block_delta", "delta": delta} for delta in deltas),
        {"type": "content_block_stop"},
    ]
