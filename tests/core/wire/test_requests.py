import copy

import pytest

from routefit_core.references.citing import entering_positions
from routefit_core.wire.messages import Entry, Speaker, read_entry
from routefit_core.wire.prompts import read_request, read_settings
from routefit_core.wire.replies import StreamSoFar
from tests.support.provider import assistant, chunk, user
from tests.support.simulation import prompt_of

B = "@[](session:b)"
RESULT = {"type": "tool_result", "content": B}
SYSTEM = {"role": "system", "content": B}


def is_user_turn(message):
    return read_entry(message).speaker is Speaker.USER


def has_images(request):
    return prompt_of(request).has_images


def request_problem(request):
    return read_request(request).swap().value_or(None)


def text(value, kind="text"):
    return {"type": kind, "text": value}


@pytest.mark.parametrize(
    ("key", "before", "after"),
    [
        ("messages", [SYSTEM, user("Q") | {"name": "n"}, SYSTEM], [SYSTEM, user("BLOCK\n\nQ") | {"name": "n"}, SYSTEM]),
        ("messages", [user([RESULT, text("Q")])], [user([RESULT, text("BLOCK"), text("Q")])]),
        ("messages", [user([{"text": "Q"}]) | {"name": None}], [user([{"text": "BLOCK"}, {"text": "Q"}])]),
        ("messages", [user("P"), user("Q")], [user("P"), user("BLOCK\n\nQ")]),
        ("input", "Q", "BLOCK\n\nQ"),
        ("input", "Why?", "BLOCK\n\nWhy?"),
        ("input", [user([{"type": "input_image"}])], [user([text("BLOCK", "input_text"), {"type": "input_image"}])]),
        ("contents", ({"parts": ["Q"]},), [{"parts": ["BLOCK", "Q"]}]),
    ],
)
def test_a_block_joins_the_entering_message_in_its_own_format(key, before, after):
    request = {key: copy.deepcopy(before), "seed": 1}
    prompt = prompt_of(request)
    assert prompt.with_prefix(entering_positions(prompt)[0], "BLOCK").request == {key: after, "seed": 1}
    assert request[key] == before


def test_tool_results_in_the_user_s_role_are_no_user_turn():
    for result in (RESULT, {"toolResult": {"a": 1}}, {"functionResponse": {"a": 1}}):
        assert not is_user_turn(user([result]))
        assert is_user_turn(user([result, text("and")]))


@pytest.mark.parametrize(
    "message",
    [
        user([text("Q"), {"type": "image_url"}]),
        user([{"type": "tool_result", "content": [{"type": "image"}]}]),
        {"type": "function_call_output", "output": [{"type": "input_image"}]},
        {"parts": [{"inlineData": {"mimeType": "image/png"}}]},
        {"parts": [{"file_data": {"mime_type": "image/png"}}]},
        user([{"image": {"source": {}}}]),
        user("Q") | {"images": ["..."]},
    ],
)
def test_images_are_found_in_every_format(message):
    assert has_images({"messages": [user("first"), message]})
    assert not has_images({"contents": [user("image"), {"parts": [{"inlineData": {"mimeType": "audio/wav"}}]}]})


def test_a_tool_s_own_data_is_no_image():
    data = [{"image": "nginx:1.27"}, {"type": "image"}]
    assert not has_images(
        {"messages": [{"type": "tool-return", "content": data}, user(data[:1]), user([{"content": data}])]}
    )


def test_the_requested_output_is_read_under_each_name():
    for settings in (
        {"max_tokens": None, "max_completion_tokens": 9},
        {"inferenceConfig": {"maxTokens": 9}},
        {"n_predict": 9, "max_tokens": 99},
    ):
        assert read_settings(settings).output_tokens == 9
    assert read_settings({"options": {"num_predict": -1}}).output_tokens is None


def test_a_request_that_cannot_be_routed_names_its_cause():
    assert str(request_problem([])).endswith("{'messages': [...]}, not list")
    assert "'input' is an iterator" in str(request_problem({"input": iter([])}))
    assert request_problem({"stream": True}) is request_problem({"input": []}) is None


def test_a_stream_has_begun_at_its_first_content_or_unknown_event():
    def start(**block):
        return {"type": "content_block_start", "content_block": block}

    quiet = [
        {"choices": [{"text": ""}]},
        chunk(),
        chunk(assistant("")),
        {"type": "ping"},
        {"messageStart": {}},
        start(type="thinking"),
        start(type="text", text=""),
    ]
    begun = [
        chunk(assistant("a")),
        chunk({"tool_calls": [{}]}),
        {"choices": [{"text": "a"}]},
        start(type="tool_use"),
        start(type="text", text="a"),
        "a",
    ]
    assert {StreamSoFar().after(event).has_content for event in quiet} == {False}
    assert {StreamSoFar().after(event).has_content for event in begun} == {True}
    assert StreamSoFar().after(chunk(error={"message": "down"})).refusal


@pytest.mark.parametrize(
    ("message", "entry"),
    [
        ({"role": "developer", "content": "S"}, Entry(Speaker.SYSTEM, ("S",))),
        ({"role": "tool", "content": "T"}, Entry(Speaker.TOOL, results=("T",))),
        ({"type": "function_call_output", "output": [text("T"), text("U")]}, Entry(Speaker.TOOL, results=("T\nU",))),
        (user([{"type": "tool_result", "content": [text("T")]}, text("Q")]), Entry(Speaker.USER, ("Q",), ("T",))),
        (user([{"toolResult": {"content": [{"text": "T"}]}}]), Entry(Speaker.TOOL, results=("T",))),
        ({"parts": [{"functionResponse": {"response": {"result": "T"}}}]}, Entry(Speaker.TOOL, results=("T",))),
        ({"type": "function_call", "name": "f", "arguments": "{}"}, Entry(Speaker.ASSISTANT, calls=("f({})",))),
        (assistant(None) | {"tool_calls": [{"function": {"name": "f"}}]}, Entry(Speaker.ASSISTANT, calls=("f()",))),
        (assistant([{"type": "tool_use", "name": "f", "input": 1}]), Entry(Speaker.ASSISTANT, calls=("f(1)",))),
        ({"type": "reasoning", "content": [text("R")]}, Entry(Speaker.ASSISTANT, has_reasoning=True)),
        (assistant([{"type": "thinking"}, text("A")]), Entry(Speaker.ASSISTANT, ("A",), has_reasoning=True)),
        ({"role": "model", "parts": [{"text": "R", "thought": True}]}, Entry(Speaker.ASSISTANT, has_reasoning=True)),
        (assistant("A") | {"reasoning_content": "R"}, Entry(Speaker.ASSISTANT, ("A",), has_reasoning=True)),
    ],
)
def test_every_api_s_message_is_read_into_the_same_facts(message, entry):
    assert read_entry(message) == entry
