"""Each API's rules for a summary request and for a view."""

import json

import pytest

from routefit_core import Route
from routefit_core.compaction.asking import summary_request, transcript_of, usable_summary
from routefit_core.compaction.boundaries import boundaries_of, standing_messages
from routefit_core.compaction.views import WHOLE, view_of
from routefit_core.fallback.evidence import ViewStart
from routefit_core.references.search import read_arguments, search_history
from routefit_core.wire.digests import size_of
from routefit_core.wire.editing import unbound
from routefit_core.wire.prompts import read_request, read_settings
from routefit_core.wire.replies import Stop, read_response, read_whole_stream
from routefit_core.wire.summary_rules import for_summary, forces_a_call
from tests.core.compaction import chats
from tests.support.provider import assistant, chunk, user

HELLO = {"messages": [user("Hello.")]}
INPUT = {"input": [user("Hello.")]}
CONTENTS = {"contents": [{"role": "user", "parts": [{"text": "Hello."}]}]}
CONVERSE = {"messages": [user([{"text": "Hello."}])]}
FUNCTION = {"type": "function", "function": {"name": "read"}}
DECLARED = {"functionDeclarations": [{"name": "read"}]}
SPEC = {"toolSpec": {"name": "read"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [FUNCTION]}}
NO_CUT = {"id": "context-compression", "enabled": False}
MARK = {"cache_control": {"type": "ephemeral"}}
THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": "signed"}
OK = {"type": "text", "text": "ok"}
TEXT = "What was said. " * 40


def prompt_of(messages, key="messages"):
    return read_request({key: messages}).unwrap()


def settings_for_summary(request, provider="test", is_piece=False):
    prompt = read_request(request).unwrap()
    sent = for_summary(prompt, Route(provider, "m"), 99, is_piece=is_piece).request
    return {name: value for name, value in sent.items() if name != prompt.key}


def summary_of(history, length):
    return chats.summary_of(length, "SUMMARY", standing=standing_messages(history, length, 1_000))


ROWS = {
    "chat": (HELLO | {"stop": "x", "n": 2, "response_format": {}, "seed": 1}, {"seed": 1, "max_tokens": 99}),
    "chat, forced": (
        HELLO | {"tools": [FUNCTION], "tool_choice": "required", "max_completion_tokens": 5},
        {"tools": [FUNCTION], "tool_choice": "none", "max_completion_tokens": 99},
    ),
    "chat, narrowed": (
        HELLO | {"tools": [FUNCTION], "tool_choice": ALLOWED},
        {"tools": [FUNCTION], "tool_choice": ALLOWED, "max_tokens": 99},
    ),
    "openrouter": (
        HELLO | {"extra_body": {"plugins": [{"id": "web"}, NO_CUT], "transforms": ["middle-out"]}},
        {"extra_body": {"plugins": [NO_CUT], "transforms": []}, "max_tokens": 99},
    ),
    "responses": (
        INPUT | {"conversation": "c", "background": True, "text": {"format": {}, "verbosity": "low"}},
        {"text": {"verbosity": "low"}, "max_output_tokens": 99},
    ),
    "responses, a stored prompt": (
        INPUT | {"prompt": {"id": "p"}},
        {"prompt": {"id": "p"}, "tool_choice": "none", "max_output_tokens": 99},
    ),
    "responses, tools in an item": (
        {"input": [{"type": "additional_tools", "role": "developer", "tools": [{"type": "mcp"}]}, user("Hello.")]},
        {"tool_choice": "none", "max_output_tokens": 99},
    ),
    "messages, the host's tools": (
        HELLO | {"tools": [{"name": "read"}], "max_tokens": 5} | MARK,
        {"tools": [{"name": "read"}], "max_tokens": 99} | MARK,
    ),
    "messages, the server's tools": (
        HELLO | {"tools": [SEARCH], "max_tokens": 5},
        {"tools": [SEARCH], "tool_choice": {"type": "none"}, "max_tokens": 99},
    ),
    "gemini": (
        CONTENTS | {"config": {"tools": [DECLARED], "tool_config": {"function_calling_config": {"mode": "NONE"}}}},
        {
            "config": {
                "tools": [DECLARED],
                "tool_config": {"function_calling_config": {"mode": "NONE"}},
                "max_output_tokens": 99,
            }
        },
    ),
    "gemini over REST": (
        CONTENTS | {"tools": [DECLARED, {"googleSearch": {}}], "generationConfig": {"responseMimeType": "text/x"}},
        {
            "tools": [DECLARED],
            "toolConfig": {"functionCallingConfig": {"mode": "NONE"}},
            "generationConfig": {"maxOutputTokens": 99},
        },
    ),
    "bedrock, forced": (
        CONVERSE | {"toolConfig": {"tools": [SPEC], "toolChoice": {"any": {}}}, "outputConfig": {"textFormat": {}}},
        {"toolConfig": {"tools": [SPEC]}, "outputConfig": {}, "inferenceConfig": {"maxTokens": 99}},
    ),
    "bedrock, the server's tool too": (
        CONVERSE | {"toolConfig": {"tools": [SPEC, {"systemTool": {"name": "nova_grounding"}}]}},
        {"toolConfig": {"tools": [SPEC]}, "inferenceConfig": {"maxTokens": 99}},
    ),
    "bedrock, the server's tool alone": (
        CONVERSE | {"toolConfig": {"tools": [{"systemTool": {"name": "nova_grounding"}}]}},
        {"inferenceConfig": {"maxTokens": 99}},
    ),
    "ollama": (
        HELLO | {"format": "json", "options": {"num_ctx": 9, "num_predict": -1, "stop": ["x"]}},
        {"options": {"num_ctx": 9, "num_predict": 99}},
    ),
    "ollama, a Python function": (HELLO | {"tools": [len]}, {"tools": [len], "options": {"num_predict": 99}}),
}


@pytest.mark.parametrize(("given", "expected"), ROWS.values(), ids=ROWS)
def test_each_api_gets_a_plain_and_bounded_summary_request(given, expected):
    before = repr(given)
    assert settings_for_summary(given) == expected
    assert repr(given) == before


def test_openai_s_own_chat_api_is_bounded_by_the_name_that_all_its_models_take():
    assert settings_for_summary(HELLO, "openai") == {"max_completion_tokens": 99}


def test_a_piece_has_none_of_the_host_s_prompt():
    request = INPUT | {"tools": [SEARCH], "tool_choice": "auto", "instructions": "Hi.", "previous_response_id": "r"}
    assert settings_for_summary(request, is_piece=True) == {"max_output_tokens": 99}


@pytest.mark.parametrize(
    "settings",
    [
        {"thinking": {"budget_tokens": 2_000}},
        {"extra_body": {"reasoning": {"max_tokens": 2_000}}},
        {"config": {"thinking_config": {"thinking_budget": 2_000}}},
        {"additionalModelRequestFields": {"thinking": {"budget_tokens": 2_000}}},
    ],
)
def test_a_thinking_budget_is_found_wherever_an_api_keeps_it(settings):
    assert read_settings(settings).thinking_tokens == 2_000


@pytest.mark.parametrize(
    ("first", "newest", "expected"),
    [
        (user("a"), user([OK | MARK]), [{"type": "text", "text": "Sum up."} | MARK]),
        (user("a"), user("b") | MARK, [{"type": "text", "text": "Sum up."} | MARK]),
        (user([{"text": "a"}]), user([{"text": "b"}, {"cachePoint": {"type": "default"}}]),
         [{"text": "Sum up."}, {"cachePoint": {"type": "default"}}]),
        (user([OK | MARK]), user("b"), "Sum up."),
    ],
    ids=["anthropic", "litellm", "bedrock", "a mark that stays"],
)  # fmt: skip
def test_the_cache_mark_of_the_newest_message_moves_to_the_instruction(first, newest, expected):
    asking = summary_request(prompt_of([first, assistant(), newest]), "Sum up.")
    assert asking.messages == (first, assistant(), user(expected))


ROWS_FOUND = {"rows": ["needle " + "hay " * 2_000]}
GEMINI_CALL = {"role": "model", "parts": [{"function_call": {"name": "q"}}]}
GEMINI_RESULT = {"parts": [{"function_response": {"name": "q", "response": ROWS_FOUND}}]}


@pytest.mark.parametrize(
    "history",
    [
        prompt_of([*CONTENTS["contents"], GEMINI_CALL, GEMINI_RESULT | {"role": "user"}], "contents"),
        prompt_of([*CONTENTS["contents"], GEMINI_CALL, GEMINI_RESULT | {"role": "tool"}], "contents"),
        prompt_of([
            *CONVERSE["messages"],
            assistant([{"toolUse": {"toolUseId": "t", "name": "q"}}]),
            user([{"toolResult": {"toolUseId": "t", "content": [{"json": ROWS_FOUND}]}}]),
        ]),
    ],
    ids=["gemini", "gemini in the tool's role", "bedrock"],
)  # fmt: skip
def test_a_structured_result_is_counted_summarised_searched_and_shortened(history):
    assert size_of(history).text_bytes > 8_000
    assert "needle" in transcript_of(history, 3)
    assert "needle hay" in search_history(history, read_arguments({"query": "needle"}).unwrap()).unwrap()
    view = view_of(history, None, None, 500)
    assert view.is_lossy
    assert "needle" in view.prompt.entries[-1].results[0]
    assert len(json.dumps(view.prompt.messages)) < 1_000


def answers(reason):
    return [
        {"choices": [{"message": assistant(TEXT), "finish_reason": reason}]},
        {"content": [{"type": "text", "text": TEXT}], "stop_reason": reason},
        {"candidates": [{"content": {"role": "model", "parts": [{"text": TEXT}]}, "finishReason": reason.upper()}]},
        {"output": {"message": assistant([{"text": TEXT}])}, "stopReason": reason},
        {"message": assistant(TEXT), "done_reason": reason},
        {"object": "response", "output": [assistant([{"type": "output_text", "text": TEXT}])], "status": reason},
    ]


@pytest.mark.parametrize("reason", ["stop", "end_turn", "completed"])
def test_a_finished_answer_is_a_summary(reason):
    assert {
        usable_summary(read_response(one), instruction="", new_bytes=9_000, so_far_bytes=0, reserve_tokens=500)
        for one in answers(reason)
    } == {TEXT.strip()}


@pytest.mark.parametrize("reason", ["pause_turn", "error", "length", "spii", "malformed_model_output", "queued", "new"])
def test_an_answer_that_ends_in_any_other_way_is_none(reason):
    assert {
        usable_summary(read_response(one), instruction="", new_bytes=9_000, so_far_bytes=0, reserve_tokens=500)
        for one in answers(reason)
    } == {None}


def gemini_event(part, **more):
    return {"candidates": [{"content": {"role": "model", "parts": [part]}, **more}]}


STREAMS = {
    "chat": [chunk({"reasoning_content": "Hm."}), chunk({"content": "a "}), chunk({"content": "b"}), chunk({}, "stop")],
    "responses": [
        {"type": "response.created", "response": {"object": "response", "status": "in_progress"}},
        {"type": "response.reasoning_summary_text.delta", "delta": "Hm."},
        {"type": "response.output_text.delta", "delta": "a b"},
        {"type": "response.output_text.done", "text": "a b"},
        {"type": "response.output_item.done", "item": assistant([{"type": "output_text", "text": "a b"}])},
        {"type": "response.completed", "response": {"object": "response", "status": "completed"}},
    ],
    "messages": [
        {"type": "content_block_delta", "delta": {"type": "thinking_delta", "thinking": "Hm."}},
        {"type": "content_block_start", "content_block": {"type": "text", "text": "a "}},
        {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "b"}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
    ],
    "gemini": [
        gemini_event({"text": "Hm.", "thought": True}),
        gemini_event({"text": "a b"}),
        gemini_event({"text": ""}, finishReason="STOP"),
    ],
    "bedrock": [
        {"contentBlockDelta": {"delta": {"reasoningContent": {"text": "Hm."}}}},
        {"contentBlockDelta": {"delta": {"text": "a b"}}},
        {"messageStop": {"stopReason": "end_turn"}},
    ],
    "ollama": [
        {"message": assistant("") | {"thinking": "Hm."}},
        {"message": assistant("a b")},
        {"message": assistant(""), "done": True, "done_reason": "stop"},
    ],
}


@pytest.mark.parametrize("events", STREAMS.values(), ids=STREAMS)
def test_a_whole_stream_gives_its_text_once_and_is_finished_only_if_it_says_so(events):
    answer = read_whole_stream(events)
    assert ("".join(answer.said.texts), answer.stop) == ("a b", Stop.FINISHED)
    assert read_whole_stream(events[:-1]).stop is Stop.OTHER


def test_a_provider_s_own_compaction_stays_and_comes_first():
    item, block = {"type": "compaction", "encrypted_content": "x"}, {"type": "compaction", "content": "x"}
    for key, held, kept in [("input", item, item), ("messages", assistant([block, OK]), assistant([block]))]:
        history = prompt_of([user("a"), held, user("b"), assistant(), user("c")], key)
        first, record = view_of(history, summary_of(history, 4), None, None).prompt.messages
        assert first == kept
        assert "SUMMARY" in record["content"]


def test_system_messages_from_the_middle_follow_the_user_s_and_those_with_no_text_all_stay():
    added = [{"role": "system", "content": [{"type": "tool_addition", "tool": name}]} for name in "ab"]
    history = prompt_of([user("a"), added[0], assistant(), user("b"), added[1], assistant(), user("c")])
    record, *rest = view_of(history, summary_of(history, 6), None, None).prompt.messages
    assert (record["role"], rest) == ("user", added)


def test_a_summary_never_ends_between_a_server_tool_s_call_and_its_result():
    call, result = {"type": "tool_use", "id": "c"}, user([{"type": "tool_result", "tool_use_id": "c", "content": "x"}])
    asked, found = {"type": "server_tool_use", "id": "s"}, {"type": "web_search_tool_result", "tool_use_id": "s"}
    history = prompt_of([user("a"), assistant([asked, call]), result, assistant([found, call]), result])
    assert boundaries_of(history).before_last_answer == 1


def test_only_thinking_that_was_written_under_this_view_stays():
    history = prompt_of([one for text in "abc" for one in (user(text), assistant([THOUGHT, OK]))] + [user("d")])
    summary = summary_of(history, 2)
    own = view_of(history, summary, None, None).digest

    def thinks(summary, last):
        return [
            THOUGHT in one["content"]
            for one in view_of(history, summary, last and ViewStart(*last), None).prompt.messages[1::2]
        ]

    assert thinks(summary, (own, 5)) == [False, True]
    assert thinks(summary, (WHOLE, 0)) == thinks(summary, ("another route's", 3)) == [False, False]
    assert thinks(None, (own, 5)) == [False, False, False]
    assert thinks(None, None) == [True, True, True]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (assistant([{"type": "redacted_thinking", "data": "x"}, OK]), assistant([OK])),
        (assistant([{"reasoningContent": {"reasoningText": {}}}, {"text": "ok"}]), assistant([{"text": "ok"}])),
        (assistant() | {"thinking_blocks": [THOUGHT]}, assistant()),
        (assistant() | {"reasoning_details": [{"format": "anthropic-claude-v1"}]}, assistant()),
        (assistant([THOUGHT]), None),
    ],
)
def test_claude_s_thinking_goes_in_each_of_its_forms(message, expected):
    assert unbound(message) == expected


@pytest.mark.parametrize(
    "message",
    [
        assistant() | {"reasoning_content": "Hm."},
        assistant() | {"reasoning_details": [{"format": "google-gemini-v1"}]},
        {"type": "reasoning", "id": "r", "encrypted_content": "x"},
        {"role": "model", "parts": [{"functionCall": {"name": "q"}, "thoughtSignature": "x"}]},
    ],
)
def test_reasoning_that_other_providers_want_back_stays(message):
    assert unbound(message) is message


@pytest.mark.parametrize(
    ("forcing", "free"),
    [
        ({"type": "function"}, {"type": "auto"}),
        ({"type": "allowed_tools", "mode": "required"}, {"type": "allowed_tools", "mode": "auto"}),
        ({"functionCallingConfig": {"mode": "ANY"}}, {"functionCallingConfig": {"mode": "AUTO"}}),
        ({"function_calling_config": {"mode": "ANY"}}, {"function_calling_config": {"mode": "VALIDATED"}}),
        ({"any": {}}, {"auto": {}}),
    ],
)
def test_each_api_s_choice_that_forces_a_call_is_told_from_one_that_does_not(forcing, free):
    assert (forces_a_call(forcing), forces_a_call(free)) == (True, False)


def test_a_forced_call_of_a_legacy_function_is_banned():
    assert settings_for_summary(HELLO | {"function_call": {"name": "read"}})["function_call"] == "none"


@pytest.mark.parametrize("tool", [{"type": "web_search"}, FUNCTION | {"name": "read"}])
def test_a_tool_with_no_name_or_with_a_function_is_no_sign_of_the_messages_api(tool):
    assert settings_for_summary(HELLO | {"tools": [tool], "tool_choice": "required"})["tool_choice"] == "none"


def test_a_summary_with_no_output_limit_gets_no_holder_for_one():
    assert for_summary(read_request(CONTENTS).unwrap(), Route("test", "m"), None, is_piece=False).request == CONTENTS
