"""How a later request relates to the one that a finding is about (ADR 0012)."""

import pytest

from tests.support.provider import assistant, user
from tests.support.simulation import draft_of

SYSTEM = {"role": "system", "content": "It is 09:00."}
FIRST = [SYSTEM, user("one"), assistant("settled"), user("two")]
MORE = [assistant(), user("three")]
CALL, RESULT = assistant(None) | {"tool_calls": [{"id": "1"}]}, {"role": "tool", "content": "t"}
SPOKEN_CALL = CALL | {"content": "Let me look."}
RESULT_AND_TEXT = user([{"type": "tool_result", "content": "t"}, {"type": "text", "text": "A note."}])
IMAGE = user([{"type": "image_url", "image_url": {"url": "data:"}}])


def fingerprint(messages):
    draft = draft_of({"messages": messages})
    return draft.fingerprint(draft.sketch())


def relations(earlier, later, **settings):
    before, draft = fingerprint(earlier), draft_of({"messages": later, **settings}, [len(earlier)])
    return {name for name in ("extends", "nearly_extends", "resembles") if getattr(draft, name)(before)}


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (FIRST, {"extends", "resembles"}),
        ([*FIRST, *MORE], {"extends", "nearly_extends", "resembles"}),
        ([*FIRST[:3], user("changed")], {"resembles"}),
        ([*FIRST[:3], user("changed"), *MORE], {"nearly_extends", "resembles"}),
        ([*FIRST[:2], assistant("edited too"), FIRST[3], *MORE], set()),
        (FIRST[:3], set()),
    ],
)
def test_a_later_request_extends_nearly_extends_or_resembles_an_earlier_one(later, expected):
    assert relations(FIRST, later) == expected


def test_a_request_that_hides_its_prompt_has_no_fingerprint_and_no_relation():
    hidden = draft_of({"messages": FIRST, "truncation": "auto"})
    assert (hidden.sketch(), hidden.fingerprint(None)) == (None, None)
    assert relations(FIRST, [*FIRST, *MORE], truncation="auto") == set()


def test_a_last_message_that_may_have_lost_its_media_is_not_nearly_extended():
    assert "nearly_extends" not in relations([*FIRST[:3], IMAGE], [*FIRST, *MORE])


def test_the_anchor_is_the_last_message_but_one_unless_that_is_in_the_head():
    assert "resembles" in relations([SYSTEM, user("one"), user("two")], [SYSTEM, user("one"), user("changed")])
    assert "resembles" not in relations([SYSTEM, user("one")], [SYSTEM, user("changed")])


@pytest.mark.parametrize(
    ("messages", "may_shrink"),
    [
        (FIRST, False),
        ([*FIRST, CALL, RESULT], False),
        ([*FIRST, SPOKEN_CALL, RESULT], True),
        ([*FIRST, SPOKEN_CALL, RESULT, CALL, RESULT], True),
        ([*FIRST, SPOKEN_CALL, RESULT_AND_TEXT], True),
        ([*FIRST, SPOKEN_CALL, SYSTEM], True),
        ([*FIRST, assistant("A prefill")], True),
        ([SYSTEM, CALL, RESULT], False),
    ],
)
def test_a_request_may_shrink_only_if_its_last_turn_has_the_assistant_s_text(messages, may_shrink):
    assert fingerprint(messages).may_shrink is may_shrink
