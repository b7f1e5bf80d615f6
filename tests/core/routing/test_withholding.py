"""What later middleware keeps from the model, as the core sees it (ADR 0026)."""

import json

import pytest
from attrs import evolve
from returns.pipeline import is_successful

from routefit_core import Capacity, CompactionPolicy, Ledger, Missing, Route
from routefit_core.compaction.asking import transcript_of
from routefit_core.fallback.evidence import Withheld
from routefit_core.routing import Answered, Replied, Summarise, Turn, begin, step
from routefit_core.routing.after_call import SILENT_OVERFLOW
from routefit_core.wire.replies import UNEXPLAINED, Answer
from routefit_core.wire.view_frames import Label
from tests.core.compaction.chats import POLICY, SUMMARY, Chat, S, completion, talk
from tests.support.provider import assistant, user
from tests.support.simulation import prompt_of


@pytest.mark.parametrize(
    ("sent", "received", "withheld"),
    [
        (["A.", "B."], ["Note. A.", "B.\nNote."], Withheld.NOTHING),
        (["A.", "B."], ["A.\nB."], Withheld.NOTHING),
        (["My email is bob.smith@example.com"], ["My email is [EMAIL]"], Withheld.WORDS),
        (["4111 1111 1111 1111 please"], ["**** please"], Withheld.WORDS),
        (["My card is 4111."], ["[deleted]"], Withheld.MESSAGES),
        (["4821", "Go on."], ["Go on. request 94821"], Withheld.MESSAGES),
        (["My pin is 1234.", "My card is 4111."], ["My card is ****."], Withheld.MESSAGES),
    ],
)
def test_added_text_withholds_nothing_a_mask_words_and_a_lost_text_messages(sent, received, withheld):
    state = step(begin(Turn((Route("a", "m"),), {"messages": list(map(user, sent))}, 0), Ledger()), Missing.CAPACITY)
    state = step(state, Replied(Answer(), None, received={"messages": list(map(user, received))}))
    assert Ledger.from_json(state.ledger.to_json()).unwrap().withheld is withheld


def exchange(arguments='{"path": "keys"}', result="The key is 4111.", answer="It has four digits."):
    call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": arguments}}
    called = assistant(None) | {"tool_calls": [call]}
    return [
        user("Go."),
        called,
        {"role": "tool", "tool_call_id": "1", "content": result},
        assistant(answer),
        user("So?"),
    ]


@pytest.mark.parametrize(
    ("received", "withheld"),
    [
        (exchange(result="[cleared]", arguments="[cleared]"), Withheld.NOTHING),
        (exchange(arguments="{}"), Withheld.WORDS),
        (exchange(result="Untrusted: The key is 4111."), Withheld.NOTHING),
        (exchange(result="The key [an image] is 4111.", arguments='{"for": {"path": "keys"}}'), Withheld.NOTHING),
        (exchange(result="The key is ****."), Withheld.WORDS),
        (exchange(result="[removed]"), Withheld.WORDS),
        (exchange(arguments='{"path": "****"}'), Withheld.WORDS),
        ([exchange()[0], *exchange()[3:]], Withheld.WORDS),
        (exchange(answer="It has **** digits."), Withheld.WORDS),
    ],
)
def test_a_mask_is_seen_in_a_tool_s_call_in_its_result_and_in_an_answer(received, withheld):
    state = step(begin(Turn((Route("a", "m"),), {"messages": exchange()}, 0), Ledger()), Missing.CAPACITY)
    state = step(state, Replied(Answer(), None, received={"messages": received}))
    assert Ledger.from_json(state.ledger.to_json()).unwrap().withheld is withheld


def test_only_a_whole_history_that_arrives_unchanged_shows_that_nothing_is_withheld():
    chat = Chat()
    chat.converse(14)
    chat.ledger = evolve(chat.ledger, withheld=Withheld.WORDS)
    chat.say("Under a view.")
    assert chat.ledger.withheld is Withheld.WORDS
    chat.send([user("Whole.")])
    assert chat.ledger.withheld is Withheld.NOTHING


@pytest.mark.parametrize(
    ("reply", "received", "withheld"),
    [
        (Answer(prompt_tokens=9), None, Withheld.NOTHING),
        (SILENT_OVERFLOW, None, Withheld.NOTHING),
        (Answer(), None, Withheld.WORDS),
        (UNEXPLAINED, None, Withheld.WORDS),
        (Answer(prompt_tokens=9), {"messages": exchange(result="[cleared]")}, Withheld.WORDS),
    ],
    ids=["answered", "refused", "answered with no count", "failed", "the masked result was cleared"],
)
def test_a_mask_is_forgotten_only_if_the_model_has_had_every_word(reply, received, withheld):
    state = step(begin(Turn((S,), {"messages": exchange()}, 0), Ledger(withheld=Withheld.WORDS)), Missing.CAPACITY)
    assert step(state, Replied(reply, None, received=received)).ledger.withheld is withheld


def masked(request):
    return json.loads(json.dumps(request).replace("4111", "****"))


def transcript_in_pieces(state):
    pieces = []
    while isinstance(state.action, Summarise):
        pieces.append(state.action.piece.text)
        state = step(state, Answered(completion(SUMMARY)))
    return "".join(reversed(pieces))


def rehearsing(history, withheld=Withheld.NOTHING):
    """A summary has been asked for, of a history that its route can't take at once."""
    options = {"compaction": CompactionPolicy(), "only_summarises": True, "has_later_middleware": True}
    return step(begin(Turn((S,), {"messages": history}, 0, **options), Ledger(withheld=withheld)), Capacity(2_000))


@pytest.mark.parametrize("added_at", [None, 0, 3, 99], ids=["nothing added", "first", "beside the masked one", "last"])
def test_pieces_wait_for_a_rehearsal_and_hold_all_and_only_what_came_through_it(added_at):
    state = rehearsing([*exchange(), assistant(), *talk(21)])
    assert state.action.is_rehearsal
    received = masked(state.action.request)
    summarised = prompt_of(received).said[: state.action.writing.summary.length]
    if added_at is not None:
        received["messages"].insert(added_at, user("A reminder."))
    state = step(state, Replied(SILENT_OVERFLOW, None, received=received))
    transcript = transcript_in_pieces(state)
    assert ("4111" in transcript, "It has four digits." in transcript) == (False, True)
    assert "The key is ****." in transcript
    assert all(entry.transcript in transcript for entry in summarised)


@pytest.mark.parametrize("secret", ["4111", "none"], ids=["masked now", "masked only before the summary"])
def test_a_rehearsal_holds_no_more_than_the_writer_s_view_and_its_pieces_start_where_the_summary_ends(secret):
    chat = Chat({S: 4_000})
    chat.summarise(talk(21))
    history = [
        *talk(21),
        assistant(),
        *exchange(result=f"The key is {secret}."),
        assistant(),
        *[user("Word. " * 200), assistant()] * 12,
        user("And?"),
    ]
    turn = Turn((S,), {"messages": history}, 0, compaction=POLICY, only_summarises=True, has_later_middleware=True)
    state = step(begin(turn, Ledger(withheld=Withheld.WORDS), chat.summaries), Capacity(2_000))
    assert (state.action.is_rehearsal, state.action.prompt.said[0].is_summary) == (True, True)

    received = masked(state.action.request) if secret == "4111" else None
    state = step(state, Replied(SILENT_OVERFLOW, None, received=received))
    [summary] = chat.summaries.written
    expected = transcript_of(prompt_of(masked({"messages": history})), state.action.writing.summary.length)
    assert transcript_in_pieces(state) == expected.removeprefix(
        transcript_of(prompt_of({"messages": history}), summary.length)
    )


def test_under_a_mask_no_piece_follows_a_rehearsal_that_never_came_to_the_mask():
    state = step(rehearsing(talk(21), Withheld.WORDS), Replied(UNEXPLAINED, None))
    assert not is_successful(state.action.result)


def test_a_view_s_lines_are_chosen_again_if_a_request_for_a_summary_shows_a_mask_and_then_fails():
    history = [*exchange(), assistant(), *talk(21)]
    policy = CompactionPolicy(keep_tools=["read"])
    turn = Turn((S,), {"messages": history}, 0, compaction=policy, only_summarises=True)
    state = step(begin(turn, Ledger()), Missing.CAPACITY)
    assert Label.RESULT in [line.label for line in state.action.writing.summary.shown]

    state = step(state, Replied(UNEXPLAINED, None, received=masked(state.action.request)))
    [summary] = state.summaries.written
    assert Label.RESULT not in [line.label for line in summary.shown]
