import enum
import io
from pathlib import PurePath

import pytest
from anthropic.types import TextBlock
from hypothesis import given
from hypothesis import strategies as st
from openai import omit
from openai.types.chat import ChatCompletionMessage

from routefit_core.wire.digests import message_digests, version_1_digest
from routefit_core.wire.prompts import under_api_names
from tests.support.provider import assistant, user
from tests.support.simulation import draft_of

MARK = {"cache_control": {"type": "ephemeral"}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def digest(*messages, **settings):
    digests = draft_of({"messages": messages, **settings}).digests
    return digests and digests.exact(len(messages))


def test_the_digest_never_changes_between_releases():
    """Stored ledgers hold digests, so a new way to make them needs a new format version."""
    messages = [user("héllo"), assistant([{"type": "tool_use", "input": {"b": 1, "a": 2.5}}])]
    draft = draft_of({"messages": messages, "system": "S 1"})
    assert (draft.digests.exact(2), draft.digests.settled(2)) == ("63b7afbe58814720", "6848235d7b7bac15")
    assert next(message_digests(draft.prompt)) == "c5d6b1cc8cb5ecc4"
    for request, version_1 in (
        ({"messages": messages, "system": "S"}, "693017654c017bea"),
        ({"input": "Q", "extra_headers": {"anthropic-beta": "b"}}, "0f00ad0b5e370e5a"),
    ):
        draft = draft_of(request)
        assert version_1_digest(draft.prompt, len(draft.prompt.messages)) == version_1


@given(st.integers(1, 300), st.lists(st.integers(1, 320)))
def test_a_prefix_has_the_digest_that_it_had_as_a_whole_request(length, cuts):
    messages = [user(str(n)) for n in range(length)]
    expected = {cut: digest(*messages[:cut]) for cut in [*cuts, length] if cut <= length}
    digests = draft_of({"messages": messages}, cuts).digests
    assert {cut: digests.exact(cut) for cut in [*cuts, length]} == dict.fromkeys(cuts) | expected
    assert len(set(expected.values())) == len(expected)


@given(st.integers(0, 299))
def test_an_edit_in_place_changes_the_digest(at):
    messages = [user([{"type": "tool_use", "input": {"id": "a"}}]) if n % 2 else user("a") for n in range(300)]
    before = digest(*messages)
    if at % 2:
        messages[at]["content"][0]["input"]["id"] = "b"
    else:
        messages[at]["content"] = "b"
    assert digest(*messages) != before


def test_ids_times_cache_marks_and_key_order_do_not_count():
    role = enum.Enum("Role", {"USER": "user"}, type=str).USER
    for same in (
        "Q",
        {"content": type("Text", (str,), {})("Q"), "role": role},
        user("Q") | {"id": "1", "timestamp": 5},
        user([{"type": "text", "text": "Q"} | MARK]),
        user([{"type": "input_text", "text": "Q"}]),
        user([TextBlock(type="text", text="Q")]),
        user([{"cachePoint": {"type": "default"}}, "Q"]),
    ):
        assert digest(same) == digest(user("Q"))
    assert digest(assistant(None) | {"id": "1"}) == digest(assistant(None))
    assert digest("Q", system=[{"type": "text", "text": "S"} | MARK]) == digest("Q", system="S")
    assert digest("Q", tools=[{"name": "f"} | MARK]) == digest("Q", tools=[{"name": "f"}])
    assert digest(
        "Q",
        temperature=1,
        max_tokens=5,
        metadata={"a": 1},
        extra_headers={"x-trace": "1"},
        tools=omit,
        truncation="disabled",
    ) == digest("Q")


def test_a_framework_s_settings_lose_their_prefix():
    settings = {
        "xai_previous_response_id": "r",
        "max_tokens": 9,
        "text": "t",
        "cache_prompt": True,
        "seed": 1,
        "thinking": None,
    }
    assert under_api_names(settings) == {"previous_response_id": "r", "max_tokens": 9, "text": "t"}


def test_an_sdk_object_equals_its_stored_form():
    stored = {"role": "assistant", "tool_calls": [CALL]}
    assert digest(ChatCompletionMessage.model_validate(stored)) == digest(stored) is not None


def test_whatever_reaches_the_prompt_counts():
    def tool():
        """One."""

    def other():
        """One."""

    variants = [
        digest("Q"),
        digest(assistant("Q")),
        digest(user("Q") | {"name": "n"}),
        digest("Q", system="S"),
        digest("Q", thinking={"type": "on"}),
        digest("Q", extra_headers={"anthropic-beta": "context-1m"}),
        digest("Q", thinking={"type": "off"}),
        digest(user([{"type": "text", "value": "Q"}])),
        digest(user([{"type": "text", "value": "R"}])),
        digest("Q", tools=[CALL]),
        digest("Q", tools=[tool]),
        digest("Q", response_format=TextBlock),
        digest("Q", tools=[TextBlock]),
        digest("Q", tools=[other]),
        digest(user(["Q", "R"])),
        digest("Q", extra_body={"options": {"num_ctx": 9}}),
        digest(user([{"type": "text", "text": "Q", "citations": [1]}])),
        digest(user([{"type": "thinking", "text": "Q"}])),
        digest(user([7])),
        digest("Q", plugins=[{"id": "file-parser"}], system="T"),
        digest(user([{"type": "json", "value": {2025: 1}}])),
        digest(user([{"type": "json", "value": {2026: 1}}])),
        digest(user([{"type": "json", "value": PurePath("a")}])),
        digest("caf\udce9"),
    ]
    assert len(set(variants) - {None}) == len(variants)


@pytest.mark.parametrize(
    "request_",
    [
        {"input": "Q", "previous_response_id": "r"},
        {"input": "Q", "truncation": "auto"},
        {"input": "Q", "plugins": [{"id": "web"}]},
        {"input": "Q", "web_search_options": {}},
        {"messages": ["Q"], "context_management": {"edits": []}},
        {"messages": ["Q"], "extra_body": {"transforms": ["middle-out"]}},
        {"messages": ["Q"], "extra_body": {"plugins": [{"id": "context-compression"}]}},
        {"contents": "Q", "config": {"cached_content": "c"}},
        {"input": [{"type": "item_reference", "id": "i"}]},
        {"messages": [assistant([{"type": "compaction"}])]},
        {"messages": [user([io.BytesIO(b"unread")])]},
        {"messages": [user([2**70])]},
        {"messages": []},
        {"question": "Q"},
    ],
)
def test_a_request_that_hides_part_of_its_prompt_has_no_digest(request_):
    assert draft_of(request_, [1]).digests is None
