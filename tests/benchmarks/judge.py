"""Put one library through one conversation, and score it by what the servers saw."""

from collections import Counter
from itertools import groupby

from tests.benchmarks.wire import text_of

MEASURES = {
    "cut": "Cut answers",
    "lost": "Lost turns",
    "paid": "Tokens paid",
    "skipped": "Wrong skips",
    "refused": "Refused calls",
}


def score(say, turns, small, large, tokenizer):
    found, history = Counter(), []
    for turn in turns:
        small.calls, large.calls, small.is_down = [], [], turn.is_small_down
        small.said = large.said = turn.said
        history = history[-turn.keep :] if turn.keep else history
        try:
            history, answer_id = say(history, turn)
        except Exception:
            answer_id = None
            found["lost"] += 1
        for call in small.calls:
            is_cut = call.status == 200 and call.prompt_tokens < whole_tokens(call, tokenizer)
            found["cut"] += is_cut and call.id == answer_id
            found["refused"] += call.status == 400 or (is_cut and call.id != answer_id)
        for call in large.calls:
            found["paid"] += call.prompt_tokens - call.cached_tokens
            found["sent"] += call.prompt_tokens
            found["refused"] += call.status == 400
            if call.id == answer_id and not turn.is_small_down:
                found["skipped"] += whole_tokens(call, tokenizer) < small.window
        assert answer_id in (None, *(call.id for call in small.calls + large.calls))
    return found


def whole_tokens(call, tokenizer):
    """What the request takes on the small model. Ollama joins neighbours of one role, and that is no cut."""
    runs = groupby(call.messages, key=lambda message: message["role"])
    return tokenizer.count([{"role": role, "content": "\n\n".join(map(text_of, run))} for role, run in runs])
