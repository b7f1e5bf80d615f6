"""Frozen records and pure functions: every number keeps its subject.

The public names are those below. `routefit_core.routing` has the step function, for writing a driver of your own.
"""

from routefit_core.compaction.summaries import Summaries
from routefit_core.compaction.timing import CompactionPolicy, summary_due
from routefit_core.errors import BadInput, Remedy, RoutefitError, SourceFailed
from routefit_core.fallback.evidence import Evidence
from routefit_core.fallback.ledger import Ledger
from routefit_core.fallback.outcomes import (
    Attempt,
    Compaction,
    Failed,
    MessageTooLong,
    NoRoute,
    Outcome,
    Served,
    Spoilt,
    SummaryCall,
)
from routefit_core.fallback.preflight import Plan, plan_summary, preflight, rollover_due
from routefit_core.fallback.verdicts import Reason, RoutingPolicy, Verdict
from routefit_core.references.block import References, render_references
from routefit_core.references.budget import Budget, BudgetPolicy, Explicit, Floor, Scaled, reference_budget
from routefit_core.references.citing import Mention, find_mentions
from routefit_core.references.fitting import Snapshot, fit_session
from routefit_core.references.search import SESSION_TOOL, search_session
from routefit_core.routes import Capacity, Lookup, LookupFailed, Missing, Reading, Route, Source
from routefit_core.sessions.folders import ListedSession
from routefit_core.sessions.reading import read_session
from routefit_core.sessions.session import Message, Session
from routefit_core.wire.listings import read_listing
from routefit_core.wire.prompts import Request
from routefit_core.wire.refusals import Refusal, read_refusal
from routefit_core.wire.usage import UnknownUsage, Usage, read_usage
from routefit_core.wire.wordings import RefusalKind

__all__ = [
    "SESSION_TOOL", "Attempt", "BadInput", "Budget", "BudgetPolicy", "Capacity", "Compaction", "CompactionPolicy",
    "Evidence", "Explicit", "Failed", "Floor", "Ledger", "ListedSession", "Lookup", "LookupFailed", "Mention",
    "Message", "MessageTooLong", "Missing", "NoRoute", "Outcome", "Plan", "Reading", "Reason", "References", "Refusal",
    "RefusalKind", "Remedy", "Request", "Route", "RoutefitError", "RoutingPolicy", "Scaled", "Served", "Session",
    "Snapshot", "Source", "SourceFailed", "Spoilt", "Summaries", "SummaryCall", "UnknownUsage", "Usage", "Verdict",
    "find_mentions", "fit_session", "plan_summary", "preflight", "read_listing", "read_refusal", "read_session",
    "read_usage", "reference_budget", "render_references", "rollover_due", "search_session", "summary_due",
]  # fmt: skip
