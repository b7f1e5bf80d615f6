"""The thin shell: services, agent identity and the router. Records and decisions are in `routefit_core`.

The framework adapters are `routefit.pydantic_ai` and `routefit.langchain`.
"""

from routefit.agents.observer import Listenable, Listener, RouteObserver, Waterfall
from routefit.agents.preparer import ReferencePreparer
from routefit.router import Conversation, Router, Sender, SendOptions
from routefit.runtime.adapting import AdapterOptions, outcome_of
from routefit.senders import anthropic_messages, openai_chat, openai_responses
from routefit.services.capacity import CapacityOption, CatalogOption, Service
from routefit.services.files import list_sessions
from routefit.services.live import live_capacity
from routefit.services.options import BudgetOptions, RouterOptions
from routefit.services.sources import SessionSource
from routefit.streams import Stream

__all__ = [
    "AdapterOptions", "BudgetOptions", "CapacityOption", "CatalogOption", "Conversation", "Listenable", "Listener",
    "ReferencePreparer", "RouteObserver", "Router", "RouterOptions", "SendOptions", "Sender", "Service",
    "SessionSource", "Stream", "Waterfall", "anthropic_messages", "list_sessions", "live_capacity", "openai_chat",
    "openai_responses", "outcome_of",
]  # fmt: skip
