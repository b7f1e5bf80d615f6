"""Speed beside LiteLLM and the npm peer."""

import asyncio
import json
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from openai.types.chat import ChatCompletion, ChatCompletionMessage

from routefit import Router
from routefit_core import Capacity, Route, fit_session, read_session
from tests.benchmarks.timing import median_ms, table
from tests.support.llama import CACHE
from tests.support.provider import assistant, chunk, user
from tests.support.texts import chat, text

NPM_PEER = "@deepseek-ai/dsh-session-reference@0.1.0-rc.8"
MODELS = ["hosted_vllm/small", "openai/gpt-4o", "anthropic/claude-sonnet-4-5"]
ROUNDS = 15
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 40_000, "detail": "low"}}


def history(shape, count):
    """About 250 tokens a message."""
    messages = chat("chinese" if shape == "Chinese" else "english", count, 1_000)
    for at, message in enumerate(messages):
        said, is_user = message["content"], message["role"] == "user"
        if shape == "tool calls" and 0 < at < count - 1:
            call = {
                "id": f"c{at}",
                "type": "function",
                "function": {"name": "run", "arguments": json.dumps({"a": said})},
            }
            messages[at] = (
                {"role": "tool", "tool_call_id": f"c{at - 1}", "content": said}
                if is_user
                else assistant(None) | {"tool_calls": [call]}
            )
        elif shape in ("content blocks", "images"):
            message["content"] = [{"type": "text", "text": said}, *[IMAGE] * (shape == "images" and at % 20 == 0)]
        elif shape == "SDK objects" and not is_user:
            messages[at] = ChatCompletionMessage(role="assistant", content=said)
    return messages


def step_ms(messages, way):
    """A whole step around an instant sender, on a conversation that grows by a turn each round."""
    response = ChatCompletion.construct(choices=[{"message": assistant()}], usage={"prompt_tokens": 9})
    events = [chunk(assistant("")), chunk(assistant()), chunk(usage={"prompt_tokens": 9})]
    routes = [Route(*name.split("/")) for name in MODELS]
    senders = dict.fromkeys(routes, lambda _, request: iter(events) if request.get("stream") else response)
    talk = Router(senders, capacity=dict.fromkeys(routes, Capacity(4_000_000))).conversation()
    requests = [{"messages": turn} for turn in turns(messages)]

    def finish(coroutine):  # Nothing in it waits, so it ends at its first step.
        try:
            coroutine.send(None)
        except StopIteration as stop:
            return stop.value

    call = {
        "send": lambda n: talk.send(requests[n]).unwrap(),
        "asend": lambda n: finish(talk.asend(requests[n])).unwrap(),
        "stream": lambda n: list(talk.stream(requests[n]).unwrap()),
    }[way]

    async def in_a_task():
        return median_ms(call, rounds=ROUNDS)[0]

    return asyncio.run(in_a_task())


def turns(messages):
    return [messages + [assistant(), user("Go on.")] * number for number in range(ROUNDS)]


def routing():
    import litellm

    litellm.disable_hf_tokenizer_download = True
    limits = {"model_name": "chain", "model_info": {"max_input_tokens": 4_000_000}}
    deployments = [limits | {"litellm_params": {"model": name, "api_key": "unused"}} for name in MODELS]
    peer = litellm.Router(model_list=deployments, enable_pre_call_checks=True)
    cases = [("text", "send", tokens) for tokens in (1_000, 100_000, 1_000_000)]
    cases += [("text", way, 100_000) for way in ("asend", "stream")]
    cases += [
        (shape, "send", 100_000) for shape in ("Chinese", "tool calls", "content blocks", "images", "SDK objects")
    ]
    for shape, way, tokens in cases:
        messages = history(shape, tokens // 250 + 1)
        plain = turns([one if isinstance(one, dict) else one.model_dump(exclude_none=True) for one in messages])
        (theirs,) = median_ms(
            lambda n, plain=plain: peer.get_available_deployment("chain", plain[n], request_kwargs={}), rounds=ROUNDS
        )
        yield f"`{way}`, {tokens:,} tokens of {shape}", theirs, step_ms(messages, way)


def fitting():
    home = CACHE / "npm-peer"
    if not (home / "node_modules").exists():
        subprocess.run(["npm", "install", "--silent", "--ignore-scripts", "--prefix", home, NPM_PEER], check=True)
    driver = shutil.copy(Path(__file__).with_name("npm_peer.mjs"), home)
    for name, messages, max_bytes, rounds in (
        ("20 KB of English that fits", chat("english", 20, 1_000), 65_536, 301),
        ("20 KB of Chinese that fits", chat("chinese", 20, 1_000), 65_536, 301),
        ("500 short messages that fit", chat("english", 500, 60), 65_536, 301),
        ("500 KB of Python that fits", chat("python", 100, 5_000), 800_000, 51),
        ("one 5 MB page of HTML", [user(text("html", 5_000_000))], 800_000, 3),
        ("1,000 Chinese messages", chat("chinese", 1_000, 1_000), 800_000, 3),
        ("1,000 English messages", chat("english", 1_000, 1_000), 65_536, 3),
    ):
        case = json.dumps({"messages": messages, "maxBytes": max_bytes, "rounds": rounds})
        theirs = float(subprocess.check_output(["node", driver], input=case, text=True))
        # Python caches a string's UTF-8, so each round gets new strings.
        fresh = [read_session("s", json.loads(case)).unwrap() for _ in range(rounds)]
        (ours,) = median_ms(lambda n, fresh=fresh, size=max_bytes: fit_session(fresh[n], size).unwrap(), rounds=rounds)
        yield f"fit {name}", theirs, ours


def importing():
    def import_ms(package):
        code = f"import time; t = time.perf_counter(); from {package} import Router; print(time.perf_counter() - t)"
        return statistics.median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)) * 1e3

    yield "import `Router`", import_ms("litellm"), import_ms("routefit")


def main():
    rows = (
        (name, theirs, ours, theirs / ours) for part in (routing, importing, fitting) for name, theirs, ours in part()
    )
    table("Speed beside the peers", ["Work", "Peer, ms", "routefit, ms", "Times faster"], rows)
