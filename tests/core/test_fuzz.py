"""No parser raises on any JSON value. Keys come from the parser's own source, so that values reach its branches."""

import inspect
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from returns.result import Result

from routefit_core import Capacity, Ledger, Missing, Refusal, Route, find_mentions, fit_session
from routefit_core.fallback import stored_ledger
from routefit_core.references.citing import entering_mentions, entering_position
from routefit_core.routing import overview
from routefit_core.sessions import reading
from routefit_core.wire import catalogs, digests, listings, messages, refusals, replies, usage
from routefit_core.wire import settings as wire_settings
from routefit_core.wire.sizes import floor_tokens
from tests.support.simulation import draft_of, prompt_of
from tests.support.strategies import json_values


def routable(value):
    prompt = prompt_of(value if isinstance(value, dict) else {"messages": value})
    _ = prompt.has_images, floor_tokens(prompt.entries), entering_mentions(prompt)
    if (at := entering_position(prompt)) is not None:
        prompt = prompt.with_prefix(at, "BLOCK")
        assert "BLOCK" in json.dumps(prompt.dialect.request(prompt, None))
    return prompt.entries


def listing(value):
    listings.next_page(value), listings.native_listing(value)
    return listings.read_listing(value, "id")


PARSERS = {
    usage: (usage.read_usage, Result),
    refusals: (lambda value: refusals.refusal_in(value) or refusals.read_refusal(400, value), Refusal),
    listings: (listing, Capacity | Missing),
    catalogs: (catalogs.read_models_dev, Result),
    reading: (lambda value: reading.read_session("s", value).bind(lambda talk: fit_session(talk, 200)), Result),
    stored_ledger: (
        lambda value: Ledger.from_json(json.dumps({"version": len(str(value)) % 2 + 1, "evidence": value})),
        Result,
    ),
    messages: (routable, tuple),
    digests: (lambda value: draft_of(value if isinstance(value, dict) else {"input": value}).sketch(), object),
    replies: (replies.read_response, replies.Answer | Refusal),
    wire_settings: (lambda value: wire_settings.read_settings(value if isinstance(value, dict) else {}), object),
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
