import json

import pytest

from routefit_core import Message, read_session
from routefit_core.sessions.reading import read_session_bytes
from routefit_core.wire import shapes


def said(rows):
    messages = read_session("s", rows).unwrap().messages
    return [f"{'summary' if one.checkpoint else one.role}: {one.text}" for one in messages]


def blocks(*texts, kind="text"):
    return [{"type": kind, "text": text} for text in texts]


def row(kind, uuid, parent, content=None, reply=None, **more):
    message = {"message": {"role": kind, "content": content, "id": reply}} if content is not None else {}
    return {"type": kind, "uuid": uuid, "parentUuid": parent, "isSidechain": False, "cwd": "/shop", **message, **more}


OPENING = [row("user", "q", None, "Q"), row("assistant", "a", "q", blocks("A"))]
QA = ["user: Q", "assistant: A"]


HEADER = {"type": "session", "version": 4, "id": "s", "createdAt": 1, "cwd": "/shop"}


def surface(text, source="user", operation="append"):
    return {
        "type": "user/message",
        "surfaceOp": operation,
        "data": {"content": blocks(text), "source": {"kind": source}},
    }


def test_deepseek_harness_gives_its_surface():
    """A span is by position, so the second one starts at a later event than it ends at."""
    rows = [
        HEADER,
        surface("0"),
        {"type": "text-chunks", "data": {"texts": ["1", "2"]}},
        {"type": "tool/result", "surfaceOp": "append", "data": {}},
        {"type": "assistant/message", "surfaceOp": "append", "data": {"message": {"content": blocks("4")}}},
        surface("5", "compact-checkpoint", {"op": "replace", "start": 0, "end": 0}),
        surface("6", "compact-checkpoint", {"op": "replace", "startSeq": 5, "endSeq": 3}),
        surface("7", "plugin"),
        {"type": "session/title", "data": {"title": "T"}},
    ]
    session = read_session("s", rows).unwrap()
    assert said(rows) == ["summary: 6", "assistant: 4"]
    assert (session.label, session.cwd, session.captured_through) == ("T", "/shop", 8)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([HEADER | {"version": 5}], "format 5 is unknown"),
        ([HEADER, surface("x", operation={"start": 7, "end": 7})], "item 2 replaces a span"),
        ([HEADER, {"type": "robot/message", "surfaceOp": "append"}], "unknown type 'robot/message'"),
        ([*OPENING, row("user", "b", "a", 5)], "item 3 has int content"),
        (
            [*OPENING, {"role": "user", "content": "x"}],
            "item 3 holds a message in an unknown shape, in a row of type ''",
        ),
        (
            [*OPENING, OPENING[0] | {"type": "human"}],
            "item 3 holds a message in an unknown shape, in a row of type 'human'",
        ),
        ([*OPENING, 5], "item 3 is int"),
        ([{"title": "t", "current_node": "n", "mapping": {}}], "ChatGPT"),
        ({"sessionId": "s", "projectHash": "p", "messages": []}, "Gemini CLI"),
        ({"info": {}, "messages": []}, "opencode"),
        ([{"type": "session", "version": 3, "timestamp": "t", "cwd": "/"}], "format of pi,"),
        ([{"from": "human", "value": "x"}], "ShareGPT"),
    ],
)
def test_a_damaged_log_or_another_tool_s_is_named(rows, cause):
    assert cause in str(read_session("s", rows).failure())


@pytest.mark.parametrize("piece_bytes", [1, 7, 1 << 18])
def test_a_log_is_read_up_to_its_last_whole_line_wherever_it_is_cut(piece_bytes, monkeypatch):
    monkeypatch.setattr(shapes, "_PIECE_BYTES", piece_bytes)
    whole = "".join(map(json.dumps, OPENING)).encode() + b"\n"
    last = json.dumps(row("user", "b", "a", "é😀\x00\\", cost=-1.5e-7), ensure_ascii=False).encode()
    for cut in range(len(last)):
        assert len(read_session_bytes("s", whole + last[:cut]).unwrap().messages) == 2
    assert read_session_bytes("s", whole + last).unwrap().messages[-1] == Message("user", "é😀\x00\\")
    for damaged in (last[:20] + b"\n" + last, b"{'role': 'user'}"):
        assert "line 2" in str(read_session_bytes("s", whole + damaged).failure())
