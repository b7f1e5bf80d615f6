"""A host that resends its whole history gets the same replacement again (ADR 0023)."""

from attrs import evolve

from routefit_core.compaction.memos import memo_of, recalled
from tests.core.compaction.histories import history, messages_of


def memo(head, old, new, tail=""):
    given = history(f"{head} {old} {tail}")
    end = len(given.messages) - len(tail.split())
    messages = (*given.messages[: given.head_length], *messages_of(new), *given.messages[end:])
    return memo_of(given, evolve(given, messages=messages))


def resent(outline, *memos):
    return list(recalled(history(outline), memos).messages)


def test_a_request_that_starts_with_the_replaced_messages_gets_their_replacement():
    remembered = memo("s", "u2 a3 u4 a5", "m a", "u6 a7 u8")
    assert resent("s u2 a3 u4 a5 u6 a7 u8 a u", remembered) == messages_of("s m a u6 a7 u8 a u")
    assert resent("s u2 a3 u4 a5", remembered) == messages_of("s m a")
    assert "xxx" not in repr(memo("", "u a", "m9", "u"))


def test_the_system_text_and_the_messages_that_were_kept_may_change():
    assert resent("s9 s u2 a3 u9", memo("s", "u2 a3", "m", "u6 a7 u8")) == messages_of("s9 s m u9")


def test_an_edited_or_shorter_history_is_left_alone():
    remembered = memo("s", "u2 a3 u4 a5", "m a", "u6")
    for outline in ("s u2 a9 u4 a5 u6", "s u2 a3 u4 a9 u6", "s u2 a3 u4"):
        assert resent(outline, remembered) == messages_of(outline)


def test_a_cut_result_in_the_last_message_is_remembered_too():
    assert resent("u c r99 a u", memo("", "u c r99", "u c r9")) == messages_of("u c r9 a u")


def test_the_newest_matching_compaction_wins_and_a_later_one_builds_on_its_result():
    first = memo("", "u2 a3", "m1 a", "u4")
    assert resent("u2 a3 u4 a5 u", first, memo("", "u2 a3 u4 a5", "m2 a", "u")) == messages_of("m2 a u")
    assert resent("u2 a3 u4 a5 u", first, memo("", "m1 a u4 a5", "m3 a", "u")) == messages_of("m3 a u")


def test_a_history_with_a_part_out_of_sight_is_not_remembered():
    given = history("u a u")
    hidden = evolve(given, messages=({"type": "item_reference", "id": "1"}, *given.messages))
    assert memo_of(hidden, evolve(given, messages=(*messages_of("m"), given.messages[-1]))) is None


def test_an_older_compaction_is_never_applied_to_the_result_of_a_newer_one():
    older, newer = memo("", "m1 a u4 a5", "m3 a", "u"), memo("", "u2 a3", "m1 a", "u4")
    assert resent("u2 a3 u4 a5 u", older, newer) == messages_of("m1 a u4 a5 u")
