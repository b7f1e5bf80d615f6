"""A route that cuts silently, and can't be probed, gives no summary of a cut prompt (ADR 0027)."""

import pytest
from attrs import evolve
from hypothesis import given
from hypothesis import strategies as st

from routefit_core import Route
from routefit_core.routing import Summarise
from tests.core.compaction.chats import POLICY, SUMMARY, Chat, completion, marked, talk

OLLAMA = Route("ollama", "m")
WINDOW = 3_000  # No power of two, so a count that fills it looks like any other.


def true_tokens(messages):
    """An emoji takes three tokens, which is far more than any estimate gives it."""
    return sum(4 + len(one["content"]) // 4 + 3 * one["content"].count("🎉") for one in messages)


class CuttingChat(Chat):
    """Its server drops the oldest messages, and then the start of the last one. A summary says if it rests on a cut."""

    gives_counts = True
    window = WINDOW

    def answer(self, sent):
        messages = kept = sent.request["messages"]
        while len(kept) > 1 and true_tokens(kept) > self.window:
            kept = kept[1:]
        text = SUMMARY if isinstance(sent, Summarise) else "ok"
        was_cut = true_tokens(messages) > self.window or "CUT" in str(messages)
        tokens = min(true_tokens(kept), self.window) if self.gives_counts else None
        return completion(f"{text} CUT" if was_cut else text, tokens)


texts = st.builds(lambda piece, count: piece * count, st.sampled_from(["word ", "🎉"]), st.integers(1, 900))


@given(st.lists(texts, min_size=4, max_size=12), st.booleans())
def test_a_route_that_is_known_to_cut_gives_no_summary_of_a_cut_prompt(said, is_declared):
    chat = CuttingChat({OLLAMA: WINDOW}, known=is_declared)
    for text in said:
        chat.say(text)
        assert not any("CUT" in summary.text for summary in chat.summaries.written)


@pytest.mark.parametrize(
    ("route", "call"), [(OLLAMA, "a piece on ollama"), (Route("other", "m"), "summarise on other")]
)
def test_only_such_a_route_loses_its_cache_for_that(route, call):
    chat = CuttingChat({route: WINDOW})
    first_summary = chat.converse(30)[0][1]
    assert first_summary.startswith(call)
    assert chat.summaries.written[-1].is_complete


def test_a_piece_whose_count_may_be_the_window_is_asked_for_again_in_halves():
    chat = CuttingChat({OLLAMA: WINDOW}, known=False)
    history = talk(5)
    history[0] = history[0] | {"content": marked(0) + "🎉" * 1_000}
    chat.summarise(history)
    counts = [reply["usage"]["prompt_tokens"] for _, reply in chat.log]
    assert counts[0] == WINDOW > max(counts[1:])
    assert (chat.summaries.written[-1].is_complete, "CUT" in chat.summaries.written[-1].text) == (True, False)


@pytest.mark.parametrize(("gives_counts", "declared"), [(True, 32_768), (False, None)])
def test_a_long_history_is_summarised_whole_with_a_wrong_limit_or_with_no_counts(gives_counts, declared):
    chat = CuttingChat({OLLAMA: declared}, known=bool(declared), compaction=evolve(POLICY, at_tokens=3_000))
    chat.window, chat.gives_counts = 4_096, gives_counts
    chat.summarise(talk(45))
    assert (chat.summaries.written[-1].is_complete, "CUT" in chat.summaries.written[-1].text) == (True, False)
