from hypothesis import strategies as st

from routefit_core import Message, Route, Session

ROUTES = [Route("a", "m"), Route("a", "other"), Route("b", "m"), Route("a", "m", "http://elsewhere")]
routes = st.sampled_from(ROUTES)
windows = st.integers(1, 5_000_000)

_awkward = st.text(st.sampled_from('ab <"\\\n\x00é中😀\u2028\ud800'), max_size=12)
texts = st.builds(lambda piece, times: piece * times, _awkward, st.sampled_from([1, 1, 3, 20, 150, 2_000]))
messages = st.builds(Message, st.sampled_from(["user", "assistant"]), texts, st.sampled_from([False] * 4 + [True]))
sessions = st.builds(Session, _awkward, st.lists(messages, max_size=25), st.none() | _awkward, st.none() | _awkward)


def json_values(names):
    """Any JSON value, with keys and strings that often mean something to the parser under test."""
    words = st.sampled_from(names) | st.text(max_size=5)
    scalars = st.none() | st.booleans() | st.integers() | st.integers(0, 9) | st.floats() | words
    return st.recursive(
        scalars, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(words, inner, max_size=6), max_leaves=30
    )
