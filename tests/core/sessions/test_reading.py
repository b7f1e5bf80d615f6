from dataclasses import dataclass
from types import MappingProxyType

import pytest
from anthropic.types import Message as AnthropicMessage
from openai.types.chat import ChatCompletionMessage

from routefit_core import Explicit, Message, Session, read_session, render_references

TALK = (Message("user", "Q"), Message("assistant", "A"))


@dataclass(slots=True)
class Slotted:
    role: str
    content: str


def text(value, kind="text"):
    return {"type": kind, "text": value}


FORMATS = {
    "chat": [
        {"role": "system", "content": "S"},
        {"role": "developer", "content": "D"},
        {"role": "user", "content": [text("Q"), {"type": "image_url", "image_url": {"url": "u"}}]},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]},
        {"role": "tool", "content": "T"},
        {"role": "user", "content": " \n"},
        {"role": "assistant", "content": "<think>R</think>\nA", "reasoning_content": "R"},
    ],
    "responses": {
        "instructions": "S",
        "input": [
            {"type": "message", "role": "user", "content": [text("Q", "input_text")]},
            {"type": "reasoning", "content": [text("R", "reasoning_text")]},
            {"type": "function_call_output", "output": "T"},
            {"type": "message", "role": "assistant", "content": [text("A", "output_text")]},
        ],
    },
    "anthropic": {
        "system": "S",
        "messages": [
            {"role": "user", "content": [{"type": "tool_result", "content": [text("T")]}, text("Q")]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "R"}, text("A"), {"type": "tool_use"}]},
        ],
    },
    "gemini": {
        "contents": [
            {"parts": [{"text": "Q"}, {"inlineData": {}}]},
            {"role": "user", "parts": [{"functionResponse": {"response": {"text": "T"}}}]},
            {"role": "model", "parts": [{"text": "R", "thought": True}, {"text": "A"}]},
        ]
    },
    "assistants and bedrock": [
        {"role": "user", "content": [text({"value": "Q"})]},
        {"role": "assistant", "content": [{"citationsContent": {"content": [{"text": "A"}]}}]},
    ],
    "message as text": [
        {"role": "user", "message": "Q"},
        {"role": "assistant", "message": "\n<think></think>A"},
        {"role": "assistant"},
    ],
    "whole chat response": [("user", "Q"), {"choices": [{"message": {"role": "assistant", "content": "A"}}, {}]}],
    "whole gemini response": [
        ["human", "Q"],
        {"candidates": [{"content": {"role": "model", "parts": [{"text": "A"}]}}]},
    ],
    "whole responses response": [
        {"role": "user", "blocks": [{"block_type": "thinking", "content": "R"}, {"block_type": "text", "text": "Q"}]},
        {
            "object": "response",
            "output": [{"content": [text("R")]}, {"role": "assistant", "content": [text("A", "output_text")]}],
        },
    ],
    "ollama": [{"started": 1}, ("user", "Q"), {"message": {"role": "assistant", "content": "A"}, "done": True}],
    "refusal": [("user", "Q"), {"role": "assistant", "content": None, "refusal": "A"}],
    "audio": [("user", "Q"), {"role": "assistant", "content": None, "audio": {"transcript": "A"}}],
    "parts beside empty content": [("user", "Q"), {"role": "assistant", "content": "", "parts": [text("A")]}],
    "langchain": [
        {"type": "human", "data": {"content": "Q"}},
        {"type": "constructor", "kwargs": {"type": "ai", "content": ["", "A"]}},
        {"type": "ended"},
    ],
    "pydantic-ai": [
        {
            "kind": "request",
            "parts": [
                {"part_kind": "system-prompt", "content": "S"},
                {
                    "part_kind": "user-prompt",
                    "content": [
                        {"kind": "text-content", "content": "Q"},
                        {"kind": "binary", "content": "B"},
                    ],
                },
            ],
        },
        {
            "kind": "response",
            "parts": [{"part_kind": "thinking", "content": "R"}, {"part_kind": "text", "content": "A"}],
        },
    ],
    "loose": [{"role": " User", "text": "Q"}, MappingProxyType({"role": "assistant", "content": text("A")})],
    "openai objects": [Slotted("user", "Q"), ChatCompletionMessage(role="assistant", content="A")],
    "anthropic objects": (TALK[0], AnthropicMessage.construct(role="assistant", type="message", content=[text("A")])),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_projects_to_what_was_said(name):
    assert read_session("s", FORMATS[name]).unwrap().messages == TALK


@pytest.mark.parametrize(
    ("stored", "role"),
    [
        ({"role": "system", "content": "C", "checkpoint": True}, "user"),
        ({"role": "user", "content": "C", "checkpoint": True, "data": {"content": "other"}}, "user"),
        ({"role": "user", "content": "C", "checkpoint": True}, "user"),
        ({"type": "compacted", "payload": {"message": "C"}}, "user"),
        ({"role": "system", "content": [{"type": "compaction", "content": "C"}], "checkpoint": True}, "user"),
        ({"type": "user", "isCompactSummary": True, "message": {"role": "user", "content": "C"}}, "user"),
        ({"type": "human", "data": {"content": "C", "additional_kwargs": {"lc_source": "summarization"}}}, "user"),
        ({"role": "assistant", "content": [{"type": "compaction", "content": "C"}]}, "assistant"),
    ],
)
def test_checkpoints_are_kept_and_marked(stored, role):
    assert read_session("s", [stored]).unwrap().messages == (Message(role, "C", checkpoint=True),)


def test_a_compaction_part_replaces_what_came_before_it():
    stored = [*TALK, {"role": "assistant", "content": [{"type": "compaction", "content": "C"}, text("A")]}]
    assert read_session("s", stored).unwrap().messages == (Message("assistant", "C", checkpoint=True), TALK[1])


def test_references_never_nest():
    block = render_references([Session("old", TALK)], Explicit(999)).unwrap().block
    stored = [{"role": "user", "content": one} for one in (block, f"{block}\n\nQ", [text(block), text("Q"), text("R")])]
    assert read_session("s", stored).unwrap().messages == (TALK[0], Message("user", "Q\nR"))
    assert read_session("s", [("assistant", block)]).unwrap().messages == (Message("assistant", block),)


def test_only_an_assistant_s_closed_leading_thought_is_dropped():
    said = (
        Message("user", "<think>a</think>b"),
        Message("assistant", "<think>a"),
        Message("assistant", "b<think></think>"),
    )
    assert read_session("s", said).unwrap().messages == said
    assert (
        read_session("s", [Message("assistant", "<think></think> </think> ")]).unwrap().messages[0].text == "</think> "
    )


def test_unparsed_json_is_named_as_such():
    assert str(read_session("s", b"[]").failure()) == "session 's' is text, not messages: if it is JSON, parse it first"


def test_a_holder_gives_the_label_and_folder():
    for name in ("title", "label"):
        assert read_session("s", {name: "T", "cwd": "/w", "messages": TALK}).unwrap() == Session(
            "s", TALK, "T", "/w", 1
        )
    assert read_session("s", []).unwrap() == Session("s", ())
    assert read_session("s", {"role": "user", "content": "Q"}).unwrap() == Session("s", TALK[:1], captured_through=0)
    assert read_session("s", Session("other", TALK, "T")).unwrap() == Session("s", TALK, "T")
    assert read_session("s", [{"role": "system", "content": "S"}]).unwrap().messages == ()


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ([TALK[0], 7], "item 2 is int, not a message"),
        ([{"role": "narrator", "content": "x"}], "item 1 has the unknown role 'narrator'"),
        ([{"role": 5}], "item 1 has the unknown role int"),
        ([{"role": "user", "body": "x"}], "item 1 has no content"),
        ([{"content": "x"}], "item 1 has no role, and is in no known format: its fields are 'content'"),
        ([{"role": "assistant", "body": "x"}], "item 1 has no content"),
        ([{"role": "user", "content": {"body": "x"}}], "item 1 has content in an unknown shape"),
        ([{"role": "user", "content": [text("x", "md")]}], "item 1 has text in a part of the unknown type 'md'"),
        ([{"messages": []}] * 2, "item 1 is a whole conversation, and a session holds only one; save each by itself"),
        ([{"role": "user", "content": 5}], "item 1 has int content, not text or parts"),
        (
            {"version": 1},
            "no message was found; expected a list of messages, or an object that holds one as 'messages'",
        ),
    ],
)
def test_what_cannot_be_read_is_named_and_never_dropped(stored, cause):
    assert str(read_session("s", stored).failure()) == f"session 's': {cause}"
