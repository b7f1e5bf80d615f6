import errno
import io
import json
import urllib.error
from types import SimpleNamespace

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from routefit_core import Refusal, RefusalKind, read_refusal
from routefit_core.wire.refusals import MAX_BODY_CHARS, read_error, refusal_in

OVERFLOW, RATE, OUTPUT, PAYLOAD, OTHER = RefusalKind
TOO_LONG = "prompt is too long: 9000 tokens > 8192 maximum"
WINDOW = "This model's maximum context length is 8192 tokens. However, "
OVERFLOWS = [
    (TOO_LONG, 9000, 8192),
    ("This chat requires about 9000 tokens, but the context window of this model is 8192.", 9000, 8192),
    ("Input tokens length is 9000. The range of total length should be [1, 8192]", 9000, 8192),
    ("Range of total length should be less than or equal to 8192", None, 8192),
    ("Prompt length (9000) exceeds the configured input length (8192)", 9000, 8192),
    (WINDOW + "your messages resulted in 9,000 tokens (8800 in the messages, 200 in the functions).", 9000, 8192),
    (
        WINDOW + "you requested 9500 tokens (8000 in the messages, 1000 in the functions, and 500 in the completion).",
        9000,
        8192,
    ),
    (WINDOW + "you requested about 9000 tokens (8000 of text input, 1000 of image input).", 9000, 8192),
    (WINDOW + "you requested 9000 tokens in the messages, Please reduce the length.", 9000, 8192),
    (WINDOW + "you requested 9500 tokens.", None, 8192),
    (WINDOW + "your prompt contains 90000 characters.", None, 8192),
    (
        "You passed 9000 input tokens and requested 0. However, the model's context length is only 8192 tokens",
        9000,
        8192,
    ),
    ("input length and `max_tokens` exceed context limit: 7000 + 2000 > 8192", 7000, 8192),
    ("The input token count (9000) exceeds the maximum number of tokens allowed (8192).", 9000, 8192),
    ("Unable to submit request because the input token count is 9000 but model only supports up to 8192.", 9000, 8192),
    ("Too many input tokens. Max input tokens: 8192, request input token count: 9000", 9000, 8192),
    ("Input length (9000 tokens) exceeds the maximum allowed length (8192 tokens).", 9000, 8192),
    ("Input length 9000 exceeds the maximum allowed input length of 8192 tokens.", 9000, 8192),
    ("Prompt has 9000 tokens, but the configured context size is 8192 tokens", 9000, 8192),
    ("request (9000 tokens) exceeds the available context size (8192 tokens), try increasing it", 9000, 8192),
    ("invalid params, context window exceeds limit (2013)", None, None),
    ("prompt too long; exceeded max context length by 808 tokens", None, None),
    ("The conversation does not fit in the 8k context window", None, None),
    ("Input exceeds the context length of 8.5k", None, None),
    ("Sorry, this history is larger than what 8192 tokens can hold", None, None),
    ("model_context_window_exceeded", None, None),
    ("length of prompt_tokens (9000) must be less than max_seq_len (8192).", 9000, 8192),
    (
        "total number of tokens (prompt and prediction) cannot exceed 8192 - received 9000. Use a smaller max_tokens",
        None,
        8192,
    ),
    ("Input token limit exceeded", None, None),
    ("输入长度超过模型限制", None, None),
    (f"{TOO_LONG}; then: prompt is too long: 9000 tokens > 4096 maximum", 9000, None),
    ("prompt is too long: 0 tokens > 0 maximum", None, None),
    ("Failing: prompt 9000 > 8192 maximum context length.", 9000, 8192),
    ("The number of prompt tokens should be at most 8192, but got 9000.", 9000, 8192),
    ("The tokens in the request exceed the model's allowance", None, None),
    ("Error: max tokens of 8192 exceeded.", None, 8192),
    ("model max length exceeded, max length: 8192", None, 8192),
    ("You passed 90000 input characters, but the context length is only 8192 tokens.", None, 8192),
    ("Your prompt (length 8192) plus the number of requested output tokens is larger than we allow", 8192, None),
    ("Text is longer than the maximum sequence length (9000 > 8192)", 9000, 8192),
    ("The maximum context length for acme-3.1 is 8192. Please reduce the length of the messages.", None, 8192),
    ("Prompt token count of 9000 exceeds max token count of 8192.", 9000, 8192),
    ("Input tokens (9000) exceed the limit by 808", 9000, None),
    ("The sum of output and input tokens (9000) exceeds the context window", None, None),
    ("prompt_tokens + max_tokens must be <= 8192", None, None),
    ("max_tokens (500) plus the prompt cannot exceed the window", None, None),
    ("Input and output tokens together exceed the context length of 8192 tokens", None, 8192),
    ("max_tokens: 2000 > context_window: 8192 - input_tokens: 7000", 7000, 8192),
    ("Sequence length (9000) exceeds what the context window holds", None, None),
    ("The current context length is 9000 tokens, more than the context window", None, None),
    ("Sorry, the prompt (9000 tokens) is too long and exceeds the limit of 8192", 9000, 8192),
    ("The prompt exceeds max_tokens: 9000 > 8192", None, None),
    ("Your input tokens (9000) has exceeded max_prompt_tokens (8192)", 9000, 8192),
    ("total tokens exceeds the model's max", None, None),
    ('The prompt exceeds the context window. Cause: {"message": "max_tokens must be at least 1"}', None, None),
    ("Model 'My Local Model' can't do it: " + TOO_LONG, 9000, 8192),
    ("请求超出模型最大上下文", None, None),
]
LOOK_ALIKES = [
    (413, "Request too large on tokens per minute (TPM): Limit 6000, Requested 9000, reduce your message size", RATE),
    (400, "ThrottlingException: Too many tokens, please wait before trying again.", RATE),
    (400, "Input tokens exceed your daily limit", RATE),
    (429, TOO_LONG, RATE),
    (402, "Prompt tokens limit exceeded: 9000 > 8192", OTHER),
    (400, "max_tokens must be at least 1, got -5", OTHER),
    (400, "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16", OTHER),
    (400, "max_tokens must be greater than 0", OTHER),
    (400, "Unsupported parameter: 'max_tokens' is not supported with this model.", OTHER),
    (400, "total message size 5943865 exceeds limit 2097152", PAYLOAD),
    (400, "Request payload size exceeds the limit: 20971520 bytes.", PAYLOAD),
    (413, "", PAYLOAD),
    (400, "Invalid 'messages[0].content': string too long. Expected a string with maximum length 1048576", OTHER),
    (400, "messages.1.tool_use.name is too long: exceeds the maximum length", OTHER),
    (500, "Context size has been exceeded.", OTHER),
    (504, TOO_LONG, OTHER),
    (500, "context deadline exceeded while waiting for first token", OTHER),
    (503, "Too many input tokens are being processed, try again later", OTHER),
    (403, "Your message limit exceeded: 500 tokens remaining", OTHER),
    (500, "[Errno 90] Message too long", OTHER),
    (500, "User-specified max_model_len (200000) is greater than the derived max_model_len (8192)", OTHER),
    (400, "1 validation error: {'msg': 'Bad', 'input': {'content': 'maximum context length is 512 tokens?'}}", OTHER),
    (400, "Your input exceeds the maximum number of images (20) for this context window", OTHER),
    (529, "Overloaded", OTHER),
]
OUTPUT_LIMITS = [
    ("max_tokens: 9000 > 8192, which is the maximum allowed number of output tokens", 8192),
    ("max_tokens (9000) exceeds the model's context length (8192)", 8192),
    ("too many tokens: max tokens must be less than or equal to 4096, the maximum output for this model", 4096),
    ("Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", 8192),
    ("field MaxTokens invalid, should be in [1, 8193)", 8192),
    ("maxOutputTokens value of 9000 is outside the range from 1 (inclusive) to 8193 (exclusive)", 8192),
    ("max_tokens must be less than 8193", 8192),
    ("`max_new_tokens` must be <= `8192`, not 9000", 8192),
    ("Too much. We checked, and this model supports at most 8,192 output tokens.", 8192),
    ("Invalid 'max_tokens': integer above maximum value. Expected a value <= 8192, but got 9000 instead.", 8192),
    ("max_tokens cannot exceed the configured output limit of 8192", 8192),
    ("max_completion_tokens=9000 cannot be greater than max_model_len=8192.", 8192),
    ("The maximum tokens you requested exceeds the model limit of 8192. Use a value lower than 8192.", 8192),
    ("#/max_gen_len: 9000 is not less or equal to 8192", 8192),
    (
        "1 validation error detected: Value '9000' at 'maxTokens' failed to satisfy constraint: "
        "Member must have value less than or equal to 8192",
        8192,
    ),
    ('{"detail": [{"loc": ["body", "max_tokens"], "msg": "Input should be less than or equal to 8192"}]}', 8192),
    ("max_tokens参数非法：限制数值范围[1,8192]", 8192),
    ("max_tokens must be between 1 and 8192 (inclusive)", 8192),
    ("max_tokens must be between 1 and 8192", None),
    ("max_tokens is too large: 9000", None),
    ("max_tokens must be <= 8k", None),
    ("max_tokens exceeds the limit by 808", None),
    ("max_tokens exceeds the remaining limit of 300", None),
    ("max_tokens must be <= 8192; max_tokens must be <= 4096", None),
]
ECHOES = [
    'Bad turn: {"role": "user", "content": "%s"}',
    "Bad turn: {'role': 'USER', 'message': '%s'}",
    'Bad turn: [{"type": "text", "text": "%s',
    'Bad turn: {\\"text\\": \\"%s\\"}',
    'Tool arguments: {"error": {"message": "%s"}}',
    'Missing tool call id: {"message": "%s"}',
    'Cannot serve this. Request body: {"message": "%s"}',
    "Invalid value: '%s'. Supported values are 'a' and 'b'.",
    "Invalid value: 'the users' view is that %s'.",
    "Failed to parse input at pos 3: %s",
    "parse error at line 1, column 9; last read: %s",
    "Unknown role: %s",
    "unknown variant `%s`, expected `text`",
    "Expected an object, got '%s'",
    "'it's so: %s' is not one of the choices",
    "No tool is called “%s”.",
]
GATEWAYS = [
    "Upstream answered 400 Bad Request: %s (trace 7)",
    "400 INVALID_ARGUMENT. %s",
    "Failed to parse the upstream response: %s",
    "The gateway's backend failed, got %s",
    "Could not process your request: %s",
    "AcmeException - b'%s'",
    "data: %s\n\n",
]


@pytest.mark.parametrize(("message", "prompt", "limit"), OVERFLOWS)
def test_an_overflow_gives_only_the_numbers_that_it_states(message, prompt, limit):
    assert read_refusal(400, {"error": {"message": message}}) == Refusal(OVERFLOW, 400, prompt, limit)


@pytest.mark.parametrize(
    ("status", "message", "kind"),
    [
        (401, "This model supports only 32K context.", OVERFLOW),
        (401, "This model supports only 2 keys.", OTHER),
        (401, "max_tokens must be at most 4096", OTHER),
        (500, "template: no user query found in messages", OVERFLOW),
        (500, "no user found", OTHER),
    ],
)
def test_an_overflow_may_come_as_a_lack_of_permission_or_a_fault_of_the_server(status, message, kind):
    assert read_refusal(status, {"error": {"message": message}}) == Refusal(kind, status)


@pytest.mark.parametrize(("status", "message", "kind"), LOOK_ALIKES)
def test_a_look_alike_is_no_overflow_and_has_no_numbers(status, message, kind):
    assert read_refusal(status, {"error": {"message": message}}) == Refusal(kind, status)


@pytest.mark.parametrize(("message", "cap"), OUTPUT_LIMITS)
def test_an_output_limit_gives_only_the_cap_that_it_states(message, cap):
    assert read_refusal(400, {"error": {"message": message}}) == Refusal(OUTPUT, 400, output_cap_tokens=cap)


def test_a_count_of_at_least_so_many_is_marked_as_a_lower_bound():
    message = WINDOW + "your prompt contains at least 8000 input tokens, for a total of at least 8193 tokens."
    assert read_refusal(400, message) == Refusal(OVERFLOW, 400, 8000, 8192, prompt_is_lower_bound=True)
    assert read_refusal(400, f"{message} {TOO_LONG}") == Refusal(OVERFLOW, 400, None, 8192)


@pytest.mark.parametrize("echo", ECHOES)
@pytest.mark.parametrize("words", [TOO_LONG, "max_tokens must be <= 5", "rate limit", "context_length_exceeded here"])
def test_text_quoted_from_the_request_gives_no_kind_and_no_number(echo, words):
    body = {"error": {"message": echo % words}}
    for form in (body, json.dumps(body), f"Error code: 400 - {body}"):
        assert read_refusal(400, form) == Refusal(OTHER, 400)
    assert read_refusal(400, f"{WINDOW}see this. {echo % words}") == Refusal(OVERFLOW, 400, None, 8192)


def test_a_quoted_name_is_not_an_error_code():
    assert read_refusal(404, "The model `context_length_exceeded` does not exist").kind is OTHER
    assert read_refusal(400, "Failed with code 'context_length_exceeded'").kind is OVERFLOW


@pytest.mark.parametrize("gateway", GATEWAYS)
def test_an_error_that_a_gateway_wraps_is_read(gateway):
    upstream = json.dumps({"error": {"message": TOO_LONG}, "input": "maximum context length is 5 tokens"})
    for text in (upstream, upstream.replace(">", "\\u003e"), upstream.replace('"', '\\"'), upstream[:68]):
        assert read_refusal(502, {"message": gateway % text}) == Refusal(OVERFLOW, 502, 9000, 8192)


@given(st.lists(st.sampled_from([*"{}[]:,'\"`\\ ", '{"', "message", "error", "\\u12", "7"])).map("".join))
def test_no_broken_quoting_raises(text):
    assert read_refusal(400, text) == Refusal(OTHER, 400)


@given(
    st.lists(
        st.sampled_from(
            [lambda body: {"error": body}, lambda body: [body], lambda body: {"detail": body}, json.dumps, repr]
        ),
        max_size=4,
    )
)
def test_no_envelope_changes_the_result(wrappers):
    body = "the\nprompt is  too long:\n9000 tokens > 8192 maximum"
    for wrap in wrappers:
        body = wrap(body)
    assert read_refusal(503, body) == Refusal(OVERFLOW, 503, 9000, 8192)


def test_numbers_in_fields_and_bodies_in_bytes_are_read():
    body = {"error": {"type": "exceed_context_size_error", "n_prompt_tokens": 9000, "n_ctx": 8192}}
    for form in (body, json.dumps(body), b"\xff" + json.dumps(body).encode()):
        assert read_refusal("400", form) == Refusal(OVERFLOW, None, 9000, 8192)


def test_an_echo_of_the_user_s_words_is_not_the_provider_s():
    body = {"detail": [{"msg": "Field required", "input": {"content": TOO_LONG}}]}
    assert read_refusal(422, body).kind is read_refusal(422, json.dumps(body)).kind is OTHER


def test_a_body_past_the_limits_is_judged_by_its_status_alone():
    looped = {"message": TOO_LONG}
    looped["error"] = looped
    assert read_refusal(400, TOO_LONG.ljust(MAX_BODY_CHARS)).kind is OVERFLOW
    assert read_refusal(400, [TOO_LONG] * 999).kind is OVERFLOW
    for body in (
        TOO_LONG.ljust(MAX_BODY_CHARS + 1),
        [TOO_LONG] * 1_000,
        [TOO_LONG, " " * MAX_BODY_CHARS],
        looped,
        "[" * 50_000,
        "\ud800",
    ):
        assert read_refusal(400, body).kind is OTHER


def test_provider_and_connection_errors_are_told_from_bugs():
    def error(name, message="", **attributes):
        return type(name, (Exception,), attributes)(message)

    response = httpx.Response(400, text=TOO_LONG)
    unread = httpx.Response(413, content=iter([b""]))
    for overflow in (
        httpx.HTTPStatusError("", request=None, response=response),
        error("Anything", TOO_LONG, status_code=400),
        error("APIError", TOO_LONG, code=400, response=SimpleNamespace(text=print)),
        error("RequestException", response=SimpleNamespace(status_code=400, text=TOO_LONG)),
        error("Anything", status_code=400, body={"message": TOO_LONG}),
        error("ClientError", TOO_LONG, response={"ResponseMetadata": {"HTTPStatusCode": 400}}),
        urllib.error.HTTPError("", 400, TOO_LONG, None, io.BytesIO()),
    ):
        assert read_error(overflow) == Refusal(OVERFLOW, 400, 9000, 8192)
    assert read_error(httpx.HTTPStatusError("", request=None, response=unread)) == Refusal(PAYLOAD, 413)
    for outage in (
        ConnectionResetError(),
        OSError(errno.EHOSTUNREACH, ""),
        TimeoutError(),
        httpx.ConnectError(""),
        error("APIError", code=1261),
    ):
        assert read_error(outage) == Refusal(OTHER)
    for bug in (KeyError(TOO_LONG), FileNotFoundError(), error("Mine", code=400), error("Mine", status_code=0)):
        assert read_error(bug) is None


def test_broken_json_is_the_provider_s_fault_and_its_text_is_not_read():
    assert read_error(json.JSONDecodeError(TOO_LONG, TOO_LONG, 0)) == Refusal(OTHER)
    assert read_error(ValueError(TOO_LONG)) is None


def test_an_error_under_http_200_is_found():
    for failed in (
        {"error": {"message": TOO_LONG, "code": "x"}},
        [{"type": "response.created"}, {}, {"type": "response.failed", "response": {"error": {"message": TOO_LONG}}}],
        {"type": "error", "message": TOO_LONG},
        {"object": "error", "message": TOO_LONG},
        {"choices": None, "base_resp": {"status_code": 2013, "status_msg": TOO_LONG}},
        {"choices": [{"error": {"message": TOO_LONG}}]},
        {"validationException": {"message": TOO_LONG}},
    ):
        assert refusal_in(failed) == Refusal(OVERFLOW, 200, 9000, 8192)
    assert refusal_in({"error": {"code": 429}}) == Refusal(RATE, 429)
    assert refusal_in({"error": {"code": 1261}}) == Refusal(OTHER, 200)
    assert [
        refusal_in(fine)
        for fine in (
            {"error": None, "message": TOO_LONG},
            {"base_resp": {"status_code": 0}, "choices": [{}]},
            TOO_LONG,
            [],
        )
    ] == [None] * 4
