"""The records that stand beside a history (ADR 0023)."""

import json

import pytest
from attrs import evolve

from routefit_core import Route
from routefit_core.compaction.summaries import MAX_SUMMARIES_BYTES, Gap, Shown, Summaries, summary_for
from routefit_core.wire.view_frames import Label
from tests.core.compaction.chats import SYSTEM, Chat, L, S, summary_of
from tests.support.provider import assistant, user
from tests.support.simulation import prompt_of

STORED = summary_of(
    3,
    Gap(0, 9),
    "A secret 中.",
    shown=(Shown(Label.CALL, 2, 1),),
    standing=(1,),
    media=(0,),
    result_marks=("0a1b2c3d:9",),
    transcript_chars=9,
    has_own_history=True,
)


def summary(route, length, *parts):
    return summary_of(length, *parts, route=route)


def test_a_stored_line_with_no_range_of_characters_is_shown_whole():
    stored = Summaries((STORED,)).to_json()
    without_a_range = stored.replace('["call",2,1,0,0]', '["call",2,1]')
    assert without_a_range != stored and Summaries.from_json(without_a_range).unwrap().written == (STORED,)


@pytest.mark.parametrize(
    ("position", "message", "holds"),
    [
        (0, SYSTEM | {"content": "Be kind."}, True),
        (1, user("An edit."), False),
        (26, assistant("A regenerated answer, which the summary's writer saw."), False),
        (27, user("An edit after that."), True),
    ],
)
def test_an_edit_or_a_regenerated_answer_voids_a_summary(position, message, holds):
    chat = Chat()
    chat.converse(14)
    edited = [*chat.history[:position], message, *chat.history[position + 1 : -1]]
    assert bool(chat.summaries.of(prompt_of({"messages": edited}))) is holds
    chat.script = [ConnectionError()]
    assert (chat.send(edited).request["messages"] != edited) is holds


def test_a_history_that_is_rolled_back_gets_the_summary_before_and_then_none():
    chat = Chat()
    chat.converse(23)
    lengths = [
        [one.length for one in chat.summaries.of(prompt_of({"messages": chat.history[:end]}))] for end in (39, 38, 26)
    ]
    assert lengths == [[25, 37], [25], []]


def test_a_summary_applies_to_its_route_and_to_those_after_it():
    first, second, further = summary(S, 5), summary(L, 5), summary(S, 7)
    assert [summary_for(route, (S, L), [second]) for route in (S, L)] == [None, second]
    assert [summary_for(L, (S, L), valid) for valid in ([first], [second, first], [further, second])] == [
        first,
        second,
        further,
    ]
    assert summary_for(S, (S, L), [summary(S, 9, Gap(0, 1)), first, newer := summary(S, 5, "Newer.")]) == newer


def test_a_route_keeps_its_two_newest_complete_summaries_and_one_that_is_newer():
    other, (one, two, three), unfinished = summary(L, 1), (summary(S, n) for n in (1, 2, 3)), summary(S, 4, Gap(0, 1))
    kept = Summaries().adding([other, one, two, three, three])
    assert kept.written == (other, two, three)
    assert kept.adding([summary(S, 4, Gap(0, 2)), unfinished]).written == (other, two, three, unfinished)
    assert kept.adding([unfinished, one]).written == (other, three, one)


def test_merging_takes_over_only_what_a_turn_added():
    before = Summaries((summary(S, 1),))
    after, meanwhile = before.adding([summary(L, 2)]), Summaries((summary(S, 3),))
    assert before.merged(before, after) is after
    assert meanwhile.merged(before, after).written == (summary(S, 3), summary(L, 2))


def test_summaries_survive_json_and_keep_their_text_out_of_a_repr():
    summaries = Summaries((STORED,))
    text = summaries.to_json()
    assert Summaries.from_json(text).unwrap() == Summaries.from_json(text.encode()).unwrap() == summaries
    assert (json.loads(text)["version"], "secret" in repr(summaries)) == (2, False)


def test_stored_summaries_are_at_most_16_mib():
    text = Summaries().to_json().ljust(MAX_SUMMARIES_BYTES)
    assert (len(text), Summaries.from_json(text).unwrap()) == (16 * 1_024**2, Summaries())
    assert "at most 16 MiB" in str(Summaries.from_json(text + " ").failure())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "are JSON text"),
        *((text, "are damaged") for text in ("", "[]", '{"version":1}', "\ud800", b"\xff")),
        ('{"version":3,"summaries":[]}', "format version 3, and this routefit reads versions 1 and 2"),
        (Summaries((evolve(STORED, parts=(Gap(-1, 9),)),)).to_json(), "are damaged"),
        *(
            (Summaries((evolve(STORED, **change),)).to_json(), "does not agree with its own length")
            for change in (
                {"parts": ()},
                {"digest_length": 2},
                {"shown": (Shown(Label.USER, 3),)},
                {"media": (3,)},
                {"standing": (3,)},
            )
        ),
    ],
    ids=lambda value: ascii(value)[-20:],
)
def test_damaged_summaries_are_named(text, cause):
    assert cause in str(Summaries.from_json(text).failure())


# As release 0.3.0 stored it for the history below. Its room held the old port, and not the message that changed it.
VERSION_1 = (
    '{"version":1,"summaries":[{"digest":"b7fb11eb881efec2","digest_length":27,"length":25,"parts":["Some notes."],'
    '"quoted":[[0,0],[24,0],[21,0],[15,0],[12,0],[9,0],[6,0],[3,0]],"route_key":"4dca0f814fe1b72e","standing":[]}]}'
)


ROUTE_OF_VERSION_1 = Route("s", "m")


def history_of_version_1():
    said = ["Help me with the server.", "The port is 3194.", *(f"Question {number}?" for number in range(2, 10))]
    said[6] = "Change of plan: from today the server listens on port 8980."
    answer = [{"type": "reasoning", "summary": []}, assistant("Noted. " * 60)]
    return [item for text in said for item in (user(text), *answer)][:-2]


def test_a_summary_of_version_1_applies_and_its_view_is_chosen_anew():
    chat, history = Chat({ROUTE_OF_VERSION_1: 9_000}, key="input"), history_of_version_1()
    chat.summaries = Summaries.from_json(VERSION_1).unwrap()
    assert Summaries.from_json(chat.summaries.to_json()).unwrap() == chat.summaries
    record, *tail = chat.send(history).request["input"]
    assert (chat.calls, tail) == ("ask s", history[-3:])
    assert record["content"].index("Some notes.") < record["content"].index("3194") < record["content"].index("8980")
    assert chat.send(history).request["input"] == [record, *tail]


def test_a_summary_of_version_1_is_void_after_an_edit():
    chat, edited = Chat({ROUTE_OF_VERSION_1: 9_000}, key="input"), [user("Another."), *history_of_version_1()[1:]]
    chat.summaries = Summaries.from_json(VERSION_1).unwrap()
    assert chat.send(edited).request["input"] == edited
