"""A request's size in three numbers (ADR 0012), and the fewest tokens of its text (ADR 0022)."""

import pytest
from attrs import astuple

from routefit_core.wire.digests import size_of
from routefit_core.wire.messages import read_entry
from routefit_core.wire.prompts import fewest_tokens, system_entries, utf8_bytes
from tests.support.provider import assistant, user
from tests.support.simulation import prompt_of

TEN = "word " * 10


def size(*messages):
    return astuple(size_of(prompt_of({"messages": list(messages)})))


@pytest.mark.parametrize(
    ("message", "added"),
    [
        (user("ab"), [2, 0, 0]),
        (user("aé中\ud800"), [9, 8, 0]),
        ({"role": "tool", "content": "é"}, [2, 2, 0]),
        (user([{"type": "image_url", "image_url": {"url": "data:AAAA"}}] * 2), [0, 0, 1]),
        (assistant([{"type": "thinking"}]), [0, 0, 1]),
    ],
)
def test_a_size_counts_bytes_those_that_are_not_ascii_and_messages_with_media_or_reasoning(message, added):
    assert [after - before for before, after in zip(size(user("")), size(user(""), message), strict=True)] == added


def test_a_lone_surrogate_takes_three_bytes():
    assert utf8_bytes("\ud800") == 3


@pytest.mark.parametrize(
    "settings", [{"system": TEN}, {"instructions": TEN}, {"system": [{"type": "text", "text": "word " * 5}] * 2}]
)
def test_system_text_that_is_a_setting_has_fewest_tokens_too(settings):
    assert fewest_tokens(system_entries(prompt_of({"messages": [user("")], **settings}).settings)) == 9


@pytest.mark.parametrize(
    ("text", "pieces"),
    [("\u3400" * 3, 1), ("\u9fff" * 4, 2), ("a中b", 3), ("aXb", 1), ("X" * 9, 1), ("(a", 1), ("(1", 2), ("a!?", 2)],
)
def test_a_piece_is_a_word_up_to_three_chinese_characters_or_punctuation_that_no_letter_follows(text, pieces):
    assert fewest_tokens([read_entry(user(f"{text} " * 10))]) == 9 * pieces


def test_a_system_message_is_not_the_user_speaking_again():
    assert fewest_tokens([read_entry(assistant(TEN)), read_entry({"role": "system", "content": TEN})]) == 9
