"""A whole routing step around an instant sender, beside LiteLLM's pre-call check."""

import asyncio
import json

import litellm
from openai.types.chat import ChatCompletion, ChatCompletionMessage

from routefit import Router
from routefit_core import Capacity, CompactionPolicy, Route
from tests.benchmarks.timing import median_ms, medians, table
from tests.support.provider import SUMMARY, assistant, chunk, user
from tests.support.texts import chat

MODELS = ["hosted_vllm/small", "openai/gpt-4o", "anthropic/claude-sonnet-4-5"]
WINDOW, ROUNDS = 4_000_000, 15
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 40_000, "detail": "low"}}
SHAPES = ["text with a clock", "Chinese", "tool calls", "content blocks", "images", "SDK objects"]
SUMMARISED = "text with a summary in place"
CASES = [
    *(("text", "send", tokens) for tokens in (1_000, 100_000, 1_000_000)),
    (SUMMARISED, "send", 1_000_000),
    *(("text", way, 100_000) for way in ("asend", "stream")),
    *((shape, "send", 100_000) for shape in SHAPES),
]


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


def growing(shape, tokens):
    """A conversation that grows by a turn each round."""
    start = history(shape, tokens // 250 + 1)
    return [
        [{"role": "system", "content": f"It is 09:{number:02}."}] * (shape == "text with a clock")
        + start
        + [assistant(), user("Go on.")] * number
        for number in range(ROUNDS)
    ]


def instant_sender(turns, tokens):
    """Its counts are believable, or routefit would take them for cuts. Its answers are made beforehand."""
    answers = {}
    for messages in turns:
        usage = {"prompt_tokens": tokens + 250 + 5 * len(messages)}
        response = ChatCompletion.construct(choices=[{"message": assistant()}], usage=usage)
        answers[len(messages)] = response, [chunk(assistant("")), chunk(assistant()), chunk(usage=usage)]

    def send(_, request):
        response, events = answers[len(request["messages"])]
        return iter(events) if request.get("stream") else response

    return send


def routefit_step(turns, tokens, way):
    routes = [Route(*name.split("/")) for name in MODELS]
    senders = dict.fromkeys(routes, instant_sender(turns, tokens))
    talk = Router(senders, capacity=dict.fromkeys(routes, Capacity(WINDOW))).conversation()

    def asend(request):
        try:
            talk.asend(request).send(None)
        except StopIteration as stop:  # Nothing in it waits, so it ends at its first step.
            return stop.value.unwrap()

    def stream(request):
        list(opened := talk.stream(request).unwrap())
        return opened.served

    call = {"send": lambda request: talk.send(request).unwrap(), "asend": asend, "stream": stream}[way]

    def step(number):
        served = call({"messages": turns[number]})
        assert not served.attempts and not served.truncated

    return step


def summarised_step(turns):
    """The summary is written beforehand, so each step reads the whole history and sends a short view."""

    def send(_, request):
        tokens = sum(len(message["content"]) // 4 + 5 for message in request["messages"])
        return {"choices": [{"message": assistant(SUMMARY)}], "usage": {"prompt_tokens": tokens}}

    routes, policy = [Route(*name.split("/")) for name in MODELS], CompactionPolicy(at_tokens=100_000)
    router = Router(dict.fromkeys(routes, send), capacity=dict.fromkeys(routes, Capacity(WINDOW)), compact=policy)
    talk = router.conversation()
    talk.send({"messages": turns[0][:-2]}).unwrap()
    assert talk.send({"messages": turns[0]}).unwrap().compaction.messages

    def step(number):
        served = talk.send({"messages": turns[number]}).unwrap()
        assert not served.compaction and not served.truncated and len(served.request["messages"]) < 100

    return step


def litellm_check(turns):
    litellm.disable_hf_tokenizer_download = True
    limits = {"model_name": "chain", "model_info": {"max_input_tokens": WINDOW}}
    deployments = [limits | {"litellm_params": {"model": name, "api_key": "unused"}} for name in MODELS]
    router = litellm.Router(model_list=deployments, enable_pre_call_checks=True)
    plain = [[one if isinstance(one, dict) else one.model_dump(exclude_none=True) for one in turn] for turn in turns]
    return lambda number: router.get_available_deployment("chain", plain[number], request_kwargs={})


async def row(shape, way, tokens):
    turns = growing(shape, tokens)

    def race(in_a_row):
        step = summarised_step(turns) if shape == SUMMARISED else routefit_step(turns, tokens, way)
        return median_ms(litellm_check(turns), step, rounds=ROUNDS, in_a_row=in_a_row)

    (theirs, ours), (theirs_warm, ours_warm) = medians(lambda: race(1), lambda: race(ROUNDS), rounds=3)
    return f"`{way}`, {tokens:,} tokens of {shape}", theirs, ours, theirs / ours, theirs_warm / ours_warm


def main():
    header = ["Step", "LiteLLM, ms", "routefit, ms", "Times faster", f"Times faster, {ROUNDS} in a row"]
    table("A routing step", header, (asyncio.run(row(*case)) for case in CASES))
