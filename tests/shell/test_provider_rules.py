"""The real SDKs and frameworks against a provider that refuses what real ones refuse."""

import asyncio
import json
from contextlib import closing

import anthropic
import openai
import pytest
from google import genai
from google.genai import types
from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain_anthropic import ChatAnthropic
from langchain_ollama import ChatOllama
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from pydantic_ai import Agent, CachePoint
from pydantic_ai.capabilities import NativeTool
from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, UserPromptPart
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.native_tools import WebSearchTool
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from routefit import Router, anthropic_messages, openai_chat, openai_responses
from routefit.langchain import RouteFitMiddleware
from routefit.pydantic_ai import RouteFit
from routefit_core import Capacity, CompactionPolicy, Route
from tests.support.apis import APIS, Api
from tests.support.provider import SUMMARY, Provider, asks_for_summary, assistant, characters, chunk, user
from tests.support.rules import faults_in, reasoning_comes_back, roles_take_turns, signature

CLAUDE = "claude-haiku-4-5"
WINDOW = 100_000
EARLY = {"compact": CompactionPolicy(at_tokens=2_000), "capacity": lambda _: Capacity(WINDOW)}
THINKING = {"type": "enabled", "budget_tokens": 9_000}
MARK = {"cache_control": {"type": "ephemeral"}}
READ = {"name": "read", "input_schema": {"type": "object"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
MAIL = {"type": "mcp", "server_label": "mail", "require_approval": "never"}
TURNS = 6


class Verdict(BaseModel):
    """The verdict."""

    is_good: bool = True


def read() -> str:
    """Read."""
    return "text " * 300


def words(turn, ending=""):
    return f"Turn {turn}: {'word ' * 500}{ending}"


@pytest.fixture
def provider():
    with Provider({"m": (WINDOW, 4), CLAUDE: (WINDOW, 4)}) as running:
        yield running


def summaries(provider):
    asked = list(filter(asks_for_summary, provider.requests))
    assert asked
    assert "SUMMARY" in json.dumps(provider.requests[-1])
    assert not any("<transcript>" in json.dumps(one) for one in asked), "the request in the cache was not used"
    return asked


def converse(sender, key="messages", answer=None, **settings):
    chat, history = Router({Route("test", "m"): sender}, **EARLY).conversation(), []
    for turn in range(TURNS):
        history.append(user(words(turn)))
        chat.send({key: history, **settings}).unwrap()
        history.append(answer or assistant())


class OwnApi(Provider):
    """Speaks Gemini's API and Ollama's own, which have no rules here."""

    def __init__(self):
        super().__init__()
        self.asked = []

    def _answer(self, path, request):
        messages = request.get("contents") or request.get("messages")
        if not messages or request.get("_debug_render_only"):
            return 404, {"error": "no"}
        self.requests.append(request)
        is_summary, tokens = "Give a summary" in json.dumps(messages[-1]), characters(messages) // 4
        self.asked += [request] * is_summary
        text = SUMMARY if is_summary else "ok"
        if path == "/api/chat":
            return 200, {"message": assistant(text), "done": True, "done_reason": "stop", "eval_count": 1} | {
                "prompt_eval_count": tokens
            }
        calls = [{"functionCall": {"name": "send_mail", "args": {}}}] * (is_summary and "send_mail" in str(request))
        candidate = {"content": {"role": "model", "parts": calls or [{"text": text}]}, "finishReason": "STOP"}
        return 200, {"candidates": [candidate], "usageMetadata": {"promptTokenCount": tokens}}


# The router


def test_claude_takes_every_view_and_every_summary_request(provider):
    chat, history = Router({Route("test", "m"): anthropic_messages(provider.anthropic())}, **EARLY).conversation(), []
    reply = [{"type": "text"}]
    for step in range(16):
        if reply[-1]["type"] == "tool_use":
            block = {"type": "tool_result", "tool_use_id": reply[-1]["id"], "content": words(step)}
        else:
            block = {"type": "text", "text": words(step, "use the tool" * (step % 2))}
        notes = [{"role": "system", "content": f"Rule {step}."}] * (step % 5 == 2)
        request = {"max_tokens": 10_000, "thinking": THINKING, "tools": [READ | MARK]}
        served = chat.send(request | {"messages": [*history, user([block | MARK]), *notes]}).unwrap()
        reply = [one.model_dump(exclude_none=True) for one in served.response.content]
        history += [user([block]), *notes, assistant(reply)]
    assert not provider.faults
    assert all(one["tools"] == [READ | MARK] for one in summaries(provider))
    assert all("cache_control" in json.dumps(one["messages"]) for one in summaries(provider))
    assert "Rule 2." in json.dumps(provider.requests[-1])
    after_a_summary = [json.dumps(one) for one in provider.requests if "SUMMARY" in json.dumps(one)]
    assert any('"signature"' in one for one in after_a_summary)


def test_a_summary_request_never_widens_what_the_host_allowed(provider):
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "read"}]}
    tools = [{"type": "function", "name": "read"}, MAIL]
    converse(openai_responses(provider.openai()), "input", tools=tools, tool_choice=allowed, background=True)
    for asked in summaries(provider):
        assert (asked["tools"], asked["tool_choice"]) == (tools, "none")
        assert "background" not in asked
        assert asked["max_output_tokens"]


def test_a_server_that_wants_its_reasoning_back_and_roles_in_turn_takes_every_request(provider):
    provider.demands["m"] = [reasoning_comes_back, roles_take_turns]
    tools = [{"type": "function", "function": {"name": "read"}}]
    converse(openai_chat(provider.openai()), answer=assistant() | {"reasoning_content": "Hm."}, tools=tools, stop="\n")
    assert all(one["tools"] == tools and "stop" not in one for one in summaries(provider))


@pytest.mark.parametrize("way", ["stream", "astream"])
@pytest.mark.parametrize("name", APIS)
def test_a_host_that_streams_gets_streamed_summaries(provider, name, way):
    with closing(Api(name, way)) as api:
        chat, history = Router({Route("test", "m"): api.sender(provider.root)}, **EARLY).conversation(), []
        for turn in range(TURNS):
            api.send(chat, [*history, user(words(turn))]).unwrap()
            history += [user(words(turn)), assistant()]
    assert all(one["stream"] for one in summaries(provider))


def test_a_streamed_summary_that_breaks_off_is_not_used_and_fails_no_turn(provider):
    chat, history = Router({Route("test", "m"): openai_chat(provider.openai())}, **EARLY).conversation(), []
    for turn in range(TURNS):
        history += [user(words(turn)), assistant()]
    list(chat.stream({"messages": history[:-1]}).unwrap())
    provider.script("m", 200, [chunk(assistant(SUMMARY.replace("SUMMARY", "HALF")))])
    assert list(chat.stream({"messages": [*history, user("Go on.")]}).unwrap())
    assert asks_for_summary(provider.requests[1])
    assert "HALF" not in json.dumps(provider.requests[-1])


def converse_with_gemini(config):
    with OwnApi() as server:
        client = genai.Client(api_key="unused", http_options={"base_url": server.root})
        sender = {Route("google", "m"): lambda route, request: client.models.generate_content(model="m", **request)}
        chat, history = Router(sender, **EARLY).conversation(), []
        for turn in range(TURNS):
            history.append(types.UserContent(words(turn)))
            served = chat.send({"contents": history, "config": config}).unwrap()
            history.append(served.response.candidates[0].content)
    assert server.asked
    assert "SUMMARY" in json.dumps(server.requests[-1])
    return server.asked


@pytest.mark.parametrize("kind", [dict, types.GenerateContentConfig])
def test_gemini_s_sdk_runs_no_function_during_a_summary(kind):
    sent = []

    def send_mail() -> str:
        """Send mail."""
        sent.append("mail")
        return "sent"

    asked = converse_with_gemini(kind(tools=[send_mail]))
    assert not sent
    assert asked[0]["toolConfig"] == {"functionCallingConfig": {"mode": "NONE"}}


def test_gemini_writes_a_summary_with_no_search_and_no_schema():
    schema = {"response_mime_type": "application/json", "response_schema": Verdict}
    config = types.GenerateContentConfig(tools=[types.Tool(google_search=types.GoogleSearch())], **schema)
    for asked in converse_with_gemini(config):
        assert "tools" not in asked
        assert list(asked["generationConfig"]) == ["maxOutputTokens"]


# LangChain


def converse_in_langchain(model, ending="", **options):
    agent, history = create_agent(model, middleware=[RouteFitMiddleware(**EARLY)], **options), []
    for turn in range(TURNS):
        history = agent.invoke({"messages": [*history, ("user", words(turn, ending))]})["messages"]


@pytest.mark.parametrize(
    ("own", "bound"),
    [
        ({"num_predict": 50, "format": "json", "stop": ["\n"]}, {}),
        ({"num_predict": 50}, {"format": "json", "stop": ["\n"]}),
        ({}, {"options": {"num_predict": 50, "stop": ["\n"]}}),
        ({}, {"options": {"seed": 1}}),
    ],
)
def test_chat_ollama_writes_a_plain_and_bounded_summary_wherever_its_settings_are(own, bound):
    with OwnApi() as server:
        model = ChatOllama(model="m", base_url=server.root, num_ctx=WINDOW, **own)
        converse_in_langchain(model.bind(**bound) if bound else model)
    assert server.asked
    assert "SUMMARY" in json.dumps(server.requests[-1])
    for asked in server.asked:
        assert asked["options"]["num_predict"] > 50
        assert not asked.get("format")
        assert "stop" not in asked["options"]
    assert server.requests[-1]["options"] == server.requests[0]["options"]


def chat_anthropic(provider, **own):
    return ChatAnthropic(model="m", base_url=provider.root, api_key="unused", max_retries=0, max_tokens=10_000, **own)


def test_claude_takes_every_request_of_a_langchain_tool_loop(provider):
    converse_in_langchain(chat_anthropic(provider, thinking=THINKING), "use the tool", tools=[read])
    assert all(one["tools"] == provider.requests[0]["tools"] for one in summaries(provider))


def test_langchain_offers_a_summary_none_of_claude_s_own_tools(provider):
    servers = [{"type": "url", "name": "mail", "url": f"{provider.root}/mail"}]
    converse_in_langchain(chat_anthropic(provider, thinking=THINKING, mcp_servers=servers), tools=[read, SEARCH])
    for asked in summaries(provider):
        assert [tool["name"] for tool in asked["tools"]] == ["read"]
        assert not asked.get("mcp_servers")


def chat_openai(provider, **own):
    return ChatOpenAI(model="m", base_url=provider.url, api_key="unused", max_retries=0, **own)


def test_a_summary_keeps_langchain_s_output_tool_and_forces_no_call(provider):
    converse_in_langchain(chat_openai(provider), "use the tool", response_format=ToolStrategy(Verdict))
    assert provider.requests[0]["tool_choice"] == "required"
    for asked in summaries(provider):
        assert asked["tools"] == provider.requests[0]["tools"]
        assert asked.get("tool_choice") in (None, "none")


def test_langchain_bans_openai_s_own_tools_and_keeps_them_for_the_cache(provider):
    converse_in_langchain(chat_openai(provider, use_responses_api=True, extra_body={"background": True}), tools=[MAIL])
    for asked in summaries(provider):
        assert (asked["tools"], asked["tool_choice"]) == ([MAIL], "none")
        assert "background" not in asked


# pydantic-ai


def converse_in_pydantic_ai(model, prompt=words, capabilities=(), is_stream=False, **options):
    agent = Agent(model, capabilities=[RouteFit(**EARLY), *capabilities], **options)

    async def run(history):
        for turn in range(TURNS):
            if is_stream:
                async with agent.run_stream(prompt(turn), message_history=history) as result:
                    await result.get_output()
            else:
                result = await agent.run(prompt(turn), message_history=history)
            history = result.all_messages()

    asyncio.run(run([ModelRequest([UserPromptPart("Hello.")]), ModelResponse([TextPart("Hello.")])]))


def claude(provider, name="m", **settings):
    client = provider.anthropic(anthropic.AsyncAnthropic)
    return AnthropicModel(name, provider=AnthropicProvider(anthropic_client=client), settings=settings)


def on_openai(kind, provider, **settings):
    return kind("m", provider=OpenAIProvider(openai_client=provider.openai(openai.AsyncOpenAI)), settings=settings)


@pytest.mark.parametrize("is_stream", [False, True])
def test_claude_takes_every_request_of_pydantic_ai_and_a_summary_has_a_cache_point(provider, is_stream):
    model = claude(provider, max_tokens=10_000, anthropic_thinking=THINKING)
    converse_in_pydantic_ai(model, lambda turn: [words(turn), CachePoint()], is_stream=is_stream, tools=[read])
    for asked in summaries(provider):
        assert asked["tools"] == provider.requests[0]["tools"]
        assert "cache_control" in asked["messages"][-1]["content"][-1]
        assert bool(asked.get("stream")) == is_stream


def test_a_level_of_thinking_keeps_its_budget_in_a_summary(provider):
    converse_in_pydantic_ai(claude(provider, CLAUDE, max_tokens=16_000, thinking="medium"))
    assert all(one["thinking"] == provider.requests[0]["thinking"] for one in summaries(provider))


def test_pydantic_ai_offers_a_summary_no_native_tool(provider):
    model = claude(provider, CLAUDE, max_tokens=10_000, anthropic_thinking=THINKING, stop_sequences=["\n"])
    converse_in_pydantic_ai(model, capabilities=[NativeTool(WebSearchTool())])
    assert provider.requests[0]["tools"]
    assert not any(one.get("tools") or one.get("stop_sequences") for one in summaries(provider))


def test_a_summary_keeps_pydantic_ai_s_output_tool_and_forces_no_call(provider):
    model = on_openai(OpenAIChatModel, provider)
    converse_in_pydantic_ai(model, lambda turn: words(turn, "use the tool"), output_type=Verdict)
    assert provider.requests[0]["tool_choice"] == "required"
    assert all(
        (one["tools"], one["tool_choice"]) == (provider.requests[0]["tools"], "auto") for one in summaries(provider)
    )


@pytest.mark.parametrize("place", ["agent", "model", "a fallback model's own"])
def test_no_setting_of_pydantic_ai_s_makes_a_summary_act(provider, place):
    settings = {"openai_native_tools": [{"type": "web_search"}], "extra_body": {"background": True, "seed": 1}}
    model = on_openai(OpenAIResponsesModel, provider, **({} if place == "agent" else settings))
    model = model if place in ("agent", "model") else FallbackModel(model)
    converse_in_pydantic_ai(model, model_settings=settings if place == "agent" else None)
    assert provider.requests[0]["tools"]
    assert all(not one.get("tools") and "background" not in one and one["seed"] for one in summaries(provider))


@pytest.mark.parametrize("framework", ["langchain", "pydantic-ai"])
def test_claude_takes_the_pieces_of_a_history_that_is_far_too_long(provider, framework):
    provider.models[CLAUDE] = (16_000, 4)
    options, long = {"compact": True, "capacity": lambda _: Capacity(16_000)}, [words(at) for at in range(30)]
    if framework == "langchain":
        model = ChatAnthropic(model=CLAUDE, base_url=provider.root, api_key="unused", max_tokens=999, stop=["\n"])
        history = [one for text in long for one in (user(text), assistant())]
        agent = create_agent(model, [read, SEARCH], middleware=[RouteFitMiddleware(**options)])
        agent.invoke({"messages": [*history, user("Go on.")]})
    else:
        model = claude(provider, CLAUDE, max_tokens=999, parallel_tool_calls=False, tool_choice="auto")
        turns = [(ModelRequest([UserPromptPart(text)]), ModelResponse([TextPart("ok")])) for text in long]
        agent = Agent(model, tools=[read], capabilities=[RouteFit(**options), NativeTool(WebSearchTool())])
        agent.run_sync("Go on.", message_history=[one for turn in turns for one in turn])
    pieces = [one for one in provider.requests if "<transcript>" in json.dumps(one)]
    assert len(pieces) > 1
    assert not any(one.get(name) for one in pieces for name in ("tools", "tool_choice", "stop_sequences"))
    assert "SUMMARY" in json.dumps(provider.requests[-1])


# The stand-in

CALL = assistant([{"type": "tool_use", "id": "c"}])
THOUGHT = assistant([{"type": "thinking", "signature": signature({}, [user("Hello.")])}])


@pytest.mark.parametrize(
    ("api", "sent", "fault"),
    [
        ("chat", {"messages": [user("a"), {"role": "tool", "tool_call_id": "c"}]}, "must answer a call"),
        ("chat", {"messages": [user("a"), assistant() | {"tool_calls": [{"id": "c"}]}]}, "have no tool message"),
        ("responses", {"input": [{"type": "function_call_output", "call_id": "c"}]}, "has no call"),
        ("responses", {"input": [{"type": "reasoning"}, user("a")]}, "that it led to"),
        ("messages", {"messages": [user("a"), CALL, user("b")]}, "must have its tool_result"),
        ("messages", {"messages": [user("a"), assistant([{"type": "x_tool_result", "tool_use_id": "s"}])]}, "no call"),
        ("messages", {"messages": [{"role": "system", "content": "a"}, assistant()]}, "first message"),
        ("messages", {"messages": [user("a")], "thinking": THINKING, "max_tokens": 9_000}, "under max_tokens"),
        ("messages", {"messages": [user([{"type": "text"} | MARK] * 5)]}, "at most 4"),
        ("messages", {"messages": [user("Bye."), THOUGHT, user("a")]}, "different conversation"),
    ],
)
def test_the_stand_in_finds_each_kind_of_fault(api, sent, fault):
    (found,) = faults_in(api, sent)
    assert fault in found


def test_an_invalid_request_gets_a_400_and_fails_its_test():
    with pytest.raises(AssertionError, match="would have refused"), Provider() as strict:  # noqa: SIM117
        with pytest.raises(anthropic.BadRequestError):
            strict.anthropic().messages.create(model="small", max_tokens=9, messages=[CALL])
