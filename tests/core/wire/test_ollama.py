"""A request in the form that takes Ollama's probe (ADR 0029)."""

import json

import openai
import pytest
from openai.types.chat import ChatCompletionMessage

from routefit_core.wire.chat_form import as_chat
from routefit_core.wire.ollama import PROBE_FLAG, is_ollama_cloud, probe_body, with_mark
from tests.support.provider import assistant, user
from tests.support.simulation import prompt_of

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOL = {"name": "f", "description": "It reads."}
PICTURE = "data:image/png;base64,UElD"
MESSAGES = {
    "system": "Be brief.",
    "thinking": {"type": "enabled"},
    "tools": [TOOL | {"input_schema": SCHEMA}],
    "messages": [
        user([{"type": "text", "text": "Q"}, {"type": "image", "source": {"media_type": "image/png", "data": "UElD"}}]),
        assistant(
            [
                {"type": "thinking", "thinking": "Hm."},
                {"type": "text", "text": "I look."},
                {"type": "tool_use", "id": "1", "name": "f", "input": {"path": "a"}},
            ]
        ),
        user([{"type": "tool_result", "tool_use_id": "1", "content": "RESULT"}]),
    ],
}
RESPONSES = {
    "instructions": "Be brief.",
    "reasoning": {"effort": "medium"},
    "tools": [TOOL | {"parameters": SCHEMA}],
    "input": [
        user([{"type": "input_text", "text": "Q"}, {"type": "input_image", "image_url": PICTURE}]),
        {"type": "reasoning", "encrypted_content": "Hm."},
        assistant("I look."),
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": '{"path":"a"}'},
        {"type": "function_call_output", "call_id": "1", "output": "RESULT"},
    ],
}


@pytest.mark.parametrize("given", [MESSAGES, RESPONSES], ids=["messages", "responses"])
def test_all_that_takes_room_is_in_the_chat_form(given):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"path":"a"}'}}
    assert as_chat(prompt_of(given)) == {
        "messages": [
            {"role": "system", "content": "Be brief."},
            user([{"type": "text", "text": "Q"}, {"type": "image_url", "image_url": {"url": PICTURE}}]),
            assistant("I look.") | {"reasoning": "Hm.", "tool_calls": [call]},
            {"role": "tool", "content": "RESULT", "tool_call_id": "1"},
        ],
        "tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}],
        "reasoning_effort": "medium",
    }


def test_the_mark_goes_before_a_developer_s_message():
    said = [{"role": role, "content": "Text."} for role in ("system", "developer", "user")]
    roles = [one["role"] for one in with_mark(prompt_of({"messages": said}), "mark").messages]
    assert roles == ["system", "user", "assistant", "developer", "user"]


def test_a_probe_s_body_is_plain_json_whatever_the_host_passed():
    request = {"messages": [ChatCompletionMessage(role="assistant", content="ok")], "seed": openai.NOT_GIVEN}
    assert json.loads(json.dumps(probe_body(request))) == {"messages": [assistant()], "max_tokens": 1} | PROBE_FLAG


def test_ollama_s_cloud_is_known_by_its_host():
    addresses = ["https://ollama.com/v1", "https://api.Ollama.com:443", "http://ollama.company/", "http://a/ollama.com"]
    assert list(map(is_ollama_cloud, addresses)) == [True, True, False, False]
