"""What holds for every conversation, whatever goes wrong (ADR 0023)."""

import copy
import json
import re
from itertools import count, pairwise

from hypothesis import given
from hypothesis import strategies as st

from routefit_core import MessageTooLong
from routefit_core.routing import Summarise
from routefit_core.routing.state import Owner
from tests.core.compaction.chats import (
    SYSTEM,
    Chat,
    L,
    S,
    chat_round,
    completion,
    marked,
    marks,
    messages_round,
    responses_round,
)
from tests.support.provider import assistant, user
from tests.support.simulation import http_error, too_long

shapes = st.sampled_from([("messages", chat_round), ("messages", messages_round), ("input", responses_round)])
owners = st.sampled_from(Owner)
refusals = st.sampled_from([too_long, lambda *_: too_long(), lambda *_: http_error(400)])
mishaps = [
    None,
    ConnectionError(),
    http_error(503),
    http_error(400),
    completion("No."),
    completion("a", finish="length"),
]


def turns_of(*sizes, least=1):
    """For each turn, the size of the user's message, and each tool round's number of calls and size of result."""
    size = st.sampled_from(sizes)
    return st.lists(
        st.tuples(size, st.lists(st.tuples(st.integers(1, 2), size), max_size=3)), min_size=least, max_size=6
    )


def steps_of(turns, tool_round):
    """The host's list at each step."""
    history, numbers = [SYSTEM], count()
    for size, rounds in turns:
        yield (history := [*history, user(marked(next(numbers), size))])
        for calls, result_size in rounds:
            ids = [f"id{next(numbers)}." for _ in range(calls)]
            said, result = marked(next(numbers), 40), marked(next(numbers), result_size)
            yield (history := [*history, *tool_round(ids, said, result)])
        history = [*history, assistant(marked(next(numbers), 40))]


@given(turns_of(40, 900, 4_000, 9_000, least=3), shapes, owners, st.booleans(), st.sets(st.integers(0, 12), min_size=1))
def test_an_outage_never_shortens_what_the_first_route_is_sent_afterwards(turns, shape, owner, known, outages):
    key, tool_round = shape
    chat = Chat({L: 200_000, S: 3_000}, known=known, key=key, owner=owner)
    for number, history in enumerate(steps_of(turns, tool_round)):
        chat.down = {L} if number in outages else set()
        served = chat.send(history)
        assert chat.log[0][0].request == {key: history}
        assert chat.down or (chat.calls, served.truncated) == ("ask large", False)


@given(turns_of(40, 600, 1_500, 2_500, least=4), shapes, owners, st.booleans())
def test_a_view_only_grows_at_its_end_between_summaries(turns, shape, owner, known):
    key, tool_round = shape
    chat, last_views, last_length = Chat({S: 2_000, L: 4_000}, known=known, key=key, owner=owner), {}, {}
    for history in steps_of(turns, tool_round):
        before = chat.summaries
        served = chat.send(history)
        if chat.summaries != before or served.truncated:
            last_views = {}
        if served.route in last_views:
            assert served.request[key] == last_views[served.route] + history[last_length[served.route] :]
        if not served.truncated:
            last_views[served.route], last_length[served.route] = served.request[key], len(history)


@given(
    turns_of(40, 40, 300, 2_000, 9_000, 60_000),
    shapes,
    owners,
    st.booleans(),
    st.permutations([(S, 2_000), (L, 6_000)]),
    refusals,
    st.lists(st.sampled_from(mishaps), max_size=5),
    st.integers(0, 24),
)
def test_every_message_is_in_the_view_behind_a_summary_or_flagged(
    turns, shape, owner, known, chain, refusal, script, skip
):
    key, tool_round = shape
    chat = Chat(dict(chain), known=known, key=key, owner=owner, refusal=refusal, script=script)
    steps = list(steps_of(turns, tool_round))
    for history in steps[min(skip, len(steps) - 1) :]:
        before = copy.deepcopy(history)
        served = chat.send(history)
        assert history == before
        check_calls(chat, key)
        if served is None:
            assert len(history[-1]["content"]) > 4 * 6_000, "a turn was lost"
            assert isinstance(chat.state.failure, MessageTooLong) or isinstance(refusal(1, 1), Exception)
            continue
        assert (served.history, served.request[key][0]) == (history, SYSTEM)
        assert served.truncated or marks(served.request) == marks(history)
        assert marks(history[-1]) <= marks(served.request[key][-1])


def check_calls(chat, key):
    assert len(chat.asked) <= 12
    out = set()
    for sent, reply in chat.log:
        assert not (isinstance(sent, Summarise) and sent.route in out), "a route that has just failed was asked"
        if isinstance(reply, Exception) and getattr(reply, "status_code", None) != 400:
            out.add(sent.route)
        ids = re.findall(r"id\d+\.", json.dumps(sent.request))
        assert all(ids.count(one) == 2 for one in ids), "a tool call was parted from its result"
        roles = [one.get("role") for one in sent.request[key] if one != SYSTEM]
        if isinstance(sent, Summarise) and sent.prompt.entries[-2:][0].results:
            roles.pop()  # The instruction follows tool results, which the Messages API sends in the user's role.
        assert roles[0] == "user"
        assert not any(first == second in ("user", "assistant") for first, second in pairwise(roles))
