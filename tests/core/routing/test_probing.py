"""Asking Ollama whether a request fits (ADR 0029)."""

import pytest
from attrs import evolve
from hypothesis import given
from hypothesis import strategies as st

from routefit_core import Capacity, Ledger, Route, Source, Spoilt
from routefit_core.routing import Answered, Probe, Probed, Send, Summarise, Turn
from routefit_core.routing.state import Owner
from routefit_core.wire.digests import settings_text
from tests.core.compaction.chats import POLICY, SUMMARY, Chat, completion, in_words
from tests.support.provider import assistant, user
from tests.support.simulation import http_error, play, prompt_of, too_long

SMALL, BIG, HOSTED = Route("ollama", "small"), Route("ollama", "big"), Route("hosted", "m")
UNNAMED = Route("local", "m")
WINDOWS = {SMALL: 2_000, UNNAMED: 2_000, BIG: 4_000, HOSTED: 1_000_000}


def true_tokens(messages):
    """A token for each space and each tilde, which no estimate foresees, and four for each message."""
    return sum(4 + one["content"].count(" ") + one["content"].count("~") for one in messages)


def kept(sent):
    """Ollama drops the oldest messages, but neither system text nor the newest one."""
    messages = list(sent.request["messages"])
    while true_tokens(messages) > WINDOWS[sent.route]:
        droppable = [at for at, one in enumerate(messages[:-1]) if one["role"] != "system"]
        if not droppable:
            break
        del messages[droppable[0]]
    return messages


def ollama(sent, *, is_listed=True):
    messages, window = kept(sent), WINDOWS[sent.route]
    if isinstance(sent, Probe):
        rendered = {"_debug_info": {"rendered_template": "".join(one["content"] for one in messages)}}
        running = {"models": [{"name": sent.route.model, "context_length": window}] * is_listed}
        return Probed(rendered, running if sent.wants_window else None)
    answer = completion("ok" if isinstance(sent, Send) else SUMMARY, min(true_tokens(messages), window))
    return answer if sent.route == HOSTED else answer | {"system_fingerprint": "fp_ollama"}


def unlisted(sent):
    return ollama(sent, is_listed=False)


def run(messages, server=ollama, ledger=Ledger(), chain=(SMALL, HOSTED), now=0, known=None, **settings):  # noqa: B008
    """Return the last state, and the calls in order and in words."""
    turn = Turn(chain, {"messages": messages, **settings}, now, can_probe=frozenset(chain))
    state, actions = play(turn, server, known, ledger)
    return state, ", ".join(in_words(one) for one in actions if isinstance(one, Probe | Send))


def of_size(size_bytes):
    return [user("~" * size_bytes)]


TOO_LONG = [*of_size(1_500), assistant("ok"), *of_size(1_500)]
texts = st.builds(str.__mul__, st.sampled_from([" word", "~", "~ 1"]), st.sampled_from([1, 90, 400, 990, 1_700, 4_100]))


@given(
    st.sampled_from([(SMALL,), (SMALL, HOSTED), (SMALL, BIG), (BIG, SMALL), (SMALL, BIG, HOSTED)]),
    st.lists(st.tuples(texts, st.booleans()), min_size=1, max_size=7),
    st.sampled_from(Owner),
    st.sampled_from([None, POLICY]),
    st.booleans(),
    st.booleans(),
)
def test_a_route_that_can_be_probed_never_gives_an_unflagged_cut_answer_nor_loses_a_turn(
    chain, turns, owner, compaction, is_declared, is_listed
):
    def answer(sent):
        reply = ollama(sent, is_listed=is_listed)
        return Answered(reply, committed=chat.rules["is_stream"]) if isinstance(sent, Send) else reply

    windows = {route: WINDOWS[route] for route in chain}
    chat = Chat(windows, known=is_declared, owner=owner, compaction=compaction, can_probe=frozenset(chain))
    chat.answer = answer
    for text, is_stream in turns:
        chat.rules["is_stream"] = is_stream
        served = chat.say(text)
        (sent,) = [one for one, _ in chat.log if isinstance(one, Send)]
        assert all(true_tokens(one.request["messages"]) <= WINDOWS[one.route] for one in chat.asked)
        tokens = true_tokens(sent.request["messages"])
        if tokens > WINDOWS[served.route]:
            assert served.truncated
            assert HOSTED not in chain
        elif compaction is None and tokens + 8 <= WINDOWS[served.route]:  # The probe's own exchange takes 8.
            assert not served.truncated


def test_a_no_is_the_route_s_own_refusal_and_a_lone_route_still_answers():
    state, calls = run(TOO_LONG)
    assert (calls, state.served.truncated, state.attempts[0].spoilt) == (
        "probe ollama, ask hosted",
        False,
        Spoilt.WOULD_CUT,
    )
    assert run([*TOO_LONG, assistant(), user("Q")], ledger=state.ledger)[1] == "ask hosted"
    state, calls = run(TOO_LONG, chain=(SMALL,))
    assert (calls, state.served.truncated) == ("probe ollama, ask ollama", True)


@pytest.mark.parametrize("order", [1, -1])
def test_if_every_route_would_cut_the_one_with_most_room_answers(order):
    served = run(of_size(5_000), chain=(SMALL, BIG)[::order])[0].served
    assert (served.route, served.truncated) == (BIG, True)


def test_after_a_yes_an_answer_is_whole_whatever_its_count():
    state, calls = run(
        [user("a " * 1_500)], lambda sent: ollama(sent) if isinstance(sent, Probe) else completion("ok", 600)
    )
    assert (calls, state.served.truncated) == ("probe ollama, ask ollama", False)


def test_after_a_yes_a_summary_is_whole_whatever_its_count():
    chat = Chat({SMALL: 2_000}, can_probe=frozenset([SMALL]))

    def server(sent):
        was_probed = isinstance(sent, Summarise) and true_tokens(sent.request["messages"]) > 1_000
        return completion(SUMMARY, 9) if was_probed else ollama(sent)

    chat.answer = server
    served = chat.send([(user, assistant)[at % 2]("a " * 600) for at in range(5)])
    assert (served.truncated, served.compaction.failures) == (False, ())


def test_a_route_that_said_no_and_then_refuses_is_not_asked_again():
    def server(sent):
        return ollama(sent) if isinstance(sent, Probe) else too_long(1_900, 2_000)

    state, calls = run(TOO_LONG, server, chain=(SMALL,), max_tokens=500)
    assert (calls.count("ask ollama"), state.served) == (1, None)


def test_after_a_no_an_answer_is_cut_although_it_has_no_count():
    state, calls = run(TOO_LONG, lambda sent: ollama(sent) if isinstance(sent, Probe) else {}, chain=(SMALL,))
    assert (calls, state.served.truncated) == ("probe ollama, ask ollama", True)


def test_a_count_that_looks_cut_is_probed_although_the_request_seemed_sure_to_fit():
    ledger = run([user("a " * 1_500)])[0].ledger
    longer = [user("a " * 1_500), assistant(), user("Q")]
    state, calls = run(
        longer, lambda sent: Probed(None, None) if isinstance(sent, Probe) else completion("ok", 1_100), ledger
    )
    assert (calls, state.served.route) == ("ask ollama, probe ollama, ask hosted", HOSTED)


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({}, 512),
        ({"known": {SMALL: Capacity(3_000)}}, 512),
        ({"known": {SMALL: Capacity(1_500, source=Source.SERVER)}}, 1_500),
        ({"options": {"num_ctx": 1_500}}, 1_500),
        ({"options": {"num_ctx": 99_999}}, 2_048),
    ],
)
def test_a_request_that_surely_fits_is_not_probed(options, limit):
    def is_probed(size_bytes):
        return "probe" in run([user("a" * size_bytes)], **options)[1]

    settings = prompt_of({"messages": [user("a")], "options": options.get("options")}).settings
    most_bytes = limit - 256 - 32 - len(settings_text(settings))
    assert [is_probed(most_bytes), is_probed(most_bytes + 1)] == [False, True]


def test_the_window_of_the_running_model_and_the_last_count_spare_later_probes():
    state, calls = run(of_size(996))
    assert (calls, state.served.capacity.limit_tokens) == ("probe ollama, ask ollama", 2_000)
    longer = [[*of_size(996), assistant(""), user("a" * size_bytes)] for size_bytes in (936, 937)]
    assert [run(messages, ledger=state.ledger)[1] for messages in longer] == ["ask ollama", "probe ollama, ask ollama"]


@pytest.mark.parametrize(
    ("server", "now", "is_wanted"), [(ollama, 3_599, False), (ollama, 3_600, True), (unlisted, 0, True)]
)
def test_the_window_is_asked_for_once_an_hour_if_the_model_is_listed(server, now, is_wanted):
    turn = Turn((SMALL,), {"messages": [user("a" * 3_000)]}, now, can_probe=frozenset([SMALL]))
    actions = play(turn, server, ledger=run(of_size(996), server)[0].ledger)[1]
    assert [one.wants_window for one in actions if isinstance(one, Probe)] == [is_wanted]


@pytest.mark.parametrize("rendered", [None, completion("ok", 600), {"_debug_info": {"rendered_template": ""}}])
def test_a_failed_probe_is_not_repeated_for_an_hour_and_leaves_the_estimate_in_charge(rendered):
    def server(sent):
        return Probed(rendered, None) if isinstance(sent, Probe) else ollama(sent)

    state, calls = run([user("a " * 600)], server)
    assert (calls, state.attempts) == ("probe ollama, ask ollama", ())
    ledger = Ledger.from_json(state.ledger.to_json()).unwrap()
    assert [run([user("b " * 600)], server, ledger, now=now)[1] for now in (3_599, 3_600)] == [
        "ask ollama",
        "probe ollama, ask ollama",
    ]
    digits, known = [user("9" * 3_000)], {SMALL: Capacity(2_000)}
    assert [run(digits, server, one, known=known)[1] for one in (Ledger(), ledger)] == [
        "probe ollama, ask hosted",
        "ask hosted",
    ]


@pytest.mark.parametrize("error", [ConnectionError(), http_error(503)])
def test_an_outage_does_not_pause_the_probe(error):
    def down(sent):
        return Probed(None, None) if isinstance(sent, Probe) else error if sent.route == SMALL else ollama(sent)

    state, calls = run(of_size(600), down)
    assert (calls, run(of_size(600), ledger=state.ledger)[1]) == (
        "probe ollama, ask ollama, ask hosted",
        "probe ollama, ask ollama",
    )


def test_a_first_answer_that_shows_ollama_is_probed_after_the_call_and_later_ones_before():
    chain = (UNNAMED, HOSTED)
    assert [run(one, chain=chain)[1] for one in (of_size(9), TOO_LONG)] == [
        "ask local",
        "ask local, probe local, ask hosted",
    ]
    state, calls = run(of_size(600), chain=chain)
    assert (calls, state.served.route, state.served.truncated) == ("ask local, probe local", UNNAMED, False)
    assert run(TOO_LONG, ledger=state.ledger, chain=chain)[1] == "probe local, ask hosted"


def test_an_answer_that_was_shown_is_not_probed_afterwards():
    assert run(TOO_LONG, lambda sent: Answered(ollama(sent), committed=True), chain=(UNNAMED, HOSTED))[1] == "ask local"


@pytest.mark.parametrize("route", [HOSTED, Route("ollama", "m:cloud"), Route("ollama", "m", "https://ollama.com/v1")])
def test_a_server_that_would_charge_for_a_probe_gets_none(route):
    assert "probe" not in run(TOO_LONG, lambda _: {}, chain=(route,))[1]


def test_a_count_overrules_a_yes_to_a_probe_that_was_not_exact():
    def server(sent):
        if isinstance(sent, Probe):
            return evolve(ollama(sent), is_exact=False)
        return completion("ok", 600) if sent.route == SMALL else ollama(sent)

    state, calls = run([user("a " * 1_500)], server)
    assert (calls, state.attempts[0].spoilt) == ("probe ollama, ask ollama, ask hosted", Spoilt.CUT)


def test_a_model_that_takes_more_than_it_lists_is_kept():
    def mlx(sent):
        reply = ollama(sent)
        listing = {"models": [{"name": "big", "context_length": 1_000}]}
        return evolve(reply, running=listing if sent.wants_window else None) if isinstance(sent, Probe) else reply

    chat = Chat({BIG: 4_000, HOSTED: 1_000_000}, known=False, compaction=None, can_probe=frozenset([BIG]))
    chat.answer = mlx
    assert [chat.say("a " * 320).route for _ in range(14)] == [BIG] * 12 + [HOSTED] * 2
