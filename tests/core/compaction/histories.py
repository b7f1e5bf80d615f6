"""Histories of exact sizes, written briefly."""

from routefit_core.wire.frames import framed_summary
from tests.support.provider import assistant, user
from tests.support.simulation import prompt_of

_MESSAGES = {
    "s": lambda text: {"role": "system", "content": text},
    "u": user,
    "a": assistant,
    "c": lambda text: assistant(text) | {"tool_calls": [{"id": "1"}]},
    "r": lambda text: {"role": "tool", "content": text},
    "b": lambda text: user([{"type": "tool_result", "content": text}, {"type": "text", "text": "."}]),
    "i": lambda text: user([{"type": "image_url", "image_url": {"url": "data:"}}]),
    "m": lambda text: user(framed_summary(text)),
}


def messages_of(outline):
    """Each word is a message: its kind, then its bytes of text if they are not one.

    The kinds are (s)ystem, (u)ser, (a)ssistant, a tool (c)all, its (r)esult, (b)oth a result and one byte of the
    user's, an (i)mage and a su(m)mary.
    """
    return [_MESSAGES[word[0]]("x" * int(word[1:] or 1)) for word in outline.split()]


def history(outline, **settings):
    return prompt_of({"messages": messages_of(outline), **settings})
