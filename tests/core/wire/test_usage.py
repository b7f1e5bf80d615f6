from types import SimpleNamespace

import pytest
from anthropic.types import Message
from openai.types.chat import ChatCompletionChunk

from routefit_core import Usage, read_usage
from routefit_core.wire.usage import NO_USAGE

CACHED = {"input_tokens": 10, "cache_read_input_tokens": 80, "cache_creation_input_tokens": 10}
START = {"type": "message_start", "message": {"usage": CACHED}}
COHERE = {"billed_units": {"input_tokens": 30}, "tokens": {"input_tokens": 100.0, "output_tokens": 12}}
INTERACTION = {"total_input_tokens": 100, "total_cached_tokens": 80, "total_tool_use_tokens": 0}


def delta(**usage):
    return {"type": "message_delta", "usage": usage}


HUNDREDS = {
    "chat": {"usage": {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 80}, "total_tokens": 999}},
    "chat through a gateway": {"usage": {"prompt_tokens": 100, "cache_read_input_tokens": 80}},
    "chat, all cached": {"usage": {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 100}}},
    "chat, cache beside": {"usage": {"prompt_tokens": 49, "prompt_tokens_details": {"cached_tokens": 51}}},
    "chat, only the cache": {"usage": {"prompt_tokens": 0, "prompt_tokens_details": {"cached_tokens": 100}}},
    "responses, cache beside": {"usage": {"input_tokens": 20, "input_tokens_details": {"cached_tokens": 80}}},
    "chat stream": [{"usage": None}, {"usage": {"prompt_tokens": 100}}, {"usage": {"prompt_tokens": 0}}],
    "usage in a choice": [{"choices": [{"usage": {"prompt_tokens": 100}}, {"usage": {"prompt_tokens": 5}}]}],
    "groq stream": [ChatCompletionChunk.construct(choices=[], x_groq={"usage": {"prompt_tokens": 100}})],
    "responses": {"usage": {"input_tokens": 100, "input_tokens_details": {}, "cache_read_input_tokens": 80}},
    "responses stream": [{"response": {"usage": None}}, {"response": {"usage": {"input_tokens": 100}}}],
    "a tool that the client runs": {"output": [{"type": "tool_search_call", "execution": "client"}], "usage": CACHED},
    "anthropic": {"usage": CACHED | {"server_tool_use": {"web_search_requests": 0}}},
    "anthropic, all cached": {"usage": {"input_tokens": 0, "cache_read_input_tokens": 100}},
    "anthropic object": Message.construct(usage=CACHED, content=[{"type": "text", "text": "hi"}]),
    "anthropic stream": [START, delta(output_tokens=5, input_tokens=None)],
    "a stream that opens with an estimate": [{"message": {"usage": {"input_tokens": 7}}}, delta(input_tokens=100)],
    "one pass": {"usage": CACHED | {"iterations": [CACHED | {"type": "message"}]}},
    "gemini": [{"usageMetadata": {"promptTokenCount": n, "cachedContentTokenCount": 80}} for n in (170, 100)],
    "gemini sdk": {"usage_metadata": {"prompt_token_count": 100, "tool_use_prompt_token_count": None}},
    "bedrock": [{"metadata": {"usage": {"inputTokens": 10, "cacheReadInputTokens": 80, "cacheWriteInputTokens": 10}}}],
    "numbers as other encoders write them": {"usage": {"input_tokens": 20.0, "cache_read_input_tokens": "80"}},
    "a plain object": SimpleNamespace(usage=SimpleNamespace(input_tokens=100), choices=[object()]),
    "gemini long decode": {"usage_metadata": {"prompt_token_count": 900, "initial_prompt_token_count": 100}},
    "gemini long decode stream": [
        {"usage_metadata": {"prompt_token_count": 100, "initial_prompt_token_count": 100}},
        {"usage_metadata": {"prompt_token_count": 900, "initial_prompt_token_count": None}},
    ],
    "gemini short decode": {"usage_metadata": {"prompt_token_count": 100, "initial_prompt_token_count": None}},
    "interactions": {"steps": [{"type": "function_call"}], "usage": INTERACTION},
    "interactions stream": [{"step": {"type": "thought"}}, {"interaction": {"usage": INTERACTION}}],
    "cohere": {"usage": COHERE | {"cached_tokens": 80}},
    "cohere stream": [{"type": "content-delta", "delta": {}}, {"type": "message-end", "delta": {"usage": COHERE}}],
    "cohere v1 stream": [{"event_type": "stream-end", "response": {"meta": COHERE}}],
    "invoke model": {"amazon-bedrock-invocationMetrics": {"inputTokenCount": 20, "cacheReadInputTokenCount": 80}},
    "ollama": {"done": True, "prompt_eval_count": 100},
    "llama.cpp": {"tokens_evaluated": 100, "tokens_cached": 80, "timings": {"prompt_n": 20, "cache_n": 80}},
    "llama.cpp timings": {"timings": {"prompt_n": 20, "cache_n": 80}},
    "one model": {"usage": {"prompt_tokens": 100}, "usage_breakdown": {"models": [{}]}},
}


@pytest.mark.parametrize("name", HUNDREDS)
def test_cached_tokens_count_once(name):
    assert read_usage(HUNDREDS[name]).unwrap() == Usage(100, as_sent=True)


@pytest.mark.parametrize("last", ["message", "fallback_message"])
def test_of_several_passes_the_last_is_reported_but_not_as_sent(last):
    passes = [
        {"type": "message", "input_tokens": 7},
        CACHED | {"type": last},
        {"type": "advisor_message", "input_tokens": 9},
    ]
    assert read_usage([START, delta(input_tokens=999, iterations=passes), {}]).unwrap() == Usage(100, as_sent=False)
    compacted = {"content": [{"type": "compaction"}], "usage": {"iterations": [{"type": "compaction"}, passes[1]]}}
    assert read_usage(compacted).unwrap() == Usage(100, as_sent=False)


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        ({"usage": CACHED, "content": [{"type": "text"}, {"type": "server_tool_use"}]}, "is a sum"),
        ([START, {"content_block": {"type": "mcp_tool_use"}}, delta(output_tokens=1)], "is a sum"),
        ({"usage": CACHED | {"server_tool_use": {"web_search_requests": 1}}}, "is a sum"),
        ({"usage": CACHED, "output": [{"type": "web_search_call"}]}, "is a sum"),
        ({"usage": CACHED, "output": [{"type": "tool_search_call", "execution": "server"}]}, "is a sum"),
        ({"usage": CACHED | {"iterations": [{"type": "compaction"}]}}, "is a sum"),
        (
            {"usage": {"iterations": [CACHED | {"type": "message"}]}, "content": [{"type": "server_tool_use"}]},
            "is a sum",
        ),
        ({"usageMetadata": {"promptTokenCount": 5, "toolUsePromptTokenCount": 9}}, "is a sum"),
        ({"usage": {"prompt_tokens": 9}, "usage_breakdown": {"models": [{}, {}]}}, "is a sum"),
        ({"usage_metadata": {"initial_prompt_token_count": 5, "tool_use_prompt_token_count": 9}}, "is a sum"),
        ({"usage": INTERACTION | {"total_tool_use_tokens": 9}}, "is a sum"),
        ({"usage": INTERACTION, "outputs": [{"type": "url_context_call"}]}, "is a sum"),
        ([{"step": {"type": "google_search_call"}}, {"interaction": {"usage": INTERACTION}}], "is a sum"),
        ({"usage": {"billed_units": {"input_tokens": 30}, "tokens": None}}, "no prompt count"),
        ({"usage": {"prompt_tokens": 0}}, "zero or invalid"),
        ({"usage": {"prompt_tokens": True}}, "zero or invalid"),
        ({"usage": {"input_tokens": 9, "cache_read_input_tokens": -1}}, "zero or invalid"),
        ({"usage": {"prompt_tokens": "n/a"}}, "zero or invalid"),
        ({"usage": {"prompt_tokens": 1.5}}, "zero or invalid"),
        ({"usage": {"prompt_tokens": "9" * 9_999}}, "zero or invalid"),
        ({"usage": {"total_tokens": 9}}, "no prompt count"),
        ([], "no prompt count"),
        ("ok", "no prompt count"),
    ],
)
def test_sums_zeros_and_absences_are_unknown_with_the_reason(response, reason):
    assert str(read_usage(response).failure()).endswith(reason)


@pytest.mark.parametrize("usage", [COHERE, INTERACTION | {"total_output_tokens": 5, "total_thought_tokens": 7}])
def test_the_output_count_includes_thoughts(usage):
    assert NO_USAGE.after({"usage": usage}).output_tokens == 12
