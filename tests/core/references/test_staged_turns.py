"""A turn whose cited text has been through an agent's guards (ADR 0025)."""

import pytest
from attrs import evolve

from routefit_core import (
    BudgetPolicy,
    Capacity,
    Ledger,
    LookupFailed,
    Message,
    Missing,
    Route,
    RoutingPolicy,
    Session,
    reference_budget,
)
from routefit_core.references.block import render_citations
from routefit_core.references.citing import entering_positions, find_citations, has_cited
from routefit_core.references.fitting import whole
from routefit_core.references.staging import (
    LARGEST_WINDOW,
    after_a_stopped_run,
    stage_position,
    staged,
    unstaged,
    with_served_blocks,
)
from routefit_core.routing import Read, Turn
from routefit_core.routing.frameworks import staged_for, windows_of
from routefit_core.routing.state import Mentions
from routefit_core.wire.frames import BLOCK_WARNING, STAGE_OPENING, ids_in_blocks
from tests.support.provider import assistant, user
from tests.support.released import old_view
from tests.support.simulation import play, prompt_of, sends

S, L = Route("s", "m"), Route("l", "m")
A, B = "@[](session:a)", "@[](session:b)"
TALK = Session("a", [Message("user", f"pin 1234, note {number}. " * 9) for number in range(50)], "A title", "/a", 77)
POLICY = BudgetPolicy()


def chat(*messages):
    return prompt_of({"messages": messages})


def contents(sent):
    return [message["content"] for message in sent.request["messages"]]


def stage(*messages, session=TALK, policy=POLICY):
    prompt = chat(*messages)
    excerpts = {name: whole(evolve(session, id=name)) for name in "ab"}
    citations = find_citations(prompt, entering_positions(prompt))
    placed = render_citations(citations, excerpts, LARGEST_WINDOW, policy).unwrap()
    return staged(prompt, placed), placed


def guarded(prompt, old, new):
    return evolve(
        prompt, messages=tuple(one | {"content": one["content"].replace(old, new)} for one in prompt.messages)
    )


def sent_for(prompt, known=None):
    _, actions = play(Turn((S, L), prompt.request, 0, mentions=Mentions.STAGED), lambda _: {}, known)
    assert not any(isinstance(action, Read) for action in actions)
    return sends(actions)[0]


def test_every_session_is_staged_in_the_user_s_newest_message_and_sent_in_the_message_that_cites_it():
    prompt, placed = stage(user(A), assistant(), user(B), assistant("A prefill"))
    assert [STAGE_OPENING in one["content"] for one in prompt.messages] == [False, False, True, False]
    first, second = (one.references.block for one in placed)
    assert contents(sent_for(prompt)) == [f"{first}\n\n{A}", "ok", f"{second}\n\n{B}", "A prefill"]
    assert list(map(ids_in_blocks, contents(sent_for(prompt)))) == [["a"], [], ["b"], []]


def test_a_summary_never_carries_staged_text():
    summary = user(old_view("S"))
    assert stage(user(A), assistant(), summary)[0].messages[-1] == summary


def test_the_model_gets_what_the_guards_left_fitted_to_its_own_window():
    sent = sent_for(guarded(stage(user(A))[0], "1234", "****"), {S: Capacity(1_000)})
    assert (sent.references.max_bytes, "1234" in contents(sent)[0], "pin ****" in contents(sent)[0]) == (
        2_400,
        False,
        True,
    )


def test_a_new_staged_citation_waits_on_the_route_s_window():
    known = {S: LookupFailed(OSError())}
    assert [sent_for(stage(user(text))[0], known).route for text in (A, "Q")] == [L, S]
    assert sent_for(chat(user(A)), known).route == S


def test_staged_text_in_the_assistant_s_role_is_only_text():
    echo = chat(assistant(stage(user(A))[0].messages[0]["content"]), user(A))
    assert (unstaged(echo).prompt, unstaged(echo).excerpts) == (echo, {})


def test_a_block_that_was_served_earlier_stays_when_staged_text_is_taken_out():
    prompt, placed = stage(user(A))
    earlier = with_served_blocks(prompt, placed).messages[0]["content"]
    assert unstaged(stage(user(f"{earlier} {B}"))[0]).prompt.messages == (user(f"{earlier} {B}"),)


def test_the_history_stores_each_served_block_in_the_message_that_cites_it():
    prompt, placed = stage(user(A), assistant(), user(B))
    assert [ids_in_blocks(one["content"]) for one in with_served_blocks(prompt, placed[1:]).messages] == [
        [],
        [],
        ["b"],
    ]


def test_a_session_keeps_its_title_its_place_and_its_checkpoints_through_the_stage():
    said = [Message("user", "so far", True), Message("assistant", "ok"), Message("user", "\u241e")]
    session = evolve(TALK, messages=said)
    excerpts = unstaged(stage(user(f"{A} {B}"), session=session)[0]).excerpts
    after = evolve(session, messages=[*said[:2], Message("user", "\ufffd")])
    assert [one.session for one in excerpts.values()] == [after, evolve(after, id="b")]


def test_a_message_that_was_cut_for_the_stage_is_reported_cut_whatever_the_later_fit():
    session = evolve(TALK, messages=[Message("user", "x" * 9_999)] * 2 + [Message("user", "y")])
    prompt, (placed,) = stage(user(A), session=session, policy=BudgetPolicy(max_bytes=2_000))
    (first,), excerpt = placed.references.snapshots, unstaged(prompt).excerpts["a"]
    assert first.cut and excerpt.fitted(9_999).unwrap() == first
    smaller = excerpt.fitted(200).unwrap()
    assert set(smaller.cut) <= set(smaller.kept)


def test_a_message_that_a_guard_emptied_is_left_out_and_the_others_keep_their_numbers():
    session = evolve(TALK, messages=[Message("user", text) for text in ("one", "secret", "x" * 999)])
    excerpt = unstaged(guarded(stage(user(A), session=session)[0], "secret", "")).excerpts["a"]
    snapshot = excerpt.fitted(9_999).unwrap()
    assert (snapshot.total_messages, snapshot.kept, excerpt.fitted(700).unwrap().cut) == (3, (1, 3), (3,))


def test_numbers_that_a_guard_removed_or_lengthened_are_counted_anew():
    prompt, _ = stage(user(A), session=evolve(TALK, messages=TALK.messages[:2], captured_through=999_999_999))
    assert unstaged(prompt).excerpts["a"].session.captured_through == 999_999_999
    for changed in ("", " 1000000000 1000000000"):
        excerpt = unstaged(guarded(guarded(prompt, " 2 999999999", changed), "user 1", "user")).excerpts["a"]
        assert (excerpt.total_messages, excerpt.numbers, excerpt.session.captured_through) == (2, (1, 2), None)


def test_a_guard_withdraws_what_its_run_staged_and_no_later_mention():
    history = chat(*stage(user(A), assistant(), user(B))[0].messages, user(B))
    after = after_a_stopped_run(history, reached_a_model=False)
    assert after.messages == (user("@[](withdrawn:a)"), assistant(), user("@[](withdrawn:b)"), user(B))
    assert [has_cited(after, name, ()) for name in "ab"] == [False, True]
    assert after_a_stopped_run(after, reached_a_model=False) is after


def test_staged_text_shrinks_to_the_most_that_any_route_gets():
    prompt, _ = stage(user(A))

    def shrunk(lookups):
        return staged_for(prompt, windows_of(lookups, Ledger(), 0, RoutingPolicy()), POLICY)

    smaller, (placed,) = shrunk({S: Capacity(2_000), L: Capacity(1_000)})
    assert placed.references.max_bytes == 4_800 and 3_000 < len(smaller.entries[0].text) < 5_500
    assert shrunk({S: LookupFailed(OSError())}) == shrunk({S: Missing.CAPACITY})
    assert shrunk({S: Capacity(9)}) == (prompt, ())


def test_a_turn_that_cites_nothing_stages_nothing():
    prompt, _ = stage(user("Q"))
    assert (prompt.messages, stage_position(prompt)) == ((user("Q"),), None)


def test_the_newest_staged_text_is_found_in_any_part_of_a_message():
    (message,) = stage(user(A))[0].messages
    parts = user([{"type": "text", "text": text} for text in (message["content"], "Q")])
    assert stage_position(chat(message, assistant(), parts, assistant(None), user("Q"))) == 2


@pytest.mark.parametrize(
    ("before", "after", "reached_a_model", "is_withdrawn"),
    [
        ([user(A)], [assistant()], True, False),
        ([user(A)], [], False, True),
        ([user("Q"), assistant(), user(A)], [user("Q")], None, False),
        ([user(A)], [assistant("Blocked.")], None, True),
        ([user(A), user("Again.")], [], None, True),
    ],
)
def test_staged_text_that_a_run_left_behind_is_withdrawn_after_a_guard_and_not_after_an_outage(
    before, after, reached_a_model, is_withdrawn
):
    history = chat(*stage(*before)[0].messages, *after)
    assert has_cited(after_a_stopped_run(history, reached_a_model=reached_a_model), "a", ()) is not is_withdrawn


def test_an_empty_session_is_still_empty_after_the_stage():
    assert unstaged(stage(user(A), session=Session("a", []))[0]).excerpts["a"].total_messages == 0


def test_staged_text_is_framed_as_untrusted_and_fitted_to_a_window_of_2_097_152_tokens():
    prompt, (placed,) = stage(user(A))
    assert prompt.entries[0].text.splitlines()[:2] == [STAGE_OPENING, BLOCK_WARNING]
    assert placed.references.budget == reference_budget(Capacity(2_097_152)).unwrap()


def test_a_session_keeps_its_length_when_a_guard_empties_its_last_message():
    session = evolve(TALK, messages=[Message("user", "one"), Message("user", "secret")])
    assert unstaged(guarded(stage(user(A), session=session)[0], "secret", "")).excerpts["a"].total_messages == 2


def test_a_first_try_is_known_by_a_mention_in_any_part_of_its_message():
    (message,) = stage(user(A))[0].messages
    parts = user([{"type": "text", "text": text} for text in (message["content"], "Q")])
    assert has_cited(after_a_stopped_run(chat(parts), reached_a_model=None), "a", ())
