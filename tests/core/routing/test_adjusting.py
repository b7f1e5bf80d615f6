"""Output room: when it is lowered, to what, and what is advised."""

import pytest
from attrs import evolve

from routefit_core import Capacity, CompactionPolicy, Message, Reason, Refusal, RefusalKind, Remedy, Route, Session
from routefit_core.routing import Replied, Turn
from tests.support.provider import user
from tests.support.simulation import counted, http_error, play, sends, too_long

S, L = Route("s", "m"), Route("l", "m")


def vllm(prompt, window=4_096, at_least=False):
    def answer(sent):
        asked = sent.request["max_tokens"]
        if prompt + asked <= window:
            return {}
        said = f"at least {window + 1 - asked}" if at_least else prompt
        return http_error(400, f"maximum context length is {window} tokens. Your prompt contains {said} input tokens")

    return answer


def outputs(answer, asked, chain=(S,), size_bytes=8_000):
    state, actions = play(Turn(chain, {"messages": [user("x" * size_bytes)], "max_tokens": asked}, 0), answer)
    return [sent.request["max_tokens"] for sent in sends(actions)], state.action.result


def test_output_is_lowered_only_after_every_route_has_refused_all_of_it():
    assert outputs(lambda sent: vllm(2_000)(sent) if sent.route == S else {}, 3_000, (S, L))[0] == [3_000, 3_000]
    asked, result = outputs(vllm(2_000), 3_000, (S, L))
    assert (asked, result.unwrap().route, result.unwrap().lowered_output_tokens) == ([3_000, 3_000, 2_095], S, 2_095)
    assert str(result.unwrap()).endswith("output lowered to 2,095 tokens")


@pytest.mark.parametrize(
    ("answer", "asked", "size_bytes", "expected"),
    [
        (vllm(3_500, at_least=True), 4_000, 8_000, [4_000, 2_000, 1_000, 500]),
        (vllm(9_000, at_least=True), 4_000, 8_000, [4_000, 2_000, 1_000, 500, 250, 125, 62]),
        (vllm(9_000, at_least=True), 4_000, 99_999, [4_000]),
        (vllm(4_079), 99, 8_000, [99, 16]),
        (vllm(4_080), 99, 8_000, [99]),
        (vllm(5_000), 99, 8_000, [99]),
        (lambda sent: http_error(400, "max_tokens: 9000 > 512, which is the maximum allowed"), 9_000, 9, [9_000, 512]),
        (
            lambda sent: http_error(400, "prompt is too long") if sent.request["max_tokens"] > 999 else {},
            4_000,
            9,
            [4_000, 2_000, 1_000, 500],
        ),
        (lambda sent: http_error(400, "prompt is too long"), 4_000, 8_000, [4_000]),
    ],
)
def test_the_output_that_is_tried_follows_what_the_refusal_states(answer, asked, size_bytes, expected):
    assert outputs(answer, asked, size_bytes=size_bytes)[0] == expected


@pytest.mark.parametrize(
    ("answer", "size_bytes", "remedy"),
    [
        (vllm(9), 9, Remedy.LESS_OUTPUT),
        (vllm(9, at_least=True), 9, Remedy.LESS_OUTPUT),
        (vllm(2_047), 9, Remedy.LESS_OUTPUT),
        (lambda sent: too_long(), 9_000, Remedy.COMPACT),
        (vllm(2_048), 9, Remedy.COMPACT_OR_LESS_OUTPUT),
        (vllm(4_096), 9, Remedy.COMPACT),
    ],
)
def test_compaction_is_advised_only_where_the_prompt_takes_the_room(answer, size_bytes, remedy):
    def then_down(sent):
        return answer(sent) if sent.request["max_tokens"] == 4_096 else ConnectionError()

    assert outputs(then_down, 4_096, size_bytes=size_bytes)[1].failure().attempts[0].remedy is remedy


def test_output_is_not_lowered_once_a_lower_bound_on_the_prompt_reaches_the_limit():
    def refusal(tokens):
        return Replied(Refusal(RefusalKind.CONTEXT_OVERFLOW, 400, tokens, 4_096, prompt_is_lower_bound=True), None)

    assert [outputs(lambda _, n=n: refusal(n), 999)[0][:2] for n in (4_095, 4_096)] == [[999, 499], [999]]


def test_output_is_lowered_only_after_the_routes_that_were_put_off_have_been_asked():
    request = {"messages": [user("x")], "max_tokens": 500}
    ledger = play(Turn((L,), request, 0), lambda _: too_long(2_000, 1_000))[0].ledger
    _, actions = play(Turn((S, L), request, 0), lambda sent: too_long(900, 1_000), ledger=ledger)
    assert [(sent.route, sent.request["max_tokens"]) for sent in sends(actions)][:3] == [(S, 500), (L, 500), (S, 99)]


def test_a_skip_is_not_one_of_a_route_s_six_retries():
    turn = Turn((S, L), {"messages": [user("x" * 8_000)], "max_tokens": 4_000}, 0)
    ledger = play(turn, lambda _: too_long())[0].ledger
    _, actions = play(turn, vllm(9_000, at_least=True), ledger=ledger)
    assert [sent.route for sent in sends(actions)] == [S, L] * 7


def test_a_bug_in_a_later_sender_is_not_put_off_for_an_adjusted_request():
    answers = {S: too_long(900, 1_000), L: KeyError()}
    _, actions = play(Turn((S, L), {"messages": [user("x")], "max_tokens": 500}, 0), lambda sent: answers[sent.route])
    assert [sent.route for sent in sends(actions)] == [S, L]


def test_references_are_not_refitted_when_it_is_the_output_that_takes_the_room():
    turn = Turn((S,), {"messages": [user("x")], "max_tokens": 9_000}, 0, cited=("a",))
    _, actions = play(turn, vllm(999), sessions=[Session("a", [Message("user", "x" * 2_000)])])
    assert [sent.request["max_tokens"] for sent in sends(actions)] == [9_000, 3_096]


def test_references_are_refitted_only_after_the_routes_that_were_put_off_have_been_asked():
    turn = Turn((S, L), {"messages": [user("x")]}, 0, cited=("a",))
    sessions = [Session("a", [Message("user", "x" * 99_999)])]
    ledger = play(evolve(turn, chain=(L,)), lambda _: counted(99_000), sessions=sessions)[0].ledger
    _, actions = play(turn, lambda _: too_long(), {L: Capacity(80_000)}, ledger, sessions)
    assert [(sent.route, sent.verdict.reason) for sent in sends(actions)][:2] == [
        (S, Reason.NO_READING),
        (L, Reason.LAST_RESORT),
    ]


def test_references_are_refitted_before_anything_is_summarised():
    turn = Turn((S,), {"messages": [user("x")]}, 0, cited=("a",))
    sessions = [Session("a", [Message("user", "x" * 99_999)])]

    def requests(compaction):
        actions = play(evolve(turn, compaction=compaction), lambda _: too_long(), sessions=sessions)[1]
        return [sent.request for sent in sends(actions)]

    plain = requests(None)
    assert (len(plain) > 1, requests(CompactionPolicy())[: len(plain)]) == (True, plain)


def test_an_output_cap_does_not_bring_back_a_route_that_is_skipped_for_size():
    turn = Turn((S, L), {"messages": [user("Q")], "max_tokens": 9_000}, 0)
    ledger = play(turn, lambda sent: too_long(9_999, 8_000) if sent.route == S else {})[0].ledger
    state, _ = play(turn, lambda _: {}, ledger=ledger.with_habits(S, 0, output_cap=(4_096, 0)))
    assert [one.reason for one in state.attempts] == [Reason.REFUSED_BEFORE]


def test_a_stated_output_cap_is_remembered_for_an_hour():
    def capped(sent):
        is_refused = sent.route == S and sent.request["max_tokens"] > 4_096
        return http_error(400, "max_tokens must be at most 4096") if is_refused else {}

    def calls(asked, now=0, chain=(S,), **options):
        turn = Turn(chain, {"messages": [user("Q")], "max_tokens": asked}, now, **options)
        return [(sent.route, sent.request["max_tokens"]) for sent in sends(play(turn, capped, None, ledger)[1])]

    ledger = play(Turn((S,), {"messages": [user("Q")], "max_tokens": 9_000}, 0), capped)[0].ledger
    assert [calls(4_097, now) for now in (3_599, 3_600)] == [[(S, 4_096)], [(S, 4_097), (S, 4_096)]]
    assert [calls(asked, chain=(S, L)) for asked in (4_096, 4_097)] == [[(S, 4_096)], [(L, 4_097)]]
    assert calls(4_097, is_open=True) == [(S, 4_097)]
