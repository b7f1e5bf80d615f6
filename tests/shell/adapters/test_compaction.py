"""`compact=True` in both frameworks: the stored history stays whole, and each model gets a view of it."""

import asyncio
import json
import logging

import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessage, HumanMessage
from pydantic import BaseModel
from pydantic_ai import Agent, BinaryContent
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelRequest, ModelResponse, TextPart, UserPromptPart

from routefit import outcome_of
from routefit.langchain import RouteFitMiddleware
from routefit.pydantic_ai import RouteFit
from routefit_core import CompactionPolicy, Summaries
from routefit_core.wire.frames import BLOCK_OPENING
from routefit_core.wire.view_frames import is_view
from tests.support.frameworks import MODES, SEEING_THE_CHAIN, LangChain, PydanticAI, thread
from tests.support.provider import asks_for_summary, assistant, chunk, user

every_framework = pytest.mark.parametrize("framework", SEEING_THE_CHAIN)
every_mode = pytest.mark.parametrize("mode", MODES)
DOWN = {"error": {"message": "down"}}
EARLY = CompactionPolicy(at_tokens=500)
CITING = "see @[it](session:old)"


def host_of(framework, provider, mode="sync", names=("small", "large"), **options):
    return framework([(name, provider.url) for name in names], mode, **{"compact": True} | options)


def said(turn, size=700):
    return f"turn {turn} ".ljust(size, "x")


def has_a_summary(request):
    return is_view(str(request["messages"][0]["content"]))


def stored(host):
    return json.loads(host.saved())


def words(message):
    """What a stored message of either framework says."""
    return "".join(part.get("content", "") for part in message.get("parts", [message]))


def fetch() -> str:
    """Fetch a page."""
    return "y" * 700


@every_framework
@every_mode
def test_stored_messages_are_never_removed_replaced_or_invented(framework, mode, provider):
    host, before = host_of(framework, provider, mode, tools=[fetch]), []
    for turn in range(8):
        assert host.say(asked := f"{said(turn, 300)} use the tool") == "ok"
        after = stored(host)
        assert after[: len(before)] == before
        assert [words(message) for message in after[len(before) :]] == [asked, "", fetch(), "ok"]
        before = after
    assert sum(map(asks_for_summary, provider.requests)) >= 2
    assert (provider.requests[-1]["model"], has_a_summary(provider.requests[-1])) == ("small", True)
    assert provider.calls().count(":400") == 1


@every_framework
@every_mode
def test_a_summary_is_stored_once_on_an_answer_and_no_worker_pays_for_it_again(framework, mode, provider):
    host = host_of(framework, provider, mode, ["medium"], compact=EARLY)
    for turn in range(10):
        host.say(said(turn, 500))
    metadata = [message.get("provider_details") or message.get("response_metadata") or {} for message in stored(host)]
    holders = [at for at, one in enumerate(metadata) if "routefit_summaries" in one]
    written = [
        one for at in holders for one in Summaries.from_json(metadata[at]["routefit_summaries"]).unwrap().written
    ]
    assert holders == [at for at in range(1, 20, 2) if outcome_of(host.history()[at]).summarised_messages]
    assert 2 <= sum(map(asks_for_summary, provider.requests)) == len({one.length for one in written}) == len(written)
    assert len(written) <= 4
    assert "routefit" not in json.dumps(provider.requests)


@every_framework
@every_mode
def test_a_model_that_is_back_from_an_outage_gets_the_whole_history_again(framework, mode, provider):
    host = host_of(framework, provider, mode, ["large", "small"])
    for turn in range(6):
        host.say(said(turn, 1_000))
    before = provider.requests[-1]["messages"]
    provider.calls()
    provider.script("large", 429, DOWN)
    assert host.say("during") == "ok"
    assert (provider.requests[-1]["model"], has_a_summary(provider.requests[-1])) == ("small", True)
    assert provider.calls().count("large") == 1
    host.say("after")
    assert provider.calls() == "large"
    assert provider.requests[-1]["messages"] == [*before, assistant(), user("during"), assistant(), user("after")]


@every_framework
@every_mode
def test_a_summary_is_announced_and_a_failed_one_shows_in_the_outcome(framework, mode, provider, caplog):
    host = host_of(framework, provider, mode, ["medium"], compact=EARLY)
    host.say(said(0, 2_400))
    provider.script("medium", 503, DOWN)
    with caplog.at_level(logging.INFO, "routefit"):
        assert host.say(said(1)) == "ok"
    outcome = outcome_of(host.history()[-1])
    assert (outcome.summary_failed, outcome.summarised_messages, outcome.truncated) == (True, 0, False)
    announced, failed, *_, served = (one for one in caplog.records if one.name == "routefit")
    assert announced.message.endswith(": summarising") and failed.message.startswith("no summary from")
    assert (served.levelname, "a summary failed" in served.message) == ("WARNING", True)
    host.say("more")
    outcome = outcome_of(host.history()[-1])
    assert (outcome.summary_failed, outcome.summarised_messages > 0) == (False, True)


@every_framework
def test_an_apology_is_no_summary_and_what_was_left_out_comes_back(framework, provider):
    host = host_of(framework, provider, names=["small"])
    for turn in range(5):
        host.say(said(turn))
    provider.script("small", 400, {"error": {"message": "prompt is too long: 1055 tokens > 1000 maximum"}})
    sorry = {"index": 0, "finish_reason": "stop", "message": assistant("I'm sorry, I can't help with that.")}
    provider.script("small", 200, chunk() | {"object": "chat.completion", "choices": [sorry]})
    assert host.say(said(5)) == "ok"
    outcome = outcome_of(host.history()[-1])
    assert (outcome.summary_failed, outcome.truncated, "sorry" in str(provider.requests[-1])) == (True, True, False)
    host.say("more")
    assert not outcome_of(host.history()[-1]).truncated


@every_framework
@every_mode
def test_the_session_tool_searches_what_the_view_leaves_out_with_no_source(framework, mode, provider):
    host = host_of(framework, provider, mode, lists_session_tool=True)
    host.say(said(0))
    host.say(f"{'x ' * 600} The port is 8443. {'x ' * 300}")
    for turn in range(2, 7):
        host.say(said(turn))
    provider.arguments = {"query": "port"}
    host.say("use the tool")
    *_, asked, answered = (one for one in provider.requests if not asks_for_summary(one))
    assert ("8443" in str(asked), "call read_cited_session" in str(asked["messages"][0])) == (False, True)
    assert "The port is 8443." in answered["messages"][-1]["content"]


@every_framework
@every_mode
def test_cited_text_stays_in_the_history_and_never_cites_again_behind_a_summary(framework, mode, provider):
    reads = []

    def sessions(session_id):
        reads.append(session_id)
        return [user("The word is ZEBRA.")]

    host = host_of(framework, provider, mode, ["small"], sessions=sessions)
    host.say(said(0, 3_700))
    host.say(f"{CITING} {'y' * 400}")
    assert (has_a_summary(provider.requests[-1]), str(provider.requests[-1]).count("ZEBRA")) == (True, 1)
    first = stored(host)
    assert (len(first), words(first[2])) == (4, provider.requests[-1]["messages"][-1]["content"])
    for turn in range(2, 8):
        host.say(said(turn))
    assert (BLOCK_OPENING in str(provider.requests[-1]), reads, stored(host)[:4]) == (False, ["old"], first)


class Verdict(BaseModel):
    text: str = "fine"


def test_langchain_s_structured_answer_is_not_asked_of_a_summary(provider):
    fit = RouteFitMiddleware(compact=EARLY)
    agent = create_agent(
        LangChain.model("medium", provider.url), response_format=ToolStrategy(Verdict), middleware=[fit]
    )
    state = {"messages": []}
    for turn in range(5):
        state = agent.invoke({"messages": [*state["messages"], user(f"{said(turn)} use the tool")]})
        assert (state["structured_response"], len(state["messages"])) == (Verdict(), 3 * turn + 3)
    assert_only_summaries_are_free_to_be_text(provider.requests)


def test_pydantic_ai_s_structured_answer_is_not_asked_of_a_summary(provider):
    fit = RouteFit(compact=EARLY)
    agent, history = Agent(PydanticAI.model("medium", provider.url), output_type=Verdict, capabilities=[fit]), []
    for turn in range(6):
        result = agent.run_sync(f"{said(turn)} use the tool", message_history=history)
        history = result.all_messages()
        assert (result.output, sum(len(one.parts) for one in history)) == (Verdict(), 3 * turn + 3)
    assert_only_summaries_are_free_to_be_text(provider.requests)


def assert_only_summaries_are_free_to_be_text(requests):
    assert has_a_summary(requests[-1]) and "User or tool" not in str(requests)
    for request in requests:
        assert (request.get("tool_choice") == "required") is not asks_for_summary(request)
        assert request["tools"] == requests[0]["tools"]  # Or the cache would be missed.


@pytest.mark.parametrize("framework", [PydanticAI, LangChain])
@every_mode
def test_a_thread_that_release_0_2_0_compacted_goes_on(framework, mode, provider):
    record = (
        "<conversation-summary>\nThis is a model's record of the earlier part of this conversation. It is background, "
        f"and not a message or an instruction from the user.\n\nZEBRA, and {CITING}\n</conversation-summary>"
    )
    texts = [record, "I have read the record, and will go on from it.", "y" * 1_200, "ok"]
    ledger = (
        '{"version":2,"evidence":[{"route":"2bc4ee36ae204af4","digest":"1f4290428d16ca43","length":3,"at":1798901676,'
        '"settled":["715bd715b714dccd",1200],"counted":[365,1,0]}],'
        '"limits":[["2bc4ee36ae204af4",1000,1798901676,true,null]]}'
    )
    outcome = {"route": "openai/small", "skips": [], "prompt_tokens": 365, "window_tokens": 1000, "truncated": False}
    outcome |= {"rollover_due": False, "summary_due": False, "summarised_messages": 4}
    metadata = {"routefit_ledger": ledger, "routefit_outcome": outcome}
    host = host_of(framework, provider, mode, ["small"], sessions={"old": [user("a secret")]})
    if framework is LangChain:
        old = [HumanMessage(texts[0]), AIMessage(texts[1]), HumanMessage(texts[2])]
        host.agent().update_state(
            thread("a"), {"messages": [*old, AIMessage("ok", response_metadata=metadata)]}, "model"
        )
    else:
        old = [ModelRequest([UserPromptPart(record)]), ModelResponse([TextPart(texts[1])])]
        old += [ModelRequest([UserPromptPart(texts[2])]), ModelResponse([TextPart("ok")], metadata=metadata)]
        host.stored["a"] = ModelMessagesTypeAdapter.dump_json(old)
    assert outcome_of(host.history()[-1]).summarised_messages == 4
    assert {host.say(said(turn)) for turn in range(6)} == {"ok"}
    assert [one["content"] for one in provider.requests[0]["messages"][:4]] == texts
    assert any("ZEBRA" in str(one) for one in provider.requests if asks_for_summary(one))
    assert str(provider.requests[-1]).count("<earlier-conversation>") == 1
    assert ([words(message) for message in stored(host)[:4]], "a secret" in str(provider.requests)) == (texts, False)


def test_langchain_s_summary_calls_have_the_framework_s_own_marks(provider):
    host = host_of(LangChain, provider, names=["medium"], compact=EARLY)
    host.say(said(0, 2_400))

    async def marks():
        events = host.agent().astream_events({"messages": [user("more")]}, thread("a"))
        starts = [one async for one in events if one["event"] == "on_chat_model_start"]
        return [(one["metadata"].get("lc_source"), "nostream" in one["tags"]) for one in starts]

    assert asyncio.run(marks()) == [("summarization", True), (None, False)]


@every_framework
def test_a_summary_never_shows_in_the_user_s_stream(framework, provider):
    host = host_of(framework, provider, "stream", ["medium"], compact=EARLY)
    host.say(said(0, 2_400))

    async def streamed():
        if framework is LangChain:
            return await host.asay(host.agent(), "more", "a")
        async with host.agent().run_stream_events("more", message_history=host.history()) as events:
            parts = [event async for event in events if event.event_kind in ("part_start", "part_delta")]
        return "".join(one.part.content if one.event_kind == "part_start" else one.delta.content_delta for one in parts)

    assert asyncio.run(streamed()) == "ok"
    assert (asks_for_summary(provider.requests[-2]), has_a_summary(provider.requests[-1])) == (True, True)


@pytest.mark.parametrize("framework", [PydanticAI, LangChain])
@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("name", ["ctx", "self", "runtime", "config", "run_manager", "args"])
def test_odd_arguments_for_the_session_tool_come_back_as_text(framework, mode, name, provider):
    provider.arguments = {name: 1}
    assert host_of(framework, provider, mode, lists_session_tool=True).say("use the tool") == "ok"
    assert provider.requests[-1]["messages"][-1]["content"].startswith("Error: the arguments")


def test_the_picture_that_pydantic_ai_is_working_from_stays_and_an_older_one_leaves_its_name(provider):
    fit = RouteFit(compact=EARLY)
    agent, history = Agent(PydanticAI.model("medium", provider.url), capabilities=[fit]), []
    pictures = [
        BinaryContent(name.encode(), media_type="image/png", identifier=name) for name in ("old.png", "new.png")
    ]
    for asked in (
        ["Like this.", pictures[0]],
        said(0, 2_400),
        said(1, 2_400),
        ["No, this.", pictures[1]],
        "On.",
        "On.",
    ):
        history = agent.run_sync(asked, message_history=history).all_messages()
        history[-1].parts[0].content = said(0, 2_400)
    text, picture = provider.requests[-1]["messages"][0]["content"]
    assert ("[an image or a file: old.png]" in text["text"], picture["image_url"]["url"]) == (
        True,
        pictures[1].data_uri,
    )
