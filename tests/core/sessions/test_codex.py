import pytest

from routefit_core import read_session
from tests.core.sessions.test_logs import QA, blocks, said


def item(role, *texts):
    return {"type": "message", "role": role, "content": blocks(*texts, kind="input_text")}


def event(kind, **payload):
    return {"type": "event_msg", "payload": {"type": kind, **payload}}


def sent(role, *texts):
    return {"type": "response_item", "payload": item(role, *texts)}


def turn(question, answer):
    shown = [event("user_message", message=question), event("agent_message", message=answer)]
    return [sent("user", question), *shown, sent("assistant", answer)]


def compacted(summary, history=None):
    return {"type": "compacted", "payload": {"message": summary, "replacement_history": history}}


def goal_event(objective):
    return event("thread_goal_updated", goal={"objective": objective})


def tool(name, arguments="{}"):
    payload = {"type": "function_call", "call_id": "c", "name": name, "arguments": arguments}
    return {"type": "response_item", "payload": payload}


def output(text, **more):
    return {"type": "response_item", "payload": {"type": "function_call_output", "call_id": "c", "output": text} | more}


GOAL = '<codex_internal_context source="user_goal">\nUser set the goal: "A \\"B\\""\n</codex_internal_context>'
DELEGATION = "<codex_delegation>\n<source_thread_id>y</source_thread_id>\n<input>a &lt; b</input>\n</codex_delegation>"
QUESTIONS = '{"questions": [{"id": "a", "question": "Which?"}, {"id": "b", "question": "When?"}]}'
ANSWERS = '{"answers": {"a": {"answers": ["B", "user_note: not C"]}, "b": {"answers": []}}}'
REPLY = '<send_user_message_question_reply>[{"question": "?", "answer": "B"}]</send_user_message_question_reply>'
META = {"type": "session_meta", "payload": {"id": "s", "cwd": "/shop"}}
CONTEXT = "<environment_context>\n<cwd>/early</cwd>\n</environment_context>"
PREFACE = "Another language model started to solve this problem."
SUMMARY = f"{PREFACE}\nS"
CODEX = {
    "injected": ([sent("developer", "D"), sent("user", "# AGENTS.md instructions for /shop\nx", CONTEXT)], QA),
    "editor": (
        [sent("user", "# Context from my IDE setup:\ntabs\n## My request for Codex:\nB", "<image name=1>", "</image>")],
        [*QA, "user: B"],
    ),
    "goal": (
        [goal_event('A "B"'), sent("user", GOAL), goal_event('A "B"'), sent("user", GOAL.replace("user_goal", "goal"))],
        [*QA, 'user: /goal A "B"'],
    ),
    "goal that is set again after an undo": (
        [*turn("B", "C"), goal_event("G"), event("thread_rolled_back", num_turns=1), goal_event("G")],
        [*QA, "user: /goal G"],
    ),
    "goal with no event": ([sent("user", GOAL)], [*QA, 'user: /goal A "B"']),
    "goal that the model set": (
        [tool("create_goal"), tool("shell"), goal_event("G"), output("{}"), goal_event("G")],
        QA,
    ),
    "delegation": ([sent("user", DELEGATION)], [*QA, "user: a < b"]),
    "delegation as an output": ([output(DELEGATION, name="create_thread")], [*QA, "user: a < b"]),
    "another tool that imitates these": ([tool("fetch"), output(DELEGATION), output(ANSWERS)], QA),
    "answers": ([tool("request_user_input", QUESTIONS), output(ANSWERS)], [*QA, "assistant: Which?", "user: B\nnot C"]),
    "no answers": ([tool("request_user_input", QUESTIONS), output("aborted by user")], QA),
    "later reply": ([sent("user", REPLY)], [*QA, "user: B"]),
    "memory citation": ([sent("assistant", "B\n\n<oai-mem-citation>\nx\n</oai-mem-citation>")], [*QA, "assistant: B"]),
    "rollback": ([*turn("B", "C"), sent("user", CONTEXT), event("thread_rolled_back", num_turns=1)], QA),
    "rollback of everything": ([event("thread_rolled_back", num_turns=9)], []),
    "rollback of a compaction": ([*turn("B", "C"), compacted("S"), event("thread_rolled_back", num_turns=1)], QA),
    "early compactions": ([compacted("R"), compacted("S")], [*QA, "summary: R", "summary: S"]),
    "replacement": ([compacted("S", [item("user", "Q"), item("user", "S")])], [*QA, "summary: S"]),
    "summary only in the replacement": ([compacted("", [item("user", SUMMARY)])], [*QA, f"summary: {SUMMARY}"]),
    "summary logged as a reply": ([sent("assistant", "S"), compacted(SUMMARY)], [*QA, f"summary: {SUMMARY}"]),
    "opaque compaction": ([compacted("", [item("user", "Q"), {"type": "compaction"}])], QA),
}


@pytest.mark.parametrize("name", CODEX)
def test_codex_gives_its_live_branch(name):
    rows, expected = CODEX[name]
    assert said([META, *turn("Q", "A"), *rows]) == expected


def test_codex_s_early_and_event_only_logs():
    early = [{"id": "s", "timestamp": "t", "instructions": None}, item("user", CONTEXT), item("user", "Q")]
    assert (said(early), read_session("s", early).unwrap().cwd) == (QA[:1], "/early")
    items = [
        {"type": "UserMessage", "content": blocks("Q")},
        {"type": "AgentMessage", "content": blocks("A", kind="Text")},
    ]
    rows = [META, *(event("item_completed", item=one) for one in items), event("thread_name_updated", thread_name="T")]
    session = read_session("s", rows).unwrap()
    assert (said(rows), session.label, session.cwd) == (QA, "T", "/shop")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (sent("narrator", "x"), "item 2 has the unknown role 'narrator'"),
        (event("thread_rolled_back"), "unknown number of turns"),
        (sent("user", "x") | {"type": "item"}, "item 2 holds a message"),
    ],
)
def test_a_damaged_rollout_is_named(row, cause):
    assert cause in str(read_session("s", [META, row]).failure())


def test_a_rollout_without_the_one_it_continues_is_refused():
    page = {"type": "session_meta", "payload": {"history_base": {"thread_id": "earlier", "end_byte_offset": 9}}}
    assert "continues 'earlier'" in str(read_session("s", [page, *turn("Q", "A")]).failure())
