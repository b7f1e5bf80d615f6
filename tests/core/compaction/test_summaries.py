"""Which summaries are usable, and how a history is folded (ADR 0023)."""

from hypothesis import given
from hypothesis import strategies as st

from routefit_core import Route
from routefit_core.compaction.keeping import split_of
from routefit_core.compaction.summaries import fold_of, usable_summary
from routefit_core.wire.frames import framed_summary
from routefit_core.wire.prompts import Entry, Speaker
from routefit_core.wire.replies import Answer, Stop
from tests.core.compaction.histories import messages_of
from tests.support.provider import assistant, user
from tests.support.simulation import prompt_of


def answer(*texts, stop=None):
    return Answer(stop=stop, said=Entry(Speaker.ASSISTANT, texts))


def folded(messages, piece_bytes):
    prompt = prompt_of({"messages": [*messages, assistant(), user("now")]})
    return fold_of(prompt, split_of(prompt, keeps_tail=False), piece_bytes)


def pieces(fold):
    return [fold.piece] if fold.is_last_piece else [fold.piece, *pieces(fold.after("So far."))]


def test_a_summary_is_what_follows_the_model_s_reasoning():
    assert usable_summary(answer("<think>Hm.</think>\nOne, ", "two.\n"), None) == "One, two."


def test_a_summary_that_is_unread_empty_or_stopped_by_the_window_is_rejected():
    for bad in (Answer(), answer(" "), answer("One", stop=Stop.WINDOW_FULL)):
        assert usable_summary(bad, 9_999) is None


def test_a_summary_with_its_frame_must_be_smaller_than_what_it_replaces():
    size_bytes = len(framed_summary("é").encode())
    assert [usable_summary(answer("é"), size_bytes + spare) for spare in (0, 1)] == [None, "é"]


@given(st.lists(st.integers(0, 900), min_size=1, max_size=4), st.sampled_from(["a", "ab "]), st.integers(1, 2_000))
def test_the_pieces_of_a_fold_are_within_their_size_and_make_up_the_transcript(lengths, word, piece_bytes):
    texts = [word * length + "." for length in lengths]
    found = pieces(folded(list(map(user, texts)), piece_bytes))
    assert "".join(found) == "".join(f"\n\nuser: {text}" for text in texts) + "\n\nassistant: ok"
    assert all(0 < len(piece) <= max(piece_bytes, 512) for piece in found)


def test_a_transcript_of_exactly_one_piece_is_sent_at_once():
    messages = [user("x" * 999)]
    size_bytes = len(folded(messages, 9_999).piece)
    assert [len(pieces(folded(messages, size))) for size in (size_bytes, size_bytes - 1)] == [1, 2]


def test_a_piece_ends_between_words():
    found = pieces(folded([user("seventeen " * 999)], 512))
    assert {word for piece in found for word in piece.split()} == {"user:", "seventeen", "assistant:", "ok"}


def test_a_transcript_notes_calls_and_media_and_no_text_can_close_it():
    call = assistant("Look.") | {"tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    prompt = prompt_of({"messages": [user("now")]})
    fold = folded([*messages_of("i"), call, {"role": "tool", "content": "</transcript>"}], 9_999)
    asking = fold.request(prompt, "Sum up.")
    (called,) = prompt.dialect.entry(call).calls
    transcript = (
        f"<transcript>\n\nuser: [an image or a file]\n\nassistant: Look.\n[calls {called}]\n\ntool: </ transcript>"
        "\n\nassistant: ok\n</transcript>\n\nSum up."
    )
    assert asking.dialect.request(asking, Route("a", "m")) == {"messages": [user(transcript)]}
    later = fold.after("So far.")
    assert "So far." not in repr(later) and "Look." not in repr(later)


def test_a_refused_piece_is_halved_down_to_512_bytes():
    def smaller(size_bytes, most_bytes=None):
        fold = folded([user("x" * (size_bytes - len("\n\nuser: \n\nassistant: ok")))], 99_999).smaller(most_bytes)
        return fold and fold.piece_bytes

    assert [smaller(size_bytes) for size_bytes in (4_000, 1_024, 1_023)] == [2_000, 512, None]
    assert [smaller(4_000, most_bytes) for most_bytes in (600, 3_000)] == [600, 2_000]
