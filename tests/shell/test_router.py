"""The router through the real SDKs, over loopback."""

import asyncio
import copy
import logging
import pickle
from functools import partial

import openai
import pytest

from routefit import ReferencePreparer, Router, anthropic_messages, openai_chat, openai_responses
from routefit.langchain import RouteFitMiddleware
from routefit.pydantic_ai import RouteFit
from routefit_core import BadInput, Capacity, Ledger, Reading, Reason, Summaries
from tests.support.provider import LARGE, SMALL, Provider, asks_for_summary, assistant, chunk, user

HELLO = {"messages": [user("hello")], "max_tokens": 9}
TOO_LONG = {"message": "prompt is too long", "code": "context_length_exceeded"}


def router(provider, sender=None, **options):
    return Router(dict.fromkeys([SMALL, LARGE], sender or openai_chat(provider.openai())), **options)


def test_one_doomed_call_then_a_resumed_conversation_skips_until_it_is_compacted(api, provider):
    shared = router(provider, api.sender(provider.root))
    chat, history = shared.conversation(), [user("x" * 5_000)]
    served = api.send(chat, history).unwrap()
    assert (provider.calls(), served.reading, served.request) == (
        "small:400 large",
        Reading(LARGE, 2_501),
        api.request(history),
    )
    resumed = shared.conversation(ledger=Ledger.from_json(chat.ledger.to_json()).unwrap())
    history += [assistant(), user("more")]
    assert api.send(resumed, history).unwrap().attempts[0].reason is Reason.REFUSED_BEFORE
    assert provider.calls() == "large"
    history[0]["content"] = "a summary"
    assert api.send(resumed, history).unwrap().route == SMALL


def test_a_dead_server_falls_back_and_is_no_evidence(api, provider):
    with Provider() as dead:
        pass
    chat = Router({SMALL: api.sender(dead.root), LARGE: api.sender(provider.root)}).conversation()
    (attempt,) = api.send(chat, [user("hello")]).unwrap().attempts
    assert (str(attempt), chat.ledger.get(SMALL)) == ("test/small: failed (APIConnectionError)", None)


def test_references_reach_each_api_and_are_never_rendered_again(api, provider):
    sessions = {"old": [user("x" * 99_999)]}
    chat = router(provider, api.sender(provider.root)).conversation(sessions=sessions)
    served = api.send(chat, [user("see @[it](session:old)")], pin=SMALL).unwrap()
    assert (provider.calls(), served.references.max_bytes) == ("small:400 small", 2_400)
    history = served.request.get("messages") or served.request["input"]
    sessions.clear()
    assert api.send(chat, history).unwrap().verdict.reason is Reason.FITS


def test_the_host_can_cite_by_id_and_a_mention_without_a_source_is_text(provider):
    shared = router(provider)
    assert shared.conversation(sessions={"old": [user("hi")]}).send(HELLO, cite="old").unwrap().references.snapshots
    assert shared.conversation().send({"messages": [user("@[a](session:old)")]}).unwrap().references is None
    assert "no session source" in str(shared.conversation().send(HELLO, cite=["old"]).failure())


def test_a_summary_stays_on_its_route_and_rollover_is_reported(provider):
    chat, history = router(provider, capacity={SMALL: Capacity(1_000)}).conversation(), [user("x" * 2_000)]
    served = chat.send({"messages": history}).unwrap()
    summary = {"messages": [*history, assistant(), user("Summarise.")]}
    assert chat.send(summary, pin=served.route, summary_tokens=200).unwrap().route == SMALL
    assert "Ask for a shorter summary" in str(chat.send(summary, pin=served.route, summary_tokens=300).failure())
    assert (served.rollover_due, chat.send({"messages": [user("x" * 3_900)]}).unwrap().rollover_due) == (False, True)


def test_evidence_expires_by_the_router_s_clock(provider):
    now = [0.0]
    chat = router(provider, clock=lambda: now[0]).conversation()
    calls = []
    for now[0] in (0, 3_599, 3_600):
        chat.send({"messages": [user("x" * 5_000)]})
        calls.append(provider.calls())
    assert calls == ["small:400 large", "large", "small:400 large"]


@pytest.mark.parametrize(
    ("sender", "asked", "events"),
    [
        (openai_chat, HELLO, [chunk(assistant("")), {"error": TOO_LONG}]),
        (
            openai_responses,
            {"input": "hello"},
            [{"type": "response.created"}, {"type": "response.failed", "response": {"error": TOO_LONG}}],
        ),
        (anthropic_messages, HELLO, [{"type": "message_start", "message": {}}, {"type": "error", "error": TOO_LONG}]),
    ],
)
def test_a_stream_falls_back_on_an_error_before_its_first_content(provider, sender, asked, events):
    provider.script("small", 200, events)
    chat = router(
        provider, sender(provider.anthropic() if sender is anthropic_messages else provider.openai())
    ).conversation()
    with chat.stream(asked).unwrap() as stream:
        assert (stream.route, stream.served) == (LARGE, None)
        assert list(stream)[-1] == stream.served.response
    assert stream.served.attempts[0].refusal.is_overflow


def test_a_stream_gives_its_history_with_the_cited_text_from_the_start(provider):
    chat = router(provider).conversation(sessions={"old": [user("The port is 8443.")]})
    with chat.stream(HELLO, cite=["old"]).unwrap() as stream:
        assert (stream.served, "8443" in str(stream.history)) == (None, True)
        list(stream)
    assert stream.history == stream.served.history


def test_a_stream_never_falls_back_after_its_first_content(provider):
    provider.script("small", 200, [chunk(assistant("par")), {"error": TOO_LONG}])
    chat = router(provider).conversation()
    with chat.stream(HELLO).unwrap() as stream:
        assert next(stream).choices[0].delta.content == "par"
        with pytest.raises(openai.APIError):
            next(stream)
    assert (provider.calls(), chat.ledger, stream.served) == ("small", Ledger(), None)


def test_a_stream_that_ends_well_with_no_content_is_served_and_one_left_early_teaches_nothing(provider):
    provider.script("small", 200, [chunk({}, "stop", usage={"prompt_tokens": 7})])
    stream = router(provider).conversation().stream(HELLO).unwrap()
    assert (len(list(stream)), stream.served.reading) == (1, Reading(SMALL, 7))
    chat = router(provider).conversation()
    with chat.stream(HELLO).unwrap() as stream:
        next(stream)
    assert (list(stream), chat.ledger) == ([], Ledger())


def test_an_error_under_http_200_falls_back(provider):
    provider.script("small", 200, {"error": TOO_LONG})
    assert router(provider).conversation().send(HELLO).unwrap().route == LARGE


def test_a_bug_in_a_sender_propagates_and_a_sender_cannot_spoil_the_request(provider):
    def careless(route, request):
        del request["messages"]
        raise ConnectionError

    with pytest.raises(ZeroDivisionError):
        router(provider, lambda *_: 1 / 0).conversation().send(HELLO)
    assert (
        Router({SMALL: careless, LARGE: openai_chat(provider.openai())}).conversation().send(HELLO).unwrap().route
        == LARGE
    )


def test_each_decision_is_one_log_line_without_conversation_text_or_keys(provider, caplog):
    provider.script("large", 400, {"error": {"message": "Bad key sk-secret in 'my secret'"}})
    chat = router(provider).conversation()
    with caplog.at_level(logging.INFO, "routefit"):
        results = [chat.send({"messages": [user("my secret " * 500)]}) for _ in range(2)]
    records = [record for record in caplog.records if record.name == "routefit"]
    assert [record.getMessage() for record in records] == [
        "test/small: try, it has no reading of its own",
        "test/small: refused as too long (HTTP 400, BadRequestError, 1,251 prompt tokens, limit 1,000)",
        "test/large: try, it has no reading of its own",
        "test/large: failed (HTTP 400, BadRequestError)",
        "test/small: skip, it refused this request, or the start of it, as too long",
        "test/large: try, it has no reading of its own",
        "test/large: served, 2,501 prompt tokens",
    ]
    assert "secret" not in repr(
        [results, results[0].failure(), results[1].unwrap(), chat.ledger, list(map(vars, records))]
    )


def test_misuse_names_its_cause(provider):
    chat = router(provider).conversation()
    async_chat = router(provider, openai_chat(provider.openai(openai.AsyncOpenAI))).conversation()
    deaf = router(provider, lambda *_: {"choices": []}).conversation()
    for call, error, cause in (
        (lambda: Router({}), BadInput, "at least one Route"),
        (lambda: Router({"a/m": print}), BadInput, "at least one Route"),
        (lambda: router(provider).conversation(ledger="{}"), BadInput, "Ledger.from_json"),
        (lambda: router(provider).conversation(summaries="{}"), BadInput, "Summaries.from_json"),
        (lambda: chat.send(HELLO, max_tokens=5), TypeError, "unexpected keyword argument 'max_tokens'"),
        (lambda: async_chat.send(HELLO), TypeError, "use asend"),
        (lambda: deaf.stream(HELLO), TypeError, "returned one response"),
    ):
        with pytest.raises(error, match=cause):
            call()
    assert "not list" in str(asyncio.run(chat.astream([user("hi")])).failure())
    assert "use stream" in str(chat.send(HELLO | {"stream": True}).failure())
    assert provider.calls() == ""


@pytest.mark.parametrize(
    "option", [{"budget": 65_536}, {"policy": 0.9}, {"capacity": {SMALL: 1_000}}, {"catalog": 3}, {"clock": 0}]
)
def test_a_wrong_option_is_bad_input_wherever_it_is_given(option):
    for build in (partial(Router, {SMALL: print}), RouteFit, RouteFitMiddleware):
        with pytest.raises(BadInput, match=f"^{min(option)} must be"):
            build(**option)


def test_outcomes_survive_pickle_and_deepcopy(provider):
    def broken_lookup(route):
        provider.openai().models.list()

    request = {"messages": [user("x" * 5_000)]}
    outcomes = [
        router(provider).conversation().send(request).unwrap(),
        router(provider).conversation().send(request, pin=SMALL).failure(),
        ReferencePreparer({}, capacity=broken_lookup).prepare(SMALL, ["a"]).failure(),
    ]
    for outcome in outcomes:
        assert str(pickle.loads(pickle.dumps(outcome))) == str(copy.deepcopy(outcome)) == str(outcome)
    assert isinstance(outcomes[0].attempts[0].error, openai.BadRequestError)


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("text/html", "<html>Sign in</html>"),
        ("application/json", "{}"),
        ("application/json", '{"id": "c", "cho'),
        ("text/event-stream", ""),
        ("text/event-stream", 'event: message_start\ndata: {"id": "c\n\n'),
    ],
)
def test_junk_under_http_200_falls_back(api, provider, kind, body):
    provider.script("small", 200, (kind, body))
    chat = router(provider, api.sender(provider.root)).conversation()
    assert (api.send(chat, [user("hello")]).unwrap().route, chat.ledger.get(SMALL)) == (LARGE, None)


def test_overlapping_sends_merge_their_evidence(provider):
    chat, longer = router(provider).conversation(), {"messages": [user("hello"), assistant(), user("x" * 5_000)]}
    with chat.stream(HELLO).unwrap() as stream:
        chat.send(longer)
        list(stream)
    chat.send(longer)
    assert provider.calls() == "small small:400 large large"


def test_the_served_line_carries_the_outcome_as_fields(provider, caplog):
    with caplog.at_level(logging.INFO, "routefit"):
        router(provider, capacity={LARGE: Capacity(9_000)}).conversation().send({"messages": [user("x" * 5_000)]})
    last = caplog.records[-1]
    assert (last.route, last.skips, last.prompt_tokens, last.window_tokens) == (
        "test/large",
        ["test/small"],
        2_501,
        9_000,
    )


def test_compaction_keeps_a_conversation_on_its_first_route_through_each_api(api, provider):
    provider.models["small"] = (4_000, 4)  # Room for a summary after the cached prefix.
    chat, history, turns = router(provider, api.sender(provider.root), compact=True).conversation(), [], []
    for turn in range(24):
        turns.append(api.send(chat, [*history, user(f"{turn} " + "x" * 1_500)]).unwrap())
        history = [*turns[-1].history, assistant()]
    assert [served.route for served in turns].count(LARGE) == provider.calls().count(":400") == 1
    first, second = [served for served in turns if served.compaction][:2]
    assert [call.route for call in (*first.compaction.calls, *second.compaction.calls)] == [LARGE, SMALL]
    assert turns[turns.index(second) - 1].summary_due
    streamed = {bool(request.get("stream")) for request in provider.requests if asks_for_summary(request)}
    assert (streamed, len(history)) == ({api.way.endswith("stream")}, 48)


def test_a_host_that_resends_its_whole_history_pays_for_the_same_summaries_as_one_that_does_not(provider):
    provider.models["small"] = (4_000, 4)  # Room for a summary after the cached prefix.

    def requests(resends):
        chat, history = router(provider, compact=True).conversation(), []
        for turn in range(40):
            history.append(user(f"{turn} " + "x" * 1_500))
            served = chat.send({"messages": history}).unwrap()
            history = [*(history if resends else served.request["messages"]), assistant()]
        sent, provider.requests = provider.requests, []
        return sent

    assert requests(resends=True) == requests(resends=False)


def test_a_stateless_worker_that_stores_the_summaries_sends_what_one_process_does(provider):
    def requests(is_stateless):
        shared = router(provider, compact=True)
        chat, history = shared.conversation(), []
        for turn in range(24):
            if is_stateless:
                ledger, summaries = (
                    Ledger.from_json(chat.ledger.to_json()),
                    Summaries.from_json(chat.summaries.to_json()),
                )
                chat = shared.conversation(ledger=ledger.unwrap(), summaries=summaries.unwrap())
            history += [user(f"{turn} " + "x" * 400)]
            chat.send({"messages": history}).unwrap()
            history += [assistant()]
        assert ("SUMMARY" in chat.summaries.to_json(), "SUMMARY" in chat.ledger.to_json()) == (True, False)
        sent, provider.requests = provider.requests, []
        return sent

    assert requests(is_stateless=True) == requests(is_stateless=False)


def test_the_served_history_is_whole_and_has_the_cited_text_while_the_request_is_a_view(api, provider):
    sessions = {"old": [user("The word is ZEBRA.")]}
    chat = router(provider, api.sender(provider.root), compact=True).conversation(sessions=sessions)
    earlier = [one for turn in range(12) for one in (user(f"{turn} " + "x" * 400), assistant())]
    served = api.send(chat, [*earlier, user("see @[it](session:old)")], pin=SMALL).unwrap()
    sent, given = (one.get("messages") or one["input"] for one in (served.request, api.request(earlier)))
    assert sent == (provider.requests[-1].get("messages") or provider.requests[-1]["input"])
    assert (len(sent), "SUMMARY" in str(sent[0]), "ZEBRA" in str(sent[-1])) == (3, True, True)
    assert served.history == [*given, sent[-1]]


def test_a_host_that_goes_on_from_the_served_request_keeps_its_route_and_the_user_s_rule(api, provider):
    chat = router(provider, api.sender(provider.root), compact=True).conversation()
    history, turns = [user("Never touch prod."), assistant()], []
    for turn in range(30):
        turns.append(api.send(chat, [*history, user(f"{turn} " + "x" * 400)]).unwrap())
        history = [*(turns[-1].request.get("messages") or turns[-1].request["input"]), assistant()]
    assert sum(bool(served.compaction) for served in turns) >= 3
    assert (turns[-1].route, any(served.truncated for served in turns)) == (SMALL, False)
    assert (str(history).count("<earlier-conversation>"), str(history).count("Never touch prod.")) == (1, 1)


def test_a_plain_tool_loop_reaches_a_fact_that_the_snapshot_left_out(provider):
    notes = [user(f"note {number} " + "x" * 500) for number in range(200)]
    old = [notes[0], user("The port is 8443."), *notes[1:]]  # The opening request is always kept.
    chat = router(provider).conversation(sessions={"old": old, "private": notes})
    served = chat.send({"messages": [user("Which port?")]}, cite="old", pin=LARGE).unwrap()
    assert "8443" not in served.references.block and "Left out: 2-" in served.references.block
    assert "[2] user: The port is 8443." in chat.run_session_tool(
        served.request, '{"session_id": "old", "query": "port"}'
    )
    for arguments, error in (
        ({"session_id": "private"}, "has not cited"),
        ({"session_id": "old", "start": 999}, "start must be from 1 to 201"),
        ("{", "must be a JSON object"),
    ):
        assert error in asyncio.run(chat.arun_session_tool(served.request, arguments))


@pytest.mark.parametrize("is_async", [False, True])
def test_a_server_that_refuses_stream_options_is_asked_again_without_them(provider, is_async):
    provider.script("small", 400, {"error": {"message": "Unrecognized request argument supplied: stream_options"}})
    chat = router(
        provider, openai_chat(provider.openai(openai.AsyncOpenAI if is_async else openai.OpenAI))
    ).conversation()

    async def read():
        return [event async for event in (await chat.astream(HELLO)).unwrap()]

    assert len(asyncio.run(read()) if is_async else list(chat.stream(HELLO).unwrap())) == 3
    assert (provider.calls(), "stream_options" in provider.requests[-1]) == ("small:400 small", False)


def test_a_stream_of_last_resort_has_its_own_route_s_events(provider):
    provider.script("small", 200, [chunk({}, "stop", usage={"prompt_tokens": 900})])
    provider.script("large", 200, [chunk(assistant(""))])
    stream = router(provider).conversation().stream({"messages": [user("word " * 5_000)]}).unwrap()
    assert (stream.route, [event.usage.prompt_tokens for event in stream], stream.served.truncated) == (
        SMALL,
        [900],
        True,
    )


@pytest.mark.parametrize("cite", [None, [5]])
def test_a_citation_that_is_no_id_is_named(provider, cite):
    with pytest.raises(BadInput, match="cited by their ids"):
        router(provider).conversation(sessions={}).send(HELLO, cite=cite)
