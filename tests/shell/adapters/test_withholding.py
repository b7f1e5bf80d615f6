"""Nothing that a host keeps from the model, or from the browser, gets there through routefit."""

import asyncio
import json
import re
from dataclasses import replace

import pytest
from anthropic import AsyncAnthropic
from langchain.agents import create_agent
from langchain.agents.middleware import ClearToolUsesEdit, ContextEditingMiddleware, wrap_model_call
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from pydantic_ai import Agent, ModelRequest, ModelResponse, TextPart, UserPromptPart
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider

from routefit import outcome_of
from routefit.langchain import RouteFitMiddleware
from routefit.pydantic_ai import RouteFit
from routefit_core import Capacity, CompactionPolicy, Ledger
from tests.support.frameworks import LangChain, PydanticAI, thread
from tests.support.provider import assistant, user

SAID = [user("My card is 4111.") | {"name": "deleted"}, assistant(), user("My card is blue."), assistant()]
SEARCH = user("use the tool")
EARLY = CompactionPolicy(at_tokens=1_000)


@wrap_model_call
def hide(request, handler):
    return handler(request.override(messages=[one for one in request.messages if one.name != "deleted"]))


@wrap_model_call
def mask(request, handler):
    masked = [one.model_copy(update={"content": one.text.replace("4111", "****")}) for one in request.messages]
    return handler(request.override(messages=masked))


@wrap_model_call
def remind(request, handler):
    *earlier, last = request.messages
    return handler(request.override(messages=[*earlier, last.model_copy(update={"content": f"Note. {last.text}"})]))


def agent_with(provider, before=(), after=(), **options):
    provider.arguments = {"query": "card"}
    fit = RouteFitMiddleware(compact=EARLY)
    model = LangChain.model("medium", provider.url)
    return create_agent(model, [fit.session_tool], middleware=[*before, fit, *after], **options)


def found(provider):
    return provider.requests[-1]["messages"][-1]["content"]


@pytest.mark.parametrize(("before", "after"), [([hide], []), ([mask], []), ([mask], [remind])])
def test_the_search_sees_what_earlier_middleware_left_after_an_interrupt_and_in_a_new_agent(before, after, provider):
    saver = InMemorySaver()
    first = agent_with(provider, before, after, checkpointer=saver, interrupt_before=["tools"])
    first.invoke({"messages": [*SAID, SEARCH]}, thread("a"))
    agent_with(provider, before, after, checkpointer=saver).invoke(None, thread("a"))
    assert "blue" in found(provider)
    assert "4111" not in str(provider.requests)


@pytest.mark.parametrize(("later", "is_summarised"), [(hide, False), (mask, True)], ids=["hide", "mask"])
def test_after_later_middleware_has_withheld_words_no_view_or_search_shows_them(later, is_summarised, provider, caplog):
    agent, history = agent_with(provider, after=[later]), SAID
    for said in [*(user(f"{turn} {'x' * 1_500}") for turn in range(6)), SEARCH]:
        history = agent.invoke({"messages": [*history, said]})["messages"]
    assert "4111" not in str(provider.requests)
    assert ("<earlier-conversation>" in str(provider.requests)) == is_summarised
    assert found(provider).startswith("Error")
    assert "List RouteFitMiddleware after" in caplog.text

    agent_with(provider, before=[later], after=[]).invoke({"messages": [*history[:6], SEARCH]})
    assert "blue" in found(provider)


@pytest.mark.parametrize("star", ["*", ""], ids=["starred", "removed"])
@pytest.mark.parametrize(("model", "lines"), [("small", 20), ("small", 90), ("medium", 90), ("medium", 900)])
def test_a_later_mask_that_spans_lines_works_on_views_and_on_requests_for_summaries(model, lines, star, provider):
    @wrap_model_call
    def mask_blocks(request, handler):
        def masked(text):
            return re.sub("(?s)<private>.*?</private>", lambda found: star * len(found[0]), text)

        messages = [one.model_copy(update={"content": masked(one.text)}) for one in request.messages]
        return handler(request.override(messages=messages))

    filler = "Nothing to see here.\n" * lines
    secret = f"A note:\n<private>\n{filler}The code of the vault is 4111.\n</private>\nThe end."
    middleware = [RouteFitMiddleware(compact=EARLY), mask_blocks]
    agent, history = create_agent(LangChain.model(model, provider.url), middleware=middleware), []
    for said in ["Hello.", "Ask me for the vault's code.", secret, *(f"{turn} {'x' * 900}" for turn in range(12))]:
        history = agent.invoke({"messages": [*history, user(said)]})["messages"]
    assert any(outcome_of(answer).summary_calls for answer in history[1::2])
    assert "<earlier-conversation>" in str(provider.requests)
    assert "4111" not in str(provider.requests)


def masking_only(kind):
    """A mask for blocks of several lines, which looks only in messages of this kind."""

    def masked(message):
        text = message.model_dump_json()
        return type(message).model_validate_json(re.sub("<private>.*?</private>", "[hidden]", text))

    @wrap_model_call
    def middleware(request, handler):
        return handler(
            request.override(messages=[masked(one) if one.type == kind else one for one in request.messages])
        )

    return middleware


def exchange_with_a_secret(place, lines):
    secret = "A note:\n<private>\n" + "Nothing to see here.\n" * lines + "The code is vault-4111.\n</private>\nThe end."
    said = {"result": "Saved.", "arguments": "A note.", "answer": "Done."} | {place: secret}
    call = {"id": "1", "name": "write_todos", "args": {"text": said["arguments"]}}
    return [AIMessage("", tool_calls=[call]), ToolMessage(said["result"], tool_call_id="1"), AIMessage(said["answer"])]


@pytest.mark.parametrize("is_imported", [False, True], ids=["turn by turn", "imported into a stream"])
@pytest.mark.parametrize("lines", [2, 600])
@pytest.mark.parametrize(("place", "kind"), [("result", "tool"), ("arguments", "ai"), ("answer", "ai")])
def test_a_later_mask_for_one_kind_of_message_is_not_got_around(place, kind, lines, is_imported, provider):
    provider.models["small"] = (2_000, 4)
    fit = RouteFitMiddleware(compact=True, capacity=lambda _: Capacity(2_000))
    agent = create_agent(
        LangChain.model("small", provider.url), [fit.session_tool], middleware=[fit, masking_only(kind)]
    )
    provider.arguments = {"query": "code"}
    history = [user("Take a note."), *exchange_with_a_secret(place, lines)]
    if is_imported:
        history += [user("Some words. " * 100), assistant()] * 12
    for said in [*(user(f"{turn} {'Some words. ' * 100}") for turn in range(8)), SEARCH]:
        modes = ["values", "messages"] if is_imported else ["values"]
        events = agent.stream({"messages": [*history, said]}, stream_mode=modes)
        history = [event for mode, event in events if mode == "values"][-1]["messages"]
    assert "<earlier-conversation>" in str(provider.requests)
    assert "vault-4111" not in str(provider.requests)
    assert not outcome_of(history[-1]).truncated


@pytest.mark.parametrize("options", [{}, {"clear_tool_inputs": True}, {"placeholder": "[removed]"}])
def test_later_context_editing_is_no_mask_and_does_not_make_one_forgotten(options, provider):
    def search_after(*later):
        fit = RouteFitMiddleware(compact=True)
        clearing = ContextEditingMiddleware(edits=[ClearToolUsesEdit(trigger=1, keep=1, **options)])
        agent = create_agent(
            LangChain.model("medium", provider.url), [fit.session_tool], middleware=[fit, clearing, *later]
        )
        history = [user("Take a note."), *exchange_with_a_secret("result", lines=2)]
        for _ in range(2):
            history = agent.invoke({"messages": [*history, SEARCH]})["messages"]
        return found(provider)

    provider.arguments = {"query": "code"}
    assert search_after(masking_only("tool")).startswith("Error")
    assert "vault-4111" in search_after()


def test_a_stream_to_a_server_that_cuts_shows_no_answer_to_the_rehearsal(provider):
    provider.cutting.add("small")
    provider.models["small"] = (2_000, 4)
    fit = RouteFitMiddleware(compact=True, capacity=lambda _: Capacity(2_000))
    agent = create_agent(LangChain.model("small", provider.url), middleware=[fit, remind])
    history = [user("Some words. " * 100), assistant()] * 12
    chunks = agent.stream({"messages": [*history, user("And?")]}, stream_mode="messages")
    assert "".join(chunk.text for chunk, _ in chunks) == "ok"


def test_under_a_later_mask_a_result_that_is_too_long_is_left_out_and_not_divided(provider):
    fit = RouteFitMiddleware(compact=True)
    agent = create_agent(
        LangChain.model("small", provider.url), [fit.session_tool], middleware=[fit, masking_only("tool")]
    )
    call, result, _ = exchange_with_a_secret("result", lines=100)
    result.content = "Public words. " * 400 + result.content
    answer = agent.invoke({"messages": [user("Take a note."), call, result]})["messages"][-1]
    assert outcome_of(answer).truncated
    assert Ledger.from_json(answer.response_metadata["routefit_ledger"]).unwrap().withheld
    assert "vault-4111" not in str(provider.requests)


def test_the_search_sees_what_pydantic_ai_s_hooks_left(provider):
    class Hide(AbstractCapability):
        async def wrap_model_request(self, ctx, *, request_context, handler):
            return await handler(replace(request_context, messages=request_context.messages[2:]))

    provider.arguments = {"query": "card"}
    texts = ("My card is 4111.", "My card is blue.")
    said = [one for text in texts for one in (ModelRequest([UserPromptPart(text)]), ModelResponse([TextPart("ok")]))]
    fit = RouteFit()
    agent = Agent(PydanticAI.model("medium", provider.url), tools=[fit.session_tool], capabilities=[Hide(), fit])
    agent.run_sync("use the tool", message_history=said)
    assert "blue" in found(provider)
    assert "4111" not in str(provider.requests)


def test_a_summary_is_stored_but_not_streamed_to_the_browser(provider):
    adapter = pytest.importorskip("pydantic_ai.ui.vercel_ai").VercelAIAdapter
    roles = ["user", "assistant"] * 10 + ["user"]
    parts = [{"type": "text", "text": "x" * 400}]
    said = [{"id": str(at), "role": role, "parts": parts} for at, role in enumerate(roles)]
    body = json.dumps({"id": "chat", "trigger": "submit-message", "messages": said}).encode()
    agent, results = Agent(PydanticAI.model("small", provider.url), capabilities=[RouteFit(compact=True)]), []

    async def streamed():
        run = adapter(agent=agent, run_input=adapter.build_run_input(body))
        return "".join([one async for one in run.encode_stream(run.run_stream(on_complete=results.append))])

    assert "SUMMARY" not in asyncio.run(streamed())
    assert b"SUMMARY" in results[0].all_messages_json()


def test_pydantic_ai_sends_claude_no_citation_of_a_search_that_a_view_has_dropped(provider):
    citation = {"type": "web_search_result_location", "cited_text": "So", "encrypted_index": "INDEX"}
    citation |= {"url": "https://example.com", "title": "A page"}
    answer = {"id": "m", "type": "message", "role": "assistant", "model": "medium", "stop_reason": "end_turn"}
    answer |= {"content": [{"type": "text", "text": "So.", "citations": [citation]}]}
    provider.script("medium", 200, answer | {"usage": {"input_tokens": 1_500, "output_tokens": 1}})
    model = AnthropicModel("medium", provider=AnthropicProvider(anthropic_client=provider.anthropic(AsyncAnthropic)))
    agent = Agent(model, capabilities=[RouteFit(compact=EARLY)], model_settings={"max_tokens": 99})
    history = [ModelRequest([UserPromptPart("Go.")]), ModelResponse([TextPart("x" * 6_000)])]

    async def talk():
        first = await agent.run("Search.", message_history=history)
        return await agent.run("And?", message_history=first.all_messages())

    assert outcome_of(asyncio.run(talk()).response).summarised_messages
    *_, summary_request, view = map(str, provider.requests)
    assert ("INDEX" in summary_request, "INDEX" in view, "So." in view) == (True, False, True)


def test_a_summary_in_pydantic_ai_s_metadata_is_still_read(provider):
    """Release 0.3.0 stored it there."""
    host = PydanticAI([("medium", provider.url)], compact=EARLY)
    for turn in range(3):
        host.say(f"{turn} {'x' * 4_500}")
    history = host.history()
    for answer in history[3::2]:
        answer.metadata["routefit_summaries"] = answer.provider_details.pop("routefit_summaries")
    provider.requests.clear()
    host.agent().run_sync("And?", message_history=history)
    assert "SUMMARY" in str(provider.requests[0])
