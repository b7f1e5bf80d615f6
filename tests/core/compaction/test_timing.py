"""When a summary is written (ADR 0023)."""

import pytest
from attrs import evolve

from routefit_core import BadInput, Capacity, CompactionPolicy, Reading, Route, RoutingPolicy, Source, summary_due
from routefit_core.compaction.timing import Sizing, is_waiting, sizing_of
from routefit_core.fallback.cuts import estimate_of
from routefit_core.fallback.evidence import Counted, Cut, Evidence, Overflowed, Sketch
from routefit_core.routing.state import Owner
from routefit_core.wire.digests import Size
from tests.core.compaction.chats import POLICY, SYSTEM, Chat, L, S, chat_round, talk
from tests.support.provider import assistant, user
from tests.support.simulation import draft_of, http_error

BOTH = {S: 2_000, L: 6_000}


def test_a_known_window_is_summarised_in_time_and_an_unknown_one_after_one_overflow():
    assert Chat(BOTH).converse(30) == [
        (13, "summarise on small, ask small"),
        (19, "summarise on small, ask small"),
        (25, "summarise on small, ask small"),
    ]
    assert Chat(BOTH, known=False).converse(30) == [
        (19, "ask small, ask large"),
        (20, "summarise on large, ask small"),
        (26, "summarise on small, ask small"),
    ]


def test_a_policy_can_use_every_window_first():
    calls = Chat(BOTH, compaction=evolve(POLICY, use_every_window=True)).converse(46)
    assert calls == [*((turn, "ask large") for turn in range(19, 44)), (44, "summarise on large, ask small")]


def test_at_tokens_summarises_early_and_needs_no_window():
    chat = Chat({S: 99_999}, known=False, compaction=evolve(POLICY, at_tokens=2_000))
    assert chat.converse(40) == [(20, "summarise on small, ask small"), (33, "summarise on small, ask small")]


def test_a_pinned_conversation_is_summarised_on_its_own_route_only():
    assert {call for _, calls in Chat(BOTH, pin=S).converse(30) for call in calls.split(", ")} == {
        "ask small",
        "summarise on small",
    }


def test_a_summary_that_the_host_asks_for_is_never_compacted():
    chat = Chat(known=False, pin=S, summary_tokens=99)
    assert (chat.send(talk(41)), chat.calls) == (None, "ask small")


def test_no_summary_is_written_that_would_save_little_or_would_not_win_its_route_back():
    for system_bytes, expected in ((5_000, []), (9_000, ["ask small, ask large", *["ask large"] * 5])):
        chat = Chat(BOTH)
        chat.history = [SYSTEM | {"content": "x" * system_bytes}]
        assert [calls for _, calls in chat.converse(6, 200)] == expected


def tool_loop(chat):
    messages, calls = [user("The task.")], []
    for number in range(12):
        messages += chat_round([str(number)], "", "x" * 1_500)
        chat.send(messages)
        calls.append(chat.calls)
    chat.send([*messages, assistant(), user("Next.")])
    return calls[4:], chat.calls


@pytest.mark.parametrize(
    ("owner", "next_turn"),
    [(Owner.ROUTEFIT, "summarise on large, ask small"), (Owner.FRAMEWORK, "summarise on large, ask large")],
)
def test_the_turn_s_own_results_are_taken_away_only_once_while_a_later_route_can_hold_them(owner, next_turn):
    calls = tool_loop(Chat({S: 2_000, L: 20_000}, owner=owner))
    assert calls == (
        [
            "summarise on small, ask small",
            "ask small",
            "ask small",
            "ask small",
            "ask small, ask large",
            "ask large",
            "ask large",
            "ask large",
        ],
        next_turn,
    )


@pytest.mark.parametrize("windows", [{S: 2_000}, {S: 2_000, L: 2_000}])
def test_with_no_larger_route_they_are_summarised_again(windows):
    assert tool_loop(Chat(windows))[0] == [
        "summarise on small, ask small",
        "ask small",
        "ask small",
        "summarise on small, ask small",
        "ask small",
        "ask small",
        "summarise on small, ask small",
        "ask small",
    ]


def test_a_pinned_turn_s_results_are_summarised_again_although_a_later_route_is_larger():
    assert tool_loop(Chat({S: 2_000, L: 20_000}, pin=S)) == tool_loop(Chat({S: 2_000}))


def test_at_tokens_takes_the_turn_s_own_results_away_although_a_later_route_can_hold_them():
    policy = evolve(POLICY, at_tokens=1_200)
    calls, _ = tool_loop(Chat({S: 4_000, L: 20_000}, compaction=policy))
    assert (calls.count("summarise on small, ask small") > 1, calls) == (
        True,
        tool_loop(Chat({S: 4_000}, compaction=policy))[0],
    )


def test_a_lone_route_that_is_too_full_is_summarised_although_the_host_may_have_others():
    chat = Chat({S: 8_000}, compaction=evolve(POLICY, use_every_window=True), is_open=True)
    chat.rules["policy"] = RoutingPolicy(threshold=0.5)
    assert [calls for _, calls in chat.converse(12, 1_600)] == ["summarise on small, ask small"]


def test_a_route_that_was_skipped_for_anything_but_size_is_not_won_back():
    chat = Chat(BOTH, pin=L)
    chat.send(talk(15))
    assert (chat.send(talk(17)).compaction, chat.calls) == (None, "ask large")


def test_summaries_are_not_used_once_compaction_is_off():
    chat = Chat(BOTH)
    chat.converse(14)
    chat.rules["compaction"] = None
    served = chat.say("Go on.")
    assert (len(chat.summaries.written), served.request["messages"]) == (1, served.history)


@pytest.mark.parametrize(("status", "known"), [(400, True), (403, False), (404, False), (429, False), (503, False)])
def test_an_error_that_cannot_be_about_size_shortens_nothing(status, known):
    chat = Chat({S: 30_000}, known=known)
    chat.answer = lambda sent: http_error(status)
    assert (chat.send(talk(41)), chat.calls) == (None, "ask small")


def is_taken_for_size(messages, route=S, capacity=None, **settings):
    chat = Chat({route: 1}, known=False, refusal=lambda *_: http_error(400))
    chat.known = {route: capacity} if capacity else {}
    chat.send(messages, **settings)
    return len(chat.log) > 1


def test_a_blank_400_may_be_about_size_past_two_thirds_of_the_window_with_the_output():
    messages = talk(21)
    spare = 20_000 - estimate_of(draft_of({"messages": messages}), None, 1_000).tokens
    taken = [is_taken_for_size(messages, S, Capacity(30_000), max_tokens=spare + more) for more in (0, 1)]
    assert taken == [False, True]


def test_a_blank_400_may_be_about_size_if_an_image_or_another_server_leaves_that_open():
    listed, image = Capacity(30_000, source=Source.CATALOG), user([{"type": "image_url", "image_url": {"url": "u"}}])
    assert not is_taken_for_size(talk(21), S, listed)
    assert is_taken_for_size([image, *talk(21)[1:]], S, listed)
    assert is_taken_for_size(talk(21), Route("s", "m", "https://own.example/v1"), listed)


def test_a_blank_400_is_taken_for_size_only_if_a_shorter_request_is_served():
    helped, in_vain = (Chat({S: tokens}, known=False, refusal=lambda *_: http_error(400)) for tokens in (3_000, 1))
    assert (helped.send(talk(41)).truncated, len(helped.summaries.written)) == (False, 1)
    assert (in_vain.send(talk(41)), in_vain.summaries.written) == (None, ())


@pytest.mark.parametrize(
    ("known", "options", "last_tokens"),
    [
        ({S: Capacity(8_000)}, {"answer_tokens": 44}, 8_000 - 800 - 1_000 - 256 - 44),
        ({S: Capacity(100_000)}, {"policy": RoutingPolicy(threshold=0.5)}, 50_000),
        ({S: Capacity(100_000)}, {"compaction": CompactionPolicy(at_tokens=900)}, 900),
        ({}, {"compaction": CompactionPolicy(at_tokens=900)}, 900),
    ],
)
def test_the_last_count_at_which_no_summary_is_due(known, options, last_tokens):
    assert [summary_due(Reading(S, last_tokens + more), known, **options).unwrap() for more in (0, 1)] == [False, True]


def test_the_reserve_is_the_policy_s_own_or_an_eighth_of_the_room_up_to_4096_tokens():
    limits = (800, 801, 999_999, None)
    assert list(map(CompactionPolicy().reserve_tokens, limits)) == [100, 101, 4_096, 1_024]
    assert list(map(CompactionPolicy(at_tokens=4_000).reserve_tokens, limits)) == [100, 101, 500, 500]
    assert list(map(CompactionPolicy(summary_tokens=1).reserve_tokens, limits)) == [1] * 4


@pytest.mark.parametrize(
    ("window", "at_tokens", "tokens"),
    [
        pytest.param(90_000, None, 9_000, id="a tenth of the window"),
        pytest.param(90_000, 8_000, 2_000, id="a quarter of at_tokens"),
        pytest.param(4_096, None, 600, id="600 on a small window"),
        pytest.param(1_000, None, 375, id="half of a tiny window, less the summary"),
        pytest.param(90_000, 800, 400, id="half of a tiny at_tokens"),
        pytest.param(None, None, 819, id="an unknown window counts as 8,192"),
    ],
)
def test_the_room_for_the_earlier_turns(window, at_tokens, tokens):
    assert CompactionPolicy(at_tokens=at_tokens).turns_tokens(window) == tokens


def test_a_small_window_that_is_already_full_gives_the_turns_only_their_tenth():
    assert [CompactionPolicy().turns_tokens(4_096, other) for other in (936, 937, 3_000)] == [600, 599, 409]


def test_the_task_may_take_three_tenths_of_the_window():
    assert CompactionPolicy().task_tokens(90_000) == 27_000


def test_a_tiny_policy_never_asks_for_no_words():
    assert CompactionPolicy(instruction="{words}", at_tokens=1).instruction_for(None) == "32"
    assert CompactionPolicy(instruction="{words}", summary_tokens=1).instruction_for(None) == "1"


@pytest.mark.parametrize(
    ("limit", "finding", "too_many_bytes", "expected"),
    [
        (None, None, None, Sizing(None, 3)),
        (None, None, 300, Sizing(101, 3)),
        (200, None, 300, Sizing(200, 3)),
        (201, None, 300, Sizing(101, 3)),
        (9_000, Counted(3_000), None, Sizing(9_000, 4)),
        (9_000, Counted(1_000), None, Sizing(9_000, 6)),
        (None, Counted(24_000), None, Sizing(None, 1)),
        (5_000, Overflowed(True, excess_tokens=1_000), None, Sizing(5_000, 2)),
        (None, Overflowed(True, excess_tokens=1_000), None, Sizing(4_001, 3)),
        (None, Cut(5_000), None, Sizing(4_001, 3)),
        (None, Overflowed(False), None, Sizing(4_001, 3)),
        (None, Overflowed(False), 300, Sizing(101, 3)),
        (None, Overflowed(False, output_tokens=9), None, Sizing(None, 3)),
    ],
)
def test_a_route_is_sized_by_what_it_made_of_12000_bytes(limit, finding, too_many_bytes, expected):
    fingerprint = evolve(draft_of({"messages": talk(1)}).fingerprint(None), sketch=Sketch("", Size(12_000, 0, 0)))
    evidence = finding and Evidence(S.key, fingerprint, finding, 0)
    assert sizing_of(limit and Capacity(limit), evidence, too_many_bytes) == expected


@pytest.mark.parametrize(("failures", "next_try"), [(1, 12), (2, 14), (3, 18), (99, 18)])
def test_after_a_failed_summary_the_history_must_grow_by_two_then_four_then_eight_messages(failures, next_try):
    habits = Chat().ledger.with_habits(S, 0, summary_failed_at=10, summary_failures=failures).habits_of(S)
    assert [length for length in range(99) if is_waiting(habits, length)] == list(range(11, next_try))


def test_wrong_input_is_named():
    assert str(summary_due(Reading(S, 9), {}).failure()) == "the window of small/m is unknown"
    for call, cause in (
        (lambda: CompactionPolicy(instruction=" "), "must not be blank"),
        (lambda: CompactionPolicy(instruction=None), "instruction must be a str"),
        (lambda: CompactionPolicy(summary_tokens=0), "summary_tokens must be"),
        (lambda: CompactionPolicy(keep_tools="ask_user"), "keep_tools must be a list"),
        (lambda: CompactionPolicy(keep_tools=[print]), "a name in keep_tools must be a str"),
        (lambda: CompactionPolicy(at_tokens=0), "at_tokens must be"),
        (lambda: CompactionPolicy(use_every_window="yes"), "use_every_window must be a bool"),
        (lambda: summary_due(Reading(S, 9), {}, answer_tokens=-1), "answer_tokens must be"),
        (lambda: summary_due(Reading(S, 9), {}, answer_tokens=True), "answer_tokens must be"),
        (lambda: summary_due(Reading(S, 9), {}, compaction=True), "compaction must be a CompactionPolicy"),
    ):
        with pytest.raises(BadInput, match=cause):
            call()
