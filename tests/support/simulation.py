"""Drive the step function with plain values, and no I/O."""

from returns.result import Success

from routefit_core import Ledger, Missing
from routefit_core.routing import Answered, Loaded, LookUp, Raised, Read, Send, begin, step
from routefit_core.wire.digests import prefix_digests
from routefit_core.wire.requests import read_request
from routefit_core.wire.settings import read_settings


def counted(tokens):
    return {"usage": {"prompt_tokens": tokens}}


def too_long(tokens=None, limit=None):
    return {"error": f"prompt is too long: {tokens} tokens > {limit} maximum" if limit else "prompt is too long"}


def play(turn, answer, known=None, ledger=Ledger(), sessions=()):  # noqa: B008
    """Return the last state, and every action before it."""
    state, actions = begin(turn, ledger), []
    while isinstance(action := state.action, LookUp | Read | Send):
        actions.append(action)
        if isinstance(action, LookUp):
            event = (known or {}).get(action.route, Missing.CAPACITY)
        elif isinstance(action, Read):
            event = Loaded(Success(tuple(sessions)))
        else:
            reply = answer(action)
            event = Raised(reply) if isinstance(reply, Exception) else Answered(reply)
        state = step(state, event)
    assert (state.turn, type(state.progress.attempts)) == (turn, tuple)
    return state, actions


def sends(actions):
    return [action for action in actions if isinstance(action, Send)]


def prompt_of(request):
    return read_request(request).unwrap()


def digests_of(request, lengths=()):
    return prefix_digests(prompt_of(request), read_settings(request), lengths)
