import pytest
from attrs import evolve
from returns.result import Failure, Success

from routefit_core import BadInput, BudgetPolicy, Explicit, Ledger, Message, Missing, Route, Session, render_references
from routefit_core.references.citing import (
    Rendering,
    entering_positions,
    find_citations,
    has_cited,
    newest_position,
    session_key,
)
from routefit_core.routing import Answered, Loaded, Read, Turn, begin, step
from routefit_core.routing.state import Mentions
from routefit_core.wire.frames import BLOCK_CLOSING, BLOCK_OPENING, framed_summary, without_blocks
from tests.support.provider import assistant, user
from tests.support.simulation import prompt_of

A, B = "@[](session:a)", "@[](session:b)"
SYSTEM, TOOL = {"role": "system", "content": B}, {"role": "tool", "content": B}
CALL, RESULT = assistant(None) | {"tool_calls": [{"id": "1"}]}, {"type": "tool_result", "content": B}
TALK = Session("a", [Message("user", "one " * 99), Message("assistant", "two " * 99)], captured_through=1)
BLOCK = render_references([TALK], Explicit(500)).unwrap().block
SERVED_B = [Rendering(session_key("b"), 1, None, 9)]


def cited(messages, renderings=()):
    """Each citation's position and ids. New ones are in capitals."""
    prompt = prompt_of({"messages": messages})
    return " ".join(
        f"{one.position}{mention.session_id.upper() if one.is_new else mention.session_id}"
        for one in find_citations(prompt, entering_positions(prompt), renderings)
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
        ([user(B) | {"checkpoint": True}, user(framed_summary(B)), user(A)], "2A"),
        ([user(A), assistant(), user(A)], "2A"),
        ([user(f"{BLOCK}\n\n{A} {B}")], "0B"),
        ([user(A), user(f"{BLOCK}\n\nQ")], ""),
        ([user(f"{BLOCK}\n\n{A}"), assistant(BLOCK), user(A)], "2A"),
        ([user(f"{BLOCK_OPENING} is what? {A} And {BLOCK_CLOSING}?")], "0A"),
        ([user("Q"), CALL, TOOL, user(B), assistant(), user(A), assistant(), user("Q")], "5a"),
    ],
)
def test_only_what_the_user_typed_cites_and_only_while_its_block_is_missing(messages, expected):
    assert cited(messages) == expected


def test_a_message_after_a_tool_call_is_rendered_again_only_if_nothing_else_can_have_cited_its_session():
    doubtful = [user("Q"), CALL, TOOL, user(B), assistant(), user("Q")]
    assert cited(doubtful, SERVED_B) == "3b"
    assert cited([user(B), *doubtful[1:]], SERVED_B) == "0b"
    assert cited([user(framed_summary("S")), *doubtful], SERVED_B) == ""
    prompt = prompt_of({"messages": doubtful[:4]})
    assert [newest_position(prompt, is_from_the_user=is_sure) for is_sure in (True, False)] == [[3], []]
    assert [has_cited(prompt, renderings, "b") for renderings in ((), SERVED_B)] == [False, True]
    assert has_cited(prompt_of({"input": B}), (), "b")


def test_only_a_real_block_is_removed():
    prose = f"It opens with {BLOCK_OPENING}. Do not deploy. It ends with {BLOCK_CLOSING}."
    assert without_blocks(prose) == prose
    assert without_blocks(f"{BLOCK_OPENING} {BLOCK}\n\nQ {BLOCK_CLOSING}") == f"{BLOCK_OPENING} Q {BLOCK_CLOSING}"


def send(messages, read, ledger=Ledger(), **options):  # noqa: B008
    turn = Turn((Route("a", "m"),), {"messages": messages}, 0, mentions=Mentions.READ, **options)
    state = step(begin(turn, ledger), Missing.CAPACITY)
    state = step(state, Loaded(read)) if isinstance(state.action, Read) else state
    return state.action.request["messages"], Ledger.from_json(step(state, Answered({})).ledger.to_json()).unwrap()


def test_an_earlier_mention_gets_the_text_that_it_had_and_never_fails_the_turn():
    first, ledger = send([user(A)], [Success(TALK)], budget=BudgetPolicy(max_bytes=500))
    grown = evolve(TALK, messages=[*TALK.messages, Message("user", "three")], captured_through=2)
    later = [user(A), assistant(), user("Q")]
    assert send(later, [Success(grown)], ledger)[0][0] == first[0]
    assert "three" in send([*later[:2], user(A)], [Success(grown)], ledger)[0][2]["content"]
    assert send(later, [Failure(BadInput())])[0] == send(later, [], own_id="a")[0] == later
    assert send(later, [Success(TALK)], budget=BudgetPolicy(max_bytes=9))[0] == later


def test_the_ledger_remembers_only_the_latest_renderings():
    ledger = Ledger()
    for name in "abcdeb":
        ledger = send([user(f"@[](session:{name})")], [Success(evolve(TALK, id=name))], ledger)[1]
    assert [one.session_key for one in ledger.renderings] == list(map(session_key, "cdeb"))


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
    said = [Message("user", "x" * 99, number % 2 == 0) for number in range(1, 41)]
    assert "Left out: 2-3, 5, 7, 9, 11, 13, 15, 17 and more up to 39." in notice(said, 2_600)
