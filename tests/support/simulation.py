"""Drive the step function with plain values, and no I/O."""

from attrs import evolve
from returns.pipeline import is_successful
from returns.result import Success

from routefit_core import Ledger, Missing
from routefit_core.fallback.evidence import Draft
from routefit_core.routing import (
    Answered,
    Done,
    Loaded,
    LookUp,
    Paused,
    Probe,
    Probed,
    Raised,
    Read,
    Replied,
    Send,
    Summarise,
    begin,
    step,
)
from routefit_core.routing.frameworks import offer, out_of_routes
from routefit_core.routing.state import Owner
from routefit_core.wire.digests import digests_of
from routefit_core.wire.prompts import read_request


def counted(tokens):
    return {"usage": {"prompt_tokens": tokens}}


def too_long(tokens=None, limit=None):
    return {"error": f"prompt is too long: {tokens} tokens > {limit} maximum" if limit else "prompt is too long"}


def play(turn, answer, known=None, ledger=Ledger(), sessions=()):  # noqa: B008
    """Return the last state, and every action before it."""
    return run_on(begin(turn, ledger), answer, known, sessions)


def play_in_a_framework(turn, answer, known=None, ledger=Ledger()):  # noqa: B008
    """The same, where a framework offers the chain's routes one at a time."""
    (first, *rest), actions = turn.chain, []
    state = begin(evolve(turn, chain=(first,), owner=Owner.FRAMEWORK, is_open=bool(rest)), ledger)
    while True:
        state, more = run_on(state, answer, known)
        actions += more
        if isinstance(state.action, Done) and is_successful(state.action.result):
            return state, actions
        if rest:
            state = offer(state, rest.pop(0), turn.request, is_open=bool(rest))
        elif isinstance((state := out_of_routes(state)).action, Paused):
            state = offer(state, state.action.wanted, turn.request)
        else:
            return state, actions


def run_on(state, answer, known=None, sessions=(), stops_at=()):
    actions = []
    while isinstance(action := state.action, LookUp | Read | Send | Summarise | Probe) and not isinstance(
        action, stops_at
    ):
        actions.append(action)
        if isinstance(action, LookUp):
            event = (known or {}).get(action.route, Missing.CAPACITY)
        elif isinstance(action, Read):
            event = Loaded([Success(evolve(sessions[0], id=one.session_id)) for one in action.mentions])
        else:
            reply = answer(action)
            event = (
                reply
                if isinstance(reply, Replied | Probed | Answered)
                else Raised(reply)
                if isinstance(reply, Exception)
                else Answered(reply)
            )
        state = step(state, event)
    return state, actions


def http_error(status, message="no"):
    return type("APIError", (Exception,), {"status_code": status})(message)


def sends(actions):
    return [action for action in actions if isinstance(action, Send)]


def prompt_of(request):
    return read_request(request).unwrap()


def draft_of(request, lengths=()):
    prompt = prompt_of(request)
    return Draft(prompt, digests_of(prompt, lengths))
