"""Frozen records and pure functions: every number keeps its subject.

The public names are those below. `routefit_core.routing` has the step function, for writing a driver of your own.
"""

from routefit_core.block import References, render_references
from routefit_core.budget import BudgetPolicy, Explicit, Floor, Scaled, reference_budget
from routefit_core.capacity import Capacity, LookupFailed, Missing, Source
from routefit_core.errors import BadInput, RoutefitError
from routefit_core.fitting import Snapshot, fit_session
from routefit_core.ledger import Ledger
from routefit_core.listings import read_listing
from routefit_core.mentions import Mention, find_mentions
from routefit_core.outcomes import Failed, Served
from routefit_core.projection import read_session
from routefit_core.refusals import Refusal, read_refusal
from routefit_core.routes import Reading, Route
from routefit_core.sessions import Message, Session
from routefit_core.usage import UnknownUsage, Usage, read_usage
from routefit_core.verdicts import NoRoute, Plan, Reason, RoutingPolicy, Verdict, plan_summary, preflight, rollover_due
from routefit_core.wordings import RefusalKind

__all__ = [
    "BadInput", "BudgetPolicy", "Capacity", "Explicit", "Failed", "Floor", "Ledger", "LookupFailed", "Mention",
    "Message", "Missing", "NoRoute", "Plan", "Reading", "Reason", "References", "Refusal", "RefusalKind", "Route",
    "RoutefitError", "RoutingPolicy", "Scaled", "Served", "Session", "Snapshot", "Source", "UnknownUsage", "Usage",
    "Verdict", "find_mentions", "fit_session", "plan_summary", "preflight", "read_listing", "read_refusal",
    "read_session", "read_usage", "reference_budget", "render_references", "rollover_due",
]  # fmt: skip
