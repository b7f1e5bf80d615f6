"""What providers document as an invalid request. Each rule yields what is wrong, in words."""

import hashlib
import json
from itertools import groupby, pairwise

LEAST_THINKING_TOKENS = 1_024
LEAST_RESPONSES_OUTPUT = 16
MOST_CACHE_MARKS = 4


def blocks(message):
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def of_type(kind, message):
    return [block for block in blocks(message) if block.get("type") == kind]


# Chat Completions


def chat_calls_have_results(request):
    waiting = set()
    for message in [*request["messages"], {"role": "end"}]:
        if message["role"] == "tool":
            if message.get("tool_call_id") not in waiting:
                yield "a tool message must answer a call of the assistant message before it"
            waiting.discard(message.get("tool_call_id"))
        else:
            if waiting:
                yield f"tool calls have no tool message: {sorted(waiting)}"
            waiting = {call["id"] for call in message.get("tool_calls") or ()}


def choice_has_tools(request):
    if request.get("tool_choice") and not request.get("tools") and not request.get("mcp_servers"):
        yield "tool_choice is only allowed with tools"


def stream_options_have_a_stream(request):
    if request.get("stream_options") and not request.get("stream"):
        yield "stream_options is only allowed with stream"


def roles_take_turns(request):
    """The rule of Mistral's and Gemma's chat templates, which leave tool use out of the count."""
    roles = [one["role"] for one in request["messages"] if not one.get("tool_calls")]
    roles = [role for role in roles if role in ("user", "assistant")]
    if roles[:1] != ["user"] or any(first == second for first, second in pairwise(roles)):
        yield "roles must alternate, and the user's comes first"


def reasoning_comes_back(request):
    """DeepSeek's rule."""
    answers = [one for one in request["messages"] if one["role"] == "assistant"]
    if request.get("tools") and any("reasoning_content" not in one for one in answers):
        yield "every assistant message must have its reasoning_content"


# Responses


def response_calls_have_outputs(request):
    calls, outputs = (
        [item["call_id"] for item in _items(request) if item.get("type") == kind]
        for kind in ("function_call", "function_call_output")
    )
    if set(calls) - set(outputs):
        yield "a function call has no output"
    if set(outputs) - set(calls) and not (request.get("previous_response_id") or request.get("conversation")):
        yield "a function call's output has no call"


def reasoning_has_its_item(request):
    for item, following in pairwise([*_items(request), {"role": "end"}]):
        if item.get("type") == "reasoning" and following.get("role", "assistant") != "assistant":
            yield "a reasoning item must be followed by the item that it led to"


def output_is_enough(request):
    if (request.get("max_output_tokens") or LEAST_RESPONSES_OUTPUT) < LEAST_RESPONSES_OUTPUT:
        yield f"max_output_tokens must be at least {LEAST_RESPONSES_OUTPUT}"


def _items(request):
    return [] if isinstance(request["input"], str) else request["input"]


# Messages


def tool_uses_have_results(request):
    nothing = {"content": []}
    for before, turn in pairwise([nothing, *_turns(request["messages"]), nothing]):
        results = of_type("tool_result", turn)
        if {one["id"] for one in of_type("tool_use", before)} != {one["tool_use_id"] for one in results}:
            yield "each tool_use must have its tool_result in the next message"
        if blocks(turn)[: len(results)] != results:
            yield "tool results must come first in their message"


def server_tools_are_paired(request):
    waiting = set()
    for turn in _turns(request["messages"]):
        if waiting and turn["role"] == "user" and of_type("tool_result", turn) != blocks(turn):
            yield "only tool results may come between a server tool's call and its result"
        for block in blocks(turn):
            if block["type"] in ("server_tool_use", "mcp_tool_use"):
                waiting.add(block["id"])
            elif block["type"].endswith("_tool_result"):
                if block["tool_use_id"] not in waiting:
                    yield "a server tool's result has no call"
                waiting.discard(block["tool_use_id"])


def roles_are_in_order(request):
    turns = _turns(request["messages"])
    if turns[0]["role"] != "user" and not of_type("compaction", turns[0]):
        yield "the first message must be the user's"
    for before, turn in pairwise(turns):
        is_after_server = any(block["type"].endswith("_tool_result") for block in blocks(before)[-1:])
        if turn["role"] == "system" and before["role"] != "user" and not is_after_server:
            yield "a system message must follow the user's"
        if before["role"] == "system" and turn["role"] != "assistant":
            yield "a system message must be last, or be followed by the assistant's"


def output_is_over_the_budget(request):
    budget = (request.get("thinking") or {}).get("budget_tokens")
    if budget is not None and not LEAST_THINKING_TOKENS <= budget < request["max_tokens"]:
        yield f"a thinking budget must be at least {LEAST_THINKING_TOKENS}, and under max_tokens"


def cache_marks_are_few(request):
    if json.dumps(request).count('"cache_control": {') > MOST_CACHE_MARKS:
        yield f"at most {MOST_CACHE_MARKS} blocks may have cache_control"


def thinking_keeps_its_prefix(request):
    """Blocks may go from the start or from the end. A gap breaks the later ones, and so does any other change."""
    for at, message in enumerate(request["messages"]):
        for block in of_type("thinking", message):
            prefix, last_thought = signature(request, request["messages"][:at]).split(":")
            if block["signature"].partition(":")[0] != prefix or not block["signature"].endswith(last_thought):
                yield f"the thinking in message {at} belongs to a different conversation"


def signature(request, before):
    """Sign the thinking that follows these messages: with all that they say, and with the last thinking in them."""
    said = [
        (message["role"], block.get("text") or block.get("id") or _text_of_result(block))
        for message in before
        for block in blocks(message)
        if block["type"] != "thinking"
    ]
    system = [block["text"] for block in blocks({"content": request.get("system")})]
    tools = sorted(tool.get("name", "") for tool in request.get("tools") or ())
    thoughts = [block["signature"].partition(":")[0] for one in before for block in of_type("thinking", one)]
    return hashlib.sha256(json.dumps([system, tools, said]).encode()).hexdigest()[:12] + ":" + "".join(thoughts[-1:])


def _text_of_result(block):
    return [part.get("text") for part in blocks(block)] if block["type"] == "tool_result" else block["type"]


def _turns(messages):
    """Neighbouring messages of one role are merged."""
    runs = groupby(messages, key=lambda message: message["role"])
    return [{"role": role, "content": [block for one in run for block in blocks(one)]} for role, run in runs]


RULES = {
    "chat": [chat_calls_have_results, choice_has_tools, stream_options_have_a_stream],
    "responses": [response_calls_have_outputs, reasoning_has_its_item, output_is_enough],
    "messages": [
        tool_uses_have_results,
        server_tools_are_paired,
        roles_are_in_order,
        output_is_over_the_budget,
        cache_marks_are_few,
        thinking_keeps_its_prefix,
        choice_has_tools,
    ],
}


def faults_in(api, request, more_rules=()):
    return [fault for rule in (*RULES[api], *more_rules) for fault in rule(request)]
