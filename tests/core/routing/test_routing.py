import pytest
from returns.result import Failure

from routefit_core import (
    BadInput,
    BudgetPolicy,
    Capacity,
    Failed,
    Ledger,
    LookupFailed,
    Mention,
    Message,
    Missing,
    Reading,
    Reason,
    Refusal,
    RefusalKind,
    Route,
    RoutingPolicy,
    Session,
    Verdict,
)
from routefit_core.fallback.evidence import Counted, LearnedLimit
from routefit_core.routing import Answered, Done, Loaded, LookUp, Propagate, Read, Turn, begin, step
from tests.support.provider import assistant, user
from tests.support.simulation import counted, play, sends, too_long

S, L = Route("s", "m"), Route("l", "m")
KNOWN = {S: Capacity(1_000), L: Capacity(1_000_000)}
BIG = Session("big", [Message("user", "secret " * 200_000)])
NO_PLACE = "sessions are cited, but the request does not end in a user message"
FIRST = [user("secret one")]
SECOND = [*FIRST, assistant(), user("two")]


def turn(messages=FIRST, chain=(S, L), now=100, **options):
    return Turn(chain, {"messages": messages}, now, **options)


def served(state):
    return state.action.result.unwrap()


def ledger_after(answer, known=None, **options):
    return play(turn(**options), lambda _: answer, known, sessions=[BIG])[0].progress.ledger


def sizes(actions):
    return [(sent.route, sent.references.max_bytes) for sent in sends(actions)]


def test_a_reading_is_made_from_the_route_that_was_called_and_arrives_with_it():
    state, _ = play(turn(), lambda sent: ConnectionError() if sent.route == S else counted(4_321), KNOWN)
    result = served(state)
    assert (result.route, result.reading, result.response) == (L, Reading(L, 4_321), counted(4_321))
    assert (result.request, result.verdict.reason) == ({"messages": FIRST}, Reason.NO_READING)
    assert result.attempts == (Failed(S, Refusal(RefusalKind.OTHER), None),)
    assert state.progress.attempts == result.attempts
    assert str(result.attempts[0]) == "s/m: failed (ConnectionError)"
    assert str(result) == "l/m: served, 4,321 prompt tokens"
    assert [(one.route_key, one.finding, one.taken_at) for one in state.progress.ledger.evidence] == [
        (L.key, Counted(4_321), 100)
    ]
    later, _ = play(turn(SECOND, (L,)), lambda _: counted(4_400), KNOWN, state.progress.ledger)
    assert served(later).verdict == Verdict(L, Reason.FITS, 4_321, 4_549, 1_000_000)
    assert "secret" not in repr(state) + state.progress.ledger.to_json()


@pytest.mark.parametrize(
    "answer", [{}, counted(0), {"usage": {"iterations": [{"type": "message", "input_tokens": 5}] * 2}}]
)
def test_unknown_usage_replaces_nothing(answer):
    before = ledger_after(counted(500))
    state, _ = play(turn(SECOND), lambda _: answer, KNOWN, before)
    assert state.progress.ledger == before
    assert (served(state).reading, served(state).rollover_due, served(state).truncated) == (None, False, False)
    assert str(served(state)) == "s/m: served, prompt size unknown"


@pytest.mark.parametrize(
    ("message", "line", "advice"),
    [
        ("rate limit", "rate limited", "Wait"),
        ("max_tokens is too large", "refused the requested output size", "fewer output"),
        ("over 5 MB", "refused the request's size in bytes", "smaller attachments"),
        ("overloaded", "failed", "Check the server"),
    ],
)
def test_rate_limits_byte_limits_output_caps_and_outages_are_never_evidence(message, line, advice):
    state, actions = play(turn(cited=("big",)), lambda _: {"error": message}, sessions=[BIG])
    failure = state.action.result.failure()
    assert (state.progress.ledger, len(sends(actions)), failure.rollover_due) == (Ledger(), 2, False)
    assert [str(attempt) for attempt in failure.attempts] == [f"{route}: {line} (HTTP 200)" for route in (S, L)]
    assert advice in failure.attempts[0].advice
    assert failure.attempts[0].error == {"error": message}


@pytest.mark.parametrize(("tokens", "advice"), [(2_000, ""), (1_000, ""), (999, " Or ask for fewer output tokens.")])
def test_an_overflow_skips_that_route_from_then_on(tokens, advice):
    state, _ = play(turn(chain=(S,)), lambda _: too_long(tokens, 1_000))
    assert str(state.action.result.failure()).splitlines()[1] == (
        f"  s/m: refused as too long (HTTP 200, {tokens:,} prompt tokens, limit 1,000). "
        f"Compact the conversation or roll over to a new one.{advice}"
    )
    later, actions = play(turn(SECOND), lambda _: counted(5), ledger=state.progress.ledger)
    assert served(later).attempts == (Verdict(S, Reason.REFUSED_BEFORE, limit_tokens=1_000),)
    assert [sent.route for sent in sends(actions)] == [L]
    expired, _ = play(turn(SECOND, now=3_700), lambda _: counted(5), ledger=state.progress.ledger)
    assert served(expired).route == S


def test_a_stated_limit_still_skips_and_sizes_after_its_request_is_gone():
    ledger = ledger_after(too_long(2_000, 1_000), chain=(S,))
    state, _ = play(turn([user("new")]), lambda _: counted(990), ledger=ledger)
    assert served(state).rollover_due
    assert state.progress.ledger.limit(S) == LearnedLimit(S.key, 1_000, 100)
    disproved, _ = play(turn([user("new")]), lambda _: counted(5_000), {S: Capacity(9_000)}, ledger)
    assert (served(disproved).rollover_due, disproved.progress.ledger.limit(S)) == (False, None)
    again, _ = play(turn([user("other")], (S,), now=200), lambda _: too_long(), ledger=ledger)
    assert again.progress.ledger.limit(S) == LearnedLimit(S.key, 1_000, 100)
    assert sizes(play(turn(cited=("big",)), lambda _: {}, ledger=ledger, sessions=[BIG])[1]) == [(S, 2_400)]


def test_a_request_that_hides_its_prompt_leaves_no_evidence():
    hidden = Turn((S, L), {"input": "Q", "previous_response_id": "r"}, 0)
    state, _ = play(hidden, lambda sent: too_long(9, 5) if sent.route == S else counted(5))
    assert (served(state).reading, state.progress.ledger.evidence) == (Reading(L, 5), ())


def test_rollover_is_due_past_the_policy_s_threshold():
    def due(tokens, known=KNOWN, **options):
        return served(play(turn(**options), lambda _: counted(tokens), known)[0]).rollover_due

    assert [due(950), due(951), due(951, {}), due(501, policy=RoutingPolicy(threshold=0.5))] == [
        False,
        True,
        False,
        True,
    ]
    strict = turn(SECOND, policy=RoutingPolicy(threshold=0.5))
    assert served(play(strict, lambda _: {}, KNOWN, ledger_after(counted(501)))[0]).route == L


def test_a_pin_vision_and_a_summary_s_room_filter_the_chain():
    state, actions = play(turn(pin=L), lambda _: {})
    assert (served(state).attempts, actions[0]) == ((Verdict(S, Reason.NOT_PINNED),), LookUp(L))
    blind = {S: Capacity(1_000, vision=False)}
    assert served(play(turn([user([{"type": "image"}])]), lambda _: {}, blind)[0]).route == L
    assert served(play(turn(), lambda _: {}, blind)[0]).route == S
    summary = turn(SECOND, pin=S, summary_tokens=245)
    failure = play(summary, lambda _: {}, KNOWN, ledger_after(counted(500)))[0].action.result.failure()
    assert [attempt.reason for attempt in failure.attempts] == [Reason.NO_SUMMARY_ROOM, Reason.NOT_PINNED]


def test_a_failed_lookup_costs_a_route_only_if_a_budget_needs_its_window():
    failed = LookupFailed(OSError(), S)
    for options in ({}, {"cited": ("big",), "budget": BudgetPolicy(max_bytes=999)}):
        for lookup in (failed, Capacity(0)):
            assert served(play(turn(**options), lambda _: {}, {S: lookup}, sessions=[BIG])[0]).route == S
    assert served(play(turn(cited=("big",)), lambda _: {}, {S: failed}, sessions=[BIG])[0]).attempts == (failed,)
    state, actions = play(turn(chain=(S,), cited=("big",)), lambda _: {}, {S: failed})
    assert actions == [LookUp(S)]
    assert str(state.action.result.failure()).endswith("(OSError). Check its capacity service, or declare its window.")


def test_a_bug_propagates_and_a_committed_stream_never_falls_back():
    bug = KeyError()
    assert play(turn(), lambda _: bug)[0].action == Propagate(bug)
    sending = step(begin(turn(), Ledger()), Missing.CAPACITY)
    assert served(step(sending, Answered([counted(9)], committed=True))).route == S
    broken = step(sending, Answered([too_long()], committed=True))
    assert broken.turn is sending.turn
    assert ([one.route for one in broken.action.result.failure().attempts], broken.progress.ledger) == ([S], Ledger())
    for state, wrong in ((sending, Missing.CAPACITY), (begin(turn(), Ledger()), Loaded([Failure(bug)]))):
        with pytest.raises(TypeError, match=r"^(Missing is no answer to Send|Loaded is no answer to LookUp)$"):
            step(state, wrong)


def test_references_are_read_once_and_fitted_for_each_candidate():
    state, actions = play(
        turn(cited=("big", "big")), lambda sent: too_long() if sent.route == S else {}, KNOWN, sessions=[BIG]
    )
    assert sizes(actions) == [(S, 2_400), (L, 800_000)]
    assert [action.mentions for action in actions if isinstance(action, Read)] == [(Mention("big"),)]
    assert served(state).request == {"messages": [user(served(state).references.block + "\n\nsecret one")]}
    assert str(served(state)) == "l/m: served, prompt size unknown, references fitted to 800,000 bytes each"
    assert sizes(play(turn(cited=("a", "b")), lambda _: {}, KNOWN, sessions=[BIG, BIG])[1]) == [(S, 1_200)]


@pytest.mark.parametrize(
    ("known", "refusal", "budgets"),
    [
        ({}, too_long(), [65_536, 16_384, 4_096, 1_024]),
        ({S: Capacity(30_000, source="catalog")}, too_long(), [65_536, 16_384, 4_096, 1_024]),
        ({S: Capacity(30_000)}, too_long(), [65_536, 32_768, 16_384, 8_192]),
        ({}, too_long(9_000, 8_000), [65_536, 19_200, 9_600, 4_800]),
        ({}, too_long(90_000, 80_000), [65_536, 32_768, 16_384, 8_192]),
        ({}, too_long(8_000 + 65_536, 8_000), [65_536, 19_200]),
        ({}, too_long(8_000 + 65_537, 8_000), [65_536]),
    ],
)
def test_refits_are_bounded_and_stop_when_references_cannot_be_the_cause(known, refusal, budgets):
    _, actions = play(turn(chain=(S,), cited=("big",)), lambda _: refusal, known, sessions=[BIG])
    assert [size for _, size in sizes(actions)] == budgets


def test_a_raised_overflow_is_evidence_and_an_earlier_stated_limit_guides_its_refit():
    ledger = ledger_after(too_long(90_000, 80_000), chain=(S,), messages=[user("other")])
    error = type("APIError", (Exception,), {})("prompt is too long")
    state, actions = play(turn(chain=(S,), cited=("big",)), lambda _: error, ledger=ledger, sessions=[BIG])
    assert [size for _, size in sizes(actions)][:2] == [65_536, 32_768]
    assert state.progress.ledger.get(S).fingerprint != ledger.get(S).fingerprint


def test_a_refit_waits_until_every_route_has_refused_and_never_changes_an_explicit_budget():
    _, actions = play(turn(cited=("big",)), lambda _: too_long(), sessions=[BIG])
    assert [route for route, _ in sizes(actions)] == [S, L] * 4
    explicit = turn(cited=("big",), budget=BudgetPolicy(max_bytes=9_999))
    assert sizes(play(explicit, lambda _: too_long(), KNOWN, sessions=[BIG])[1]) == [(S, 9_999), (L, 9_999)]


def test_a_budget_too_small_for_any_message_skips_a_route_or_fails_if_explicit():
    state, _ = play(turn(cited=("big",)), lambda _: {}, {S: Capacity(20)}, sessions=[BIG])
    assert served(state).attempts == (Verdict(S, Reason.NO_REFERENCE_ROOM),)
    state, _ = play(turn(cited=("big",), budget=BudgetPolicy(max_bytes=9)), lambda _: {}, sessions=[BIG])
    assert "9 bytes is too small" in str(state.action.result.failure())


def test_a_source_that_cannot_be_read_ends_the_turn():
    reading = step(begin(turn(cited=("big",)), Ledger()), Missing.CAPACITY)
    failed = Failure(BadInput())
    assert step(reading, Loaded([failed])).action == Done(failed)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"chain": ()}, "the chain has no route"),
        ({"chain": (S,), "pin": L}, "the request is pinned to l/m, which is not a Route of the chain"),
        ({"pin": "s/m"}, "the request is pinned to 's/m', which is not a Route of the chain"),
        ({"summary_tokens": 9}, "a summary must be pinned to the route that holds its prefix"),
        ({"summary_tokens": "9", "pin": S}, "summary_tokens must be a positive whole number, not '9'"),
        ({"cited": ("a",), "messages": []}, NO_PLACE),
        ({"cited": ("a",), "own_id": "a"}, "session 'a' cites itself"),
        ({"cited": tuple("abcd")}, "4 sessions are cited, and max_sources is 3"),
    ],
)
def test_a_turn_that_makes_no_sense_fails_before_any_action(options, cause):
    before = ledger_after(counted(5))
    state, actions = play(turn(**options), None, ledger=before)
    assert actions == []
    assert (str(state.action.result.failure()), state.progress.ledger) == (cause, before)
