import pytest

from routefit_core import BadInput, Reading, Route
from routefit_core.errors import quoted

A = Route("a", "m")


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("HTTP://me:p@ss@Host:80/V1/?key=secret#top", "http://host:80/V1"),
        ("https://me:ab/c?d@host/v1", "https://host/v1"),
        ("https://host:80/@team", "https://host:80/@team"),
        ("localhost:11434", "localhost:11434"),
        ("https://host/X/", "https://host/X"),
        ("https://api.a.com", None),
        ("https://api.a.com/v1/", None),
        ("https://api.a.com/v2", "https://api.a.com/v2"),
        ("", None),
    ],
)
def test_an_endpoint_keeps_its_place_and_loses_its_secrets(given, kept):
    assert Route("a", "m", given).endpoint == kept
    assert str(Route("a", "m", given)) == (f"a/m at {kept}" if kept else "a/m")


@pytest.mark.parametrize("parts", [("", "m"), ("a", "m\n"), ("a", None), (1, "m"), ("a", "m", "http://h/\x1b")])
def test_a_route_is_printable_text(parts):
    with pytest.raises(BadInput, match="printable text"):
        Route(*parts)


@pytest.mark.parametrize(("route", "tokens"), [("a/m", 1), (A, -1), (A, True), (A, 1.0)])
def test_a_reading_is_a_route_and_a_count(route, tokens):
    with pytest.raises(BadInput, match=r"needs the Route .*'a/m'|tokens must be a whole number of at least 0, not \S+"):
        Reading(route, tokens)


def test_outside_values_are_shown_short_and_inert():
    assert quoted("a\x1b\n") == r"'a\x1b\n'"
    assert quoted("x" * 78) == repr("x" * 78)
    assert quoted("x" * 79) == "'" + "x" * 76 + "..."
