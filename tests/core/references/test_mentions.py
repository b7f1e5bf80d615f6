import pytest
from hypothesis import given
from hypothesis import strategies as st

from routefit_core import Explicit, Mention, Message, Session, find_mentions, render_references
from routefit_core.references.citing import distinct_mentions

A, B = "@[x](session:a)", "@[y](session:b)"
names = st.text(st.sampled_from("a []()\\`@%\n~/中") | st.characters(codec="utf-8"), min_size=1)


@given(st.lists(st.builds(Mention, names, st.none() | names)), st.sampled_from([" ", "", "\n", " and `code` "]))
def test_mentions_round_trip(mentions, between):
    assert find_mentions(between.join(map(str, mentions))) == mentions


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        (f"`{A}` {B}", "b"),
        (f"{B} ``a ` {A}`` ` {B}", "bb"),
        (f"a stray ` then {A}", "a"),
        (f"`` {A} `{B}`", "a"),
        (f"` {A}\r\n\r\n` {B}", "ab"),
        (f"```py\n{A}\n\n{A}\n```\n{B}", "b"),
        (f"  ````\n```\n{A}\n~~~~\n{A}\n`````\n{B}", "b"),
        (f"~~~\n`\n{A}", ""),
        (f"```{A}``` {B}", "b"),
        ("[x](session:a) @[x](https://a) @[x](session:) @[x](session:a b)", ""),
    ],
)
def test_code_and_look_alikes_cite_nothing(text, ids):
    assert [mention.session_id for mention in find_mentions(text)] == list(ids)


def test_an_id_is_percent_encoded():
    assert str(Mention("a/X b")) == "@[](session:a%2FX%20b)"


def test_a_snapshot_cites_nothing():
    block = render_references([Session("s", [Message("user", A)])], Explicit(999)).unwrap().block
    assert find_mentions(f"{block}\n\n{B}") == [Mention("b", "y")]


def test_repeats_merge_and_the_limit_counts_distinct_sources():
    cited = [Mention("a", "first"), "b", Mention("a", "second"), "b"]
    assert distinct_mentions(cited, max_sources=2).unwrap() == (Mention("a", "first"), Mention("b"))
    assert distinct_mentions("one-id", max_sources=1).unwrap() == (Mention("one-id"),)
    assert str(distinct_mentions(cited, max_sources=1).failure()) == "2 sessions are cited, and max_sources is 1"
    assert str(distinct_mentions(cited, max_sources=2, own_id="b").failure()) == "session 'b' cites itself"


def test_an_id_from_a_file_name_that_is_not_utf_8_can_be_cited():
    assert find_mentions(str(Mention("caf\udce9"))) == [Mention("caf\udce9")]
