import pytest
from attrs import evolve
from returns.result import Failure, Success

from routefit_core import BadInput, BudgetPolicy, Explicit, Ledger, Message, Missing, Route, Session, render_references
from routefit_core.references.citing import entering_positions, find_citations, has_cited, newest_position
from routefit_core.routing import Loaded, Read, Turn, begin, step
from routefit_core.routing.state import Mentions
from routefit_core.wire.frames import BLOCK_CLOSING, BLOCK_OPENING, without_blocks
from tests.support.provider import assistant, user
from tests.support.released import old_view
from tests.support.simulation import prompt_of

A, B = "@[](session:a)", "@[](session:b)"
SYSTEM, TOOL = {"role": "system", "content": B}, {"role": "tool", "content": B}
CALL, RESULT = assistant(None) | {"tool_calls": [{"id": "1"}]}, {"type": "tool_result", "content": B}
TALK = Session("a", [Message("user", "one " * 99), Message("assistant", "two " * 99)], captured_through=1)
BLOCK = render_references([TALK], Explicit(500)).unwrap().block
WITHDRAWN = "@[](withdrawn:a)"


def cited(messages):
    """Each citation's position and ids. New ones are in capitals."""
    prompt = prompt_of({"messages": messages})
    return " ".join(
        f"{one.position}{mention.session_id.upper() if one.is_new else mention.session_id}"
        for one in find_citations(prompt, entering_positions(prompt))
        for mention in one.mentions
    )


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([user(B), assistant(B), user(A)], "0b 2A"),
        ([SYSTEM, user(A), SYSTEM, user([{"type": "text", "text": B}]), SYSTEM], "1A 3B"),
        ([user(A), assistant("a prefill")], "0A"),
        ([{"parts": [{"text": A}]}], "0A"),
        ([user(A), CALL, TOOL], "0a"),
        ([user(A), CALL, user([RESULT])], "0a"),
        ([user("Q"), CALL, user([RESULT, {"type": "text", "text": A}])], "2A"),
        ([user(B) | {"checkpoint": True}, user(old_view(B)), user(A)], "2A"),
        ([user(A), assistant(), user(A)], "2A"),
        ([user(f"{BLOCK}\n\n{A} {B}")], "0B"),
        ([user(A), user(f"{BLOCK}\n\nQ")], ""),
        ([user(f"{BLOCK}\n\n{A}"), assistant(BLOCK), user(A)], "2A"),
        ([user(f"{BLOCK_OPENING} is what? {A} And {BLOCK_CLOSING}?")], "0A"),
        ([user("Q"), CALL, TOOL, user(B), assistant(), user(A), assistant(), user("Q")], "5a"),
        ([user(A), assistant(), user(f"{WITHDRAWN} {B}")], "2B"),
        ([user(WITHDRAWN), assistant(), user(A)], "2A"),
    ],
)
def test_only_what_the_user_typed_cites_and_only_while_its_block_is_missing(messages, expected):
    assert cited(messages) == expected


def test_a_message_after_a_tool_call_cites_only_while_it_enters():
    doubtful = [user("Q"), CALL, TOOL, user(B), assistant(), user("Q")]
    assert (cited(doubtful), cited([user(B), *doubtful[1:]])) == ("", "0b")
    prompt = prompt_of({"messages": doubtful[:4]})
    assert [newest_position(prompt, is_vouched=is_sure) for is_sure in (True, False)] == [[3], []]


@pytest.mark.parametrize(
    ("messages", "vouched", "expected"),
    [
        ([user(A)], [], True),
        ([user(B)], ["b"], False),
        ([user(f"{BLOCK}\n\nQ")], [], True),
        ([user("Q"), assistant(f"{BLOCK} {A}")], [], False),
        ([user("Q"), CALL, TOOL | {"content": f"{BLOCK} {A}"}], [], False),
        ([user("Q"), CALL, TOOL, user(f"{BLOCK} {A}")], [], False),
        ([user("Q"), CALL, TOOL, user(f"{BLOCK} {A}")], ["a"], True),
        ([user(f"{BLOCK} {A}"), assistant(), user(WITHDRAWN)], ["a"], False),
        ([user(WITHDRAWN), CALL, TOOL, user(A)], ["a"], False),
        ([user(WITHDRAWN), assistant(), user(A)], [], True),
    ],
)
def test_a_session_is_open_to_the_tool_if_the_user_cited_it_and_it_was_not_withdrawn(messages, vouched, expected):
    assert has_cited(prompt_of({"messages": messages}), "a", vouched) is expected


def test_only_a_real_block_is_removed():
    prose = f"It opens with {BLOCK_OPENING}. Do not deploy. It ends with {BLOCK_CLOSING}."
    assert without_blocks(prose) == prose
    assert without_blocks(f"{BLOCK_OPENING} {BLOCK}\n\nQ {BLOCK_CLOSING}") == f"{BLOCK_OPENING} Q {BLOCK_CLOSING}"


def send(messages, read, **options):
    turn = Turn((Route("a", "m"),), {"messages": messages}, 0, mentions=Mentions.READ, **options)
    state = step(begin(turn, Ledger()), Missing.CAPACITY)
    state = step(state, Loaded(read)) if isinstance(state.action, Read) else state
    return state.action.request["messages"]


def test_an_earlier_mention_is_rendered_as_a_new_one_is_and_never_fails_the_turn():
    later = [user(A), assistant(), user("Q")]
    assert send(later, [Success(TALK)])[0] == send([user(A)], [Success(TALK)])[0] != user(A)
    assert send(later, [Failure(BadInput())]) == send(later, [], own_id="a") == later
    assert send(later, [Success(TALK)], budget=BudgetPolicy(max_bytes=9)) == later


def test_a_long_title_does_not_take_the_conversation_s_room():
    (snapshot,) = (
        render_references([evolve(TALK, label="t" * 9_999, cwd="c" * 9_999)], Explicit(2_000)).unwrap().snapshots
    )
    assert snapshot.is_whole and f'"label":"{"t" * 199}…","cwd":"{"c" * 399}…"' in snapshot.text


def test_the_notice_says_which_messages_are_missing():
    def notice(messages, max_bytes):
        return render_references([Session("a", messages)], Explicit(max_bytes)).unwrap().block.split("\n")[-2]

    said = [Message("user", "x" * 99, number == 3) for number in range(1, 21)]
    assert notice(said, 500) == 'Session "a" is incomplete. It has 20 messages. Left out: 1-2, 4-18.'
    # Each even message is a summary. The older ones give way before the user's own, which makes many gaps.
    said = [Message("user", "x" * 99, number % 2 == 0) for number in range(1, 41)]
    assert "Left out: 2-4, 6, 8, 10, 12, 14, 16, 18 and more up to 38." in notice(said, 2_600)
