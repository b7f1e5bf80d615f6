"""Conversations that outgrow both real servers many times over, with no window given."""

import pytest
from openai import OpenAI

from routefit import Router, openai_chat
from routefit_core import Failed, Route
from tests.support.provider import SUMMARY, asks_for_summary, assistant, user
from tests.support.texts import text


def summarising(server):
    """The tiny model says only "ok", so a grammar has it write each summary out."""
    send = openai_chat(OpenAI(base_url=server.url, api_key="unused"))
    forced = {"extra_body": {"grammar": f'root ::= "{SUMMARY}"'}}
    return lambda route, request: send(route, request | forced if asks_for_summary(request) else request)


@pytest.mark.parametrize(("kind", "size_bytes"), [("english", 600), ("chinese", 200)])
def test_120_turns_are_all_served_and_summaries_hit_the_servers_caches(kind, size_bytes, small, medium):
    senders = {Route("local", one.model, one.url): summarising(one) for one in (small, medium)}
    chat, history, turns = (
        Router(senders, compact=True).conversation(),
        [{"role": "system", "content": "Be brief."}],
        [],
    )
    for turn in range(120):
        turns.append(chat.send({"messages": [*history, user(text(kind, size_bytes, turn))]}).unwrap())
        history = [*turns[-1].history, assistant()]
    usages = [call.response.usage for served in turns if served.compaction for call in served.compaction.calls]
    cached = sum(usage.prompt_tokens_details.cached_tokens for usage in usages)
    assert len(usages) >= 6
    assert cached >= 0.85 * sum(usage.prompt_tokens for usage in usages)
    assert sum(isinstance(attempt, Failed) for served in turns for attempt in served.attempts) == 1
    assert [served.route.endpoint for served in turns].count(medium.url) == 1
