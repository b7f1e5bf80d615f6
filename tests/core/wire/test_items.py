"""Items that point at others or stay in force, in views and in summary requests (ADR 0028)."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from routefit_core import CompactionPolicy, Route
from routefit_core.routing import Send
from routefit_core.wire.editing import unbound
from routefit_core.wire.summary_rules import for_summary
from tests.core.compaction.chats import Chat, S, completion, marked, responses_round
from tests.support.provider import assistant, user
from tests.support.simulation import prompt_of

EARLY = CompactionPolicy(instruction="SUMMARISE", at_tokens=1_000)
LONG = [user("Go."), assistant(marked(1, 5_000))]
UPDATE = {"type": "configuration_update", "tools": {"remove": [{"type": "function", "name": "wipe"}]}}
UNKNOWN = {"type": "next_month", "id": "n"}
ASKING = {"type": "mcp_approval_request", "id": "r", "name": "send", "arguments": "{}"}
APPROVAL = {"type": "mcp_approval_response", "approval_request_id": "r", "approve": True}
APPROVED = {"type": "mcp_call", "id": "m", "approval_request_id": "r", "name": "send", "output": "Sent."}
PROGRAM = {"type": "program", "id": "p", "call_id": "program", "code": "read()"}


def around_a_summary(earlier, newest, key="input", route=S, **settings):
    """The summary calls and the view's messages, when a history that is past `at_tokens` gets its newest messages."""
    chat = Chat({route: 99_000}, compaction=EARLY, key=key)
    chat.send(earlier, **settings)
    view = chat.send([*earlier, *newest], **settings).request[key]
    assert chat.asked
    return chat.asked, view


def by_the_program(call_id):
    _, *pair = responses_round([call_id], "{}", "done")
    return [item | {"caller": {"type": "program", "caller_id": "program"}} for item in pair]


@pytest.mark.parametrize("item", [UPDATE, UNKNOWN], ids=["update", "unknown"])
def test_an_item_that_may_be_in_force_stays_and_no_tool_runs_in_the_summary(item):
    (asked,), view = around_a_summary([item, *LONG, item, user("More.")], [assistant(), user("And?")])
    assert view[0] == view[2] == item
    assert asked.request["tool_choice"] == "none"


def test_only_the_newest_reminder_stays():
    old, new = ({"type": "current_time_reminder", "current_time": time} for time in ("9:00", "9:05"))
    _, view = around_a_summary([*LONG, old, user("More."), new], [assistant(), user("And?")])
    assert (old in view, new in view) == (False, True)


def test_an_approval_is_in_no_summary_request_unless_its_call_is_too():
    asked, view = around_a_summary([*LONG, user("Send it."), ASKING, APPROVAL], [APPROVED, assistant(), user("And?")])
    assert view[1:4] == [ASKING, APPROVAL, APPROVED]
    assert all((APPROVAL in one.request["input"]) == (APPROVED in one.request["input"]) for one in asked)
    asked, view = around_a_summary([*LONG, user("Send it.")], [ASKING, APPROVAL])
    assert view[1:] == [ASKING, APPROVAL]
    assert all(APPROVAL not in one.request["input"] for one in asked)


def test_a_program_stays_with_all_its_calls_and_is_not_resumed_by_a_summary():
    reasoning = {"type": "reasoning", "id": "thought"}
    earlier = [*LONG, user("Run it."), reasoning, PROGRAM, *by_the_program("a")]
    asked, view = around_a_summary(earlier, by_the_program("b"))
    assert view[1:] == [reasoning, PROGRAM, *by_the_program("a"), *by_the_program("b")]
    assert all(one.piece for one in asked)


def test_a_call_id_that_a_server_reuses_keeps_no_old_round():
    one_round = responses_round(["0"], "{}", "done")
    _, view = around_a_summary([*LONG, user("More."), *one_round, UPDATE], one_round)
    assert view[1:] == [UPDATE, *one_round]


@given(st.lists(st.tuples(st.integers(0, 12), st.booleans()), min_size=1, max_size=12))
def test_no_view_parts_an_unknown_item_from_what_it_points_at_or_drops_it(plan):
    chat, history = Chat({S: 99_000}, compaction=EARLY, key="input"), []
    view = []
    for turn, (target, is_pointing) in enumerate(plan):
        pointer = [{"type": "next_month", "about_id": f"call{target}"}] if is_pointing else []
        history += [user(marked(turn, 2_000))]
        chat.send(history)
        history += [*pointer, *responses_round([f"call{turn}"], "{}", "done")]
        view = chat.send(history).request["input"]
        assert [one for one in view if "about_id" in one] == [one for one in history if "about_id" in one]
        wanted = {f"call{target}" for at, (target, points) in enumerate(plan[: turn + 1]) if points and target < at}
        for kind in ("function_call", "function_call_output"):
            assert wanted <= {one["call_id"] for one in view if one.get("type") == kind}
    assert len(plan) < 6 or view != history, "a long history must get a view, or nothing above was put to the test"


def test_an_unknown_item_that_no_window_takes_is_dropped_last_and_not_silently():
    chat = Chat(key="input")
    answer = chat.answer
    chat.answer = lambda sent: chat.refusal(2_500, 2_000) if UNKNOWN in sent.request["input"] else answer(sent)
    served = chat.send([*LONG, UNKNOWN, UPDATE, user("More."), assistant(), user("And?")])
    assert (served.truncated, UPDATE in served.request["input"]) == (True, True)


@pytest.mark.parametrize(
    ("block", "plain"),
    [
        ({"type": "text", "text": "So.", "citations": [{"document_index": 0}]}, {"type": "text", "text": "So."}),
        ({"type": "text", "text": "So.", "annotations": [{"type": "citation"}]}, {"type": "text", "text": "So."}),
        ({"citationsContent": {"content": [{"text": "So."}], "citations": [{}]}}, {"text": "So."}),
    ],
    ids=["Messages", "LangChain", "Bedrock"],
)
def test_a_citation_does_not_outlive_what_it_cites(block, plain):
    _, view = around_a_summary([*LONG, user("More.")], [assistant([block]), user("And?")], key="messages")
    assert view[1] == assistant([plain])
    document = user([{"type": "document", "citations": {"enabled": True}}])
    assert unbound(document) is document


def test_gemini_gets_the_instruction_in_a_turn_of_its_own():
    def step(output):
        result = {"functionResponse": {"name": "f", "response": {"output": output}}}
        return [{"role": "model", "parts": [{"functionCall": {"name": "f"}}]}, {"role": "user", "parts": [result]}]

    opening = {"role": "user", "parts": [{"text": "Go."}]}
    (asked,), _ = around_a_summary([opening, *step(marked(0, 5_000))], step("ok"), key="contents")
    assert asked.request["contents"][-1] == {"role": "user", "parts": [{"text": "SUMMARISE"}]}


@pytest.mark.parametrize(("model", "is_piece"), [("anthropic.claude-5", False), ("meta.llama4", True)])
def test_on_bedrock_only_claude_is_asked_in_the_turn_of_a_result(model, is_piece):
    def step(output):
        return [assistant([{"toolUse": {"name": "f"}}]), user([{"toolResult": {"content": [{"text": output}]}}])]

    earlier = [user([{"text": "Go."}]), *step(marked(0, 5_000))]
    asked, _ = around_a_summary(earlier, step("ok"), key="messages", route=Route("bedrock", model))
    assert bool(asked[0].piece) == is_piece


def test_a_thread_that_the_server_holds_is_not_summarised_early():
    chat = Chat({S: 99_000}, compaction=EARLY)
    chat.answer = lambda sent: completion("ok", 5_000)
    chat.converse(4, 3_000, thread={"type": "continue", "previous_message_id": "m"})
    assert [type(sent) for sent, _ in chat.log] == [Send]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"thread": {"type": "create"}, "background": True, "background_options": {}}, {}),
        ({"tools": [{"type": "browser_toolset_20260801"}]}, {"tool_choice": {"type": "none"}}),
        ({"tools": [{"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}]}, {}),
    ],
    ids=["acting", "nameless toolset", "tool search"],
)
def test_a_summary_request_s_settings(settings, kept):
    request = for_summary(prompt_of({"messages": LONG, **settings}), S, None, is_piece=False).request
    assert request == {"messages": LONG, **kept} | {name: settings[name] for name in settings if name == "tools"}


@pytest.mark.parametrize(
    "pointer", [{"type": "next_month", "call_id": "old"}, {"type": "new_call", "call_id": "new", "source_id": "old"}]
)
def test_an_item_in_the_tail_brings_back_the_round_that_it_points_at(pointer):
    old_round = responses_round(["old"], "{}", "done")
    _, view = around_a_summary([user("Go."), *old_round, *LONG, user("More.")], [assistant(), pointer, user("And?")])
    assert view[1:4] == old_round
