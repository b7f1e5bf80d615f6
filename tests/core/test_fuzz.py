"""No parser raises on any JSON value. Keys come from the parser's own source, so that values reach its branches."""

import inspect
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from returns.result import Result

from routefit_core import (
    Capacity,
    Ledger,
    Missing,
    Refusal,
    Route,
    catalog,
    digests,
    find_mentions,
    fit_session,
    ledger,
    listings,
    overview,
    projection,
    refusals,
    requests,
    streams,
    usage,
)
from tests.support.strategies import json_values


def routable(value):
    request = value if isinstance(value, dict) else {"messages": value}
    requests.has_images(request), requests.entering_mentions(request), requests.output_tokens(request)
    requests.is_mid_turn(requests.items_of(request))
    if (at := requests.entering_index(request)) is not None:
        assert "BLOCK" in json.dumps(requests.with_block(request, at, "BLOCK"))
    return request


def listing(value):
    listings.next_page(value), listings.native_listing(value)
    return listings.read_listing(value, "id")


PARSERS = {
    usage: (usage.read_usage, Result),
    refusals: (lambda value: refusals.refusal_in(value) or refusals.read_refusal(400, value), Refusal),
    listings: (listing, Capacity | Missing),
    catalog: (catalog.read_models_dev, Result),
    projection: (lambda value: projection.read_session("s", value).bind(lambda talk: fit_session(talk, 200)), Result),
    ledger: (lambda value: Ledger.from_json(json.dumps({"version": 1, "evidence": value})), Result),
    requests: (routable, dict),
    digests: (lambda value: digests.prefix_digests(value if isinstance(value, dict) else {"input": value}, [1]), dict),
    streams: (streams.stage_of, streams.Stage),
    overview: (lambda value: overview.read_saved(Route("a", "m"), value), Result),
}


@pytest.mark.parametrize("module", PARSERS, ids=lambda module: module.__name__)
def test_no_parser_raises_on_any_json_value(module):
    parse, returned = PARSERS[module]
    names = sorted({*re.findall(r'"([\w.-]+)"', inspect.getsource(module)), "messages", "content", "route", "at"})

    @settings(max_examples=settings().max_examples * 3)
    @given(json_values(names))
    def check(value):
        assert isinstance(parse(value), returned)

    check()


@given(
    st.lists(
        st.sampled_from(["@[", "]", "](session:", ")", "`", "``", "```", "~~~", "\n", "\\", "%", "%ff", "a", "\ud800"])
    )
)
def test_mention_scanning_never_raises_and_finds_only_what_is_there(pieces):
    assert len(find_mentions("".join(pieces))) <= pieces.count("](session:")
