"""Where a citation's block goes, and which sessions are read for it (ADRs 0009 and 0017)."""

import pytest
from returns.result import Failure, Success

from routefit_core import BadInput, Ledger, LookupFailed, Mention, Message, Missing, Route, Session
from routefit_core.references.block import excerpts_of
from routefit_core.references.citing import Citation, newest_position
from routefit_core.references.fitting import whole
from routefit_core.routing import Answered, Loaded, Read, Turn, begin, step
from routefit_core.routing.state import Mentions
from routefit_core.wire.frames import ids_in_blocks
from tests.support.provider import assistant, user
from tests.support.simulation import play, prompt_of, sends, too_long

S, L = Route("s", "m"), Route("l", "m")
A, B, C = (f"@[](session:{name})" for name in "abc")
CALL, TOOL = assistant(None) | {"tool_calls": [{"id": "1"}]}, {"role": "tool", "content": "t"}
TALK = Session("a", [Message("user", "one")])


def played(messages, known=None, mentions=Mentions.READ, **options):
    turn = Turn((S, L), {"messages": messages}, 0, mentions=mentions, **options)
    return play(turn, lambda _: {}, known, Ledger(), [TALK])


def blocks(messages, **options):
    """The ids in each message's block."""
    sent = sends(played(messages, **options)[1])[0]
    return ["".join(ids_in_blocks(message["content"] or "")) for message in sent.request["messages"]]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([user("Q"), user("Q")], ["", "z"]),
        ([user(A), user("Q")], ["a", "z"]),
        ([user(A), user(B), user("Q")], ["a", "b", "z"]),
        ([user(A), assistant(), user("Q")], ["a", "", "z"]),
        ([user(A), assistant(), user(B)], ["a", "", "bz"]),
        ([user(A), assistant(), user(B), assistant(), user(C)], ["a", "", "b", "", "cz"]),
    ],
)
def test_the_host_s_ids_join_the_newest_message(messages, expected):
    assert blocks(messages, cited=(Mention("z"),)) == blocks(messages, cited=("z",)) == expected


def test_the_host_s_ids_are_new_citations_and_so_can_fail_the_turn():
    for text in (A, "Q"):
        assert "cites itself" in str(played([user(text)], cited=("z",), own_id="z")[0].failure)


def test_without_a_source_a_mention_is_plain_text():
    assert blocks([user(A)], mentions=Mentions.TEXT) == [""]
    assert blocks([user(A)], mentions=Mentions.TEXT, cited=("z",)) == ["z"]


def test_nothing_is_read_if_no_citation_is_left():
    for messages in ([user("Q")], [user("Q"), CALL, TOOL], [user(A), assistant(), user("Q")]):
        state, actions = played(messages, own_id="a")
        assert (state.failure, any(isinstance(action, Read) for action in actions)) == (None, False)


def test_the_result_gives_the_references_of_the_newest_citation():
    state, _ = played([user(A), assistant(), user(B), assistant(), user(C)])
    assert ids_in_blocks(state.action.result.unwrap().references.block) == ["c"]


def test_only_a_new_citation_waits_on_the_route_s_window():
    known, earlier = {S: LookupFailed(OSError())}, [user(A), assistant()]
    assert [sends(played([*earlier, user(text)], known)[1])[0].route for text in ("Q", B)] == [S, L]


def test_earlier_sessions_that_are_unreadable_are_passed_by():
    earlier = Citation(0, tuple(map(Mention, "ab")), is_new=False)
    assert list(excerpts_of([earlier], [Failure(BadInput()), Success(TALK)]).unwrap()) == ["b"]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([user("Q"), user("Q")], [1]),
        ([user("Q"), CALL, TOOL, assistant(), user("Q")], [4]),
        ([user("Q"), CALL, user("Q")], []),
        ([TOOL, user("Q")], []),
        ([user("Q"), TOOL], []),
        ([user("Q"), assistant(), assistant()], []),
    ],
)
def test_in_an_adapter_only_the_newest_message_enters_and_not_if_a_tool_may_have_added_it(messages, expected):
    assert newest_position(prompt_of({"messages": messages}), is_vouched=False) == expected


def test_a_title_and_a_folder_at_their_limits_stay_whole_and_empty_messages_have_no_number():
    excerpt = whole(Session("a", [Message("user", ""), Message("user", "x")], "t" * 200, "c" * 400))
    assert (excerpt.session.label, excerpt.session.cwd) == ("t" * 200, "c" * 400)
    assert [message.text for message in excerpt.session.messages] == ["x"]
    assert (excerpt.total_messages, list(excerpt.numbers)) == (1, [1])


def test_a_refit_starts_from_the_largest_snapshot_that_was_sent():
    read = Loaded([Success(TALK), Success(Session("b", [Message("user", "x" * 99_999)]))])
    state = begin(Turn((S,), {"messages": [user("Q")]}, 0, cited=("a", "b")), Ledger())
    for event in (Missing.CAPACITY, read, Answered(too_long()), Missing.CAPACITY):
        state = step(state, event)
    assert state.action.references.max_bytes == 65_536 // 4
