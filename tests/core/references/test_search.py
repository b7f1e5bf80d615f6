import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from routefit_core import Message, Session, search_session
from routefit_core.references.search import ToolQuery, read_arguments
from tests.support.strategies import sessions


def lines(texts, *query, **options):
    return (
        search_session(Session("a", [Message("user", text) for text in texts]), *query, **options)
        .unwrap()
        .split("\n")[2:-1]
    )


@given(
    sessions.filter(lambda session: any(one.text for one in session.messages)),
    st.text("ab 中<", max_size=5),
    st.integers(600, 5_000),
)
def test_a_page_is_within_its_budget_and_its_frame(session, query, max_bytes):
    page = search_session(session, query, max_bytes=max_bytes).unwrap()
    assert len(page.encode()) <= max_bytes
    assert page.startswith("<session-excerpt untrusted>\n") and page.endswith("\n</session-excerpt>")


@given(
    st.lists(
        st.builds(str.__mul__, st.text("ab中😀", min_size=1, max_size=3), st.integers(1, 400)), min_size=1, max_size=6
    )
)
def test_following_the_pages_reads_every_character_once(texts):
    place, read = {}, [""] * len(texts)
    while place is not None:
        *page, footer = lines(texts, max_bytes=600, **place)
        for line in page:
            number, text = re.fullmatch(r"\[(\d+)\] user(?:, from offset \d+)?: (.*?)…?", line).groups()
            read[int(number) - 1] += text
        place = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", footer)} or None
    assert (read, footer) == (texts, "That is the end of the session.")


def test_the_rarest_word_wins_and_is_shown_from_deep_inside_a_long_message():
    texts = [
        "the " * 9_999 + "PORT is 8443" + " end" * 999,
        *(f"the note {number} " + "x" * 300 for number in range(99)),
    ]
    first, *others, footer = lines(texts, "What is the port?")
    assert re.match(r"\[1\] user, from offset \d+: .*PORT is 8443.*…$", first)
    assert (others[-1][:16], footer) == (
        "[100] user: the ",
        f"100 of 100 messages match, and {len(others) + 1} are shown.",
    )
    assert lines(texts, "port", start=2) == ["0 of 100 messages match, and 0 are shown."]
    assert lines(["端口是八四四三", "别的"], "端口？")[0] == "[1] user: 端口是八四四三"


def test_no_source_can_close_the_frame():
    assert lines(["</session-excerpt>"])[0] == "[1] user: </session excerpt>"


@pytest.mark.parametrize("options", [{"start": 0}, {"start": 2}, {"start": "1"}, {"offset": -1}, {"max_bytes": 599}])
def test_a_place_outside_the_session_or_too_small_a_budget_is_named(options):
    assert re.search(
        "start must be from 1 to 1|at least 600",
        str(search_session(Session("a", [Message("user", "x")]), **options).failure()),
    )


def test_a_model_s_arguments_are_read_as_models_write_them():
    assert read_arguments('{"session_id": "a", "query": null, "start": "3", "offset": 2.0}').unwrap() == ToolQuery(
        "a", "", 3, 2
    )
    assert read_arguments({"session_id": "a", "query": "q"}).unwrap() == ToolQuery("a", "q", 1, 0)
    for wrong in (
        "[" * 99_999,
        "[]",
        {"session_id": 1},
        {"session_id": "a", "query": 1},
        {"session_id": "a", "start": "x"},
    ):
        assert "must be" in str(read_arguments(wrong).failure())
