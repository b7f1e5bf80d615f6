import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from routefit_core import Capacity, Ledger, Missing, Reason, Route, Source, Spoilt
from routefit_core.routing import Answered, Turn, begin, step
from routefit_core.wire.messages import read_entry
from routefit_core.wire.prompts import fewest_tokens
from tests.support.provider import assistant, chunk, user
from tests.support.simulation import counted, play, too_long

S, L = Route("s", "m"), Route("l", "m")
FIRST = [{"role": "system", "content": "It is 09:00."}, user("word " * 1_000)]
SECOND = [*FIRST, assistant("word " * 100), user("word " * 100)]
CALL = {"tool_calls": [{"function": {"name": "f", "arguments": "a b c"}}]}


def send(reply, messages=FIRST, ledger=Ledger(), chain=(S, L), known=None, now=0, large=None, **settings):  # noqa: B008
    turn = Turn(chain, {"messages": messages, **settings}, now)
    state, _ = play(turn, lambda sent: reply if sent.route == S else large or {}, known, ledger)
    return state.action.result.unwrap(), state.progress.ledger


def is_cut(tokens, messages=SECOND, ledger=None, **options):
    served, _ = send(counted(tokens), messages, ledger or send(counted(1_200))[1], **options)
    return [getattr(attempt, "spoilt", None) for attempt in served.attempts] == [Spoilt.CUT]


@pytest.mark.parametrize(
    ("messages", "pieces"),
    [
        ([user("it's a_b, 12 (x) 中文中文 -- é!")], 12),
        ([user("-" * 999 + " " * 999), user([{"type": "image_url", "image_url": {"url": "a b c"}}])], 1),
        ([assistant("<think>a b</think>c d"), {"role": "system", "content": "e"}, user("f")], 4),
        ([assistant([{"type": "thinking", "thinking": "a b"}]) | {"reasoning_content": "c"}, user("d")], 1),
        ([assistant("a b") | CALL, {"role": "tool", "content": "c"}, assistant("d"), user("e")], 3),
        ([user("a"), assistant("b c")], 1),
    ],
)
def test_the_fewest_tokens_count_only_text_that_no_server_drops(messages, pieces):

    assert fewest_tokens([read_entry(user("x " * (100 - pieces))), *map(read_entry, messages)]) == 90


def test_a_count_under_the_fewest_tokens_of_the_whole_request_or_of_what_was_added_is_a_cut():
    assert [is_cut(tokens, FIRST, Ledger()) for tokens in (890, 891)] == [True, False]
    assert is_cut(880, [user("hi")], Ledger(), system="word " * 1_000)
    assert [is_cut(tokens) for tokens in (1_361, 1_362)] == [True, False]


def test_the_last_count_is_built_on_across_a_clock_a_dropped_note_and_any_wait():
    later = {"role": "system", "content": "It is 10:45."}
    assert is_cut(1_300, [later, *SECOND[1:]])
    assert is_cut(1_300, now=999_999)
    assert [is_cut(tokens, [later, user("word " * 990), *SECOND[2:]]) for tokens in (1_300, 1_320)] == [True, False]
    assert not is_cut(1_300, [later | {"content": "Something else."}, *SECOND[1:]])
    assert not is_cut(1_000, [later, user("word " * 900)])


@given(
    old=st.text("ab19*中 ", min_size=1, max_size=40),
    new=st.text("ab19*中 ", min_size=1, max_size=40),
    times=st.integers(1, 40),
)
def test_no_rewrite_of_the_last_message_is_taken_for_a_cut(old, new, times):
    """This server makes a token of each digit, space and byte of Chinese, and packs letters and stars tightly."""

    def honest(messages):
        text = "".join(message["content"] for message in messages)
        packed = sum(map(text.count, "ab*"))
        return max(len(text.encode()) - packed + packed // 8, fewest_tokens(list(map(read_entry, messages))))

    before = [*SECOND[:-1], user(old * times)]
    after = [*SECOND[:-1], user(new * times), assistant(), user("Go on.")]
    assert not is_cut(honest(after), after, send(counted(honest(before)), before)[1])


def test_small_shortfalls_add_up():
    history, ledger, routes = list(FIRST), send(counted(1_200))[1], []
    for _ in range(3):
        history += [assistant(), user("word " * 9)]
        served, ledger = send(counted(1_200), history, ledger)
        routes.append(served.route)
    assert routes == [S, L, L]


def test_a_count_that_equals_the_window_is_a_cut_unless_the_host_asked_for_one():
    known = {S: Capacity(2_000)}
    assert [is_cut(tokens, known=known) for tokens in (1_999, 2_000, 2_001)] == [False, True, False]
    assert not is_cut(9, truncation="auto")


def test_a_cut_is_evidence_and_its_answer_is_returned_only_when_no_route_takes_the_whole():
    served, ledger = send(counted(1_100), SECOND, send(counted(1_200))[1])
    assert (served.route, str(served.attempts[0])) == (L, "s/m: answered from a cut prompt (1,100 prompt tokens)")
    assert send({}, [*SECOND, assistant(), user("more")], ledger)[0].attempts[0].reason is Reason.CUT_BEFORE
    slid = [FIRST[0], *SECOND[2:], assistant(), user("-" * 6_000)]
    last, _ = send(counted(1_150), slid, ledger, large=too_long())
    assert (last.route, last.truncated, last.rollover_due, last.response) == (S, True, True, counted(1_150))
    assert [attempt.route for attempt in last.attempts] == [S, L]
    assert not send(counted(3_000), slid, ledger, large=too_long())[0].truncated


def test_of_two_cut_answers_the_one_that_read_more_is_returned_and_of_equals_the_earlier():
    served = [send(counted(tokens), large=counted(600))[0] for tokens in (599, 600, 601)]
    assert [(one.route, one.truncated) for one in served] == [(L, True), (S, True), (S, True)]
    assert send(counted(500), SECOND, send(counted(500))[1], large=counted(600))[0].route == L


@pytest.mark.parametrize("order", [1, -1])
def test_an_answer_that_is_only_doubted_beats_a_proven_cut_that_read_more(order):
    doubted, cut = Route("ollama", "a"), Route("ollama", "b")
    turn = Turn((doubted, cut)[::order], {"messages": [user("9" * 2_100)]}, 0)
    state, _ = play(turn, lambda sent: counted(1_900 if sent.route == doubted else 4_000), {cut: Capacity(4_000)})
    assert (state.served.route, state.served.truncated) == (doubted, True)


def test_counts_that_no_window_could_explain_are_not_judged():
    assert [is_cut(tokens, FIRST, Ledger()) for tokens in (255, 256)] == [False, True]
    for size_bytes, least_tokens in ((100, 512), (600, 424)):
        said = [one("a " * (size_bytes // 2)) for one in (user, assistant) * 20] + [user("Q")]
        assert [is_cut(tokens, said, Ledger()) for tokens in (least_tokens - 1, least_tokens)] == [False, True]


def test_no_cut_leaves_less_than_half_of_what_the_route_has_served():
    said = [one("a " * 50) for one in (user, assistant) * 20] + [user("Q")]
    ledger = send(counted(3_000), said)[1]
    longer = [*said, assistant(), user("Q")]
    assert [is_cut(tokens, longer, ledger) for tokens in (1_499, 1_500)] == [False, True]


def test_a_route_whose_counts_were_rough_once_is_believed_from_then_on():
    ledger = Ledger.from_json(send(counted(9))[1].to_json()).unwrap()
    assert (is_cut(600, SECOND, Ledger()), is_cut(600, SECOND, ledger)) == (True, False)
    assert not is_cut(600, SECOND, send(counted(1_200), ledger=ledger)[1])


def test_a_request_that_surely_fits_a_trusted_window_was_not_cut_unless_the_route_is_known_to_cut():
    most = 1_200 + 1_000 + 2 * 32
    assert [is_cut(1_100, known={S: Capacity(tokens)}) for tokens in (most - 1, most)] == [True, False]
    assert is_cut(1_100, known={S: Capacity(1_000_000, source=Source.CATALOG)})
    from_ollama = send(counted(1_200) | {"system_fingerprint": "fp_ollama"})[1]
    assert is_cut(1_100, ledger=from_ollama, known={S: Capacity(1_000_000)})


def test_the_count_before_a_cut_or_a_bare_refusal_is_the_window_as_far_as_compaction_goes():
    for reply in (counted(1_100), too_long()):
        ledger = send(reply, SECOND, send(counted(1_200))[1])[1]
        served, ledger = send(counted(1_190), [user("a new start")], ledger)
        assert (served.capacity, served.rollover_due) == (Capacity(1_200, source=Source.OBSERVED), True)
        assert (
            send(counted(1_250), [user("a new start"), assistant(), user("x")], ledger)[0].capacity.limit_tokens
            == 1_250
        )
    assert send(too_long(), [*FIRST, assistant(), user("x" * 1_900)], send(counted(1_200))[1])[1].limits == ()
    assert send(too_long(), [user("a"), assistant(), user("b")], send(counted(999), [user("a")])[1])[1].limits == ()


def test_a_committed_stream_reports_its_cut():
    state = step(begin(Turn((S, L), {"messages": FIRST}, 0), Ledger()), Missing.CAPACITY)
    served = step(state, Answered([chunk(assistant()), counted(600)], committed=True)).action.result.unwrap()
    assert (served.route, served.truncated) == (S, True)
    assert str(served).endswith(
        "600 prompt tokens, the model may not have seen the whole conversation, rollover is due"
    )


@given(st.lists(st.text("ab 中,.\n-", max_size=400), min_size=1, max_size=8), st.integers(0, 9))
def test_an_honest_server_is_never_taken_to_cut(said, overhead):
    """This tokenizer is very thrifty: a token for each run of one kind of character, and none for space."""

    def count(text):
        return sum(-(-len(run) // 3) if run[0] == "中" else 1 for run in re.findall(r"中+|[ab]+|[,.-]+", text))

    history, ledger = [], Ledger()
    for text in said:
        history += [user(text)]
        served, ledger = send(counted(1 + sum(count(one["content"]) + overhead for one in history)), history, ledger)
        assert (served.route, served.attempts) == (S, ())
        history += [assistant(text)]


def empty(finish, prompt=2_000, written=1, message=None):
    choice = {"message": message or assistant(""), "finish_reason": finish}
    return {"choices": [choice], "usage": {"prompt_tokens": prompt, "completion_tokens": written}}


@pytest.mark.parametrize(
    ("reply", "settings", "is_spoilt"),
    [
        (empty("model_context_window_exceeded", 0, 0), {}, True),
        (empty("length", written=16), {}, True),
        (empty("length", 3_900, 99), {"max_tokens": 100}, True),
        ([chunk(assistant("")), chunk({}, "model_context_window_exceeded")], {}, True),
        ({"content": [], "stop_reason": "model_context_window_exceeded"}, {}, True),
        (
            {
                "output": [],
                "status": "incomplete",
                "incomplete_details": {"reason": "max_output_tokens"},
                "usage": {"output_tokens": 0},
            },
            {},
            True,
        ),
        (
            {
                "candidates": [{"content": {"role": "model"}, "finishReason": "MAX_TOKENS"}],
                "usageMetadata": {"candidatesTokenCount": 0},
            },
            {},
            True,
        ),
        ({"output": {"message": assistant([])}, "stopReason": "model_context_window_exceeded"}, {}, True),
        (empty("stop", 4_401), {}, True),
        (empty("stop", 4_400), {}, False),
        (empty("stop", 4_401, message=assistant("a")), {}, False),
        (empty("length", written=17), {}, False),
        (empty("length", 3_900, 100), {"max_tokens": 100}, False),
        (empty("length"), {"max_tokens": 1}, False),
        (empty("stop"), {}, False),
        (empty("length", message=assistant("a")), {}, False),
        (empty("length", message=assistant(None) | CALL), {}, False),
    ],
)
def test_an_empty_answer_is_spoilt_only_if_the_window_was_full(reply, settings, is_spoilt):
    served, ledger = send(reply, known={S: Capacity(4_000, source="catalog")}, **settings)
    assert [attempt.spoilt for attempt in served.attempts] == [Spoilt.EMPTY] * is_spoilt
    assert send({}, SECOND, ledger, **settings)[0].route == (L if is_spoilt else S)


@pytest.mark.parametrize("block", [{"type": "image"}, {"type": "thinking"}])
def test_a_message_whose_size_no_text_shows_can_explain_a_small_count(block):
    said = [one("a " * 50) for one in (user, assistant) * 20] + [user("Q")]
    assert [is_cut(400, [*first, *said], Ledger()) for first in ([], [assistant([block])])] == [False, True]
