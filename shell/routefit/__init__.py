"""The thin shell: services, agent identity and the router. Records and decisions are in `routefit_core`.

The framework adapters are `routefit.pydantic_ai` and `routefit.langchain`.
"""

from routefit.agents import Listenable, Listener, ReferencePreparer, RouteObserver, Waterfall
from routefit.router import Conversation, Router, Sender
from routefit.runtime.adapting import outcome_of
from routefit.senders import anthropic_messages, openai_chat, openai_responses
from routefit.services.capacity import CapacityOption, CatalogOption, Service
from routefit.services.live import live_capacity
from routefit.services.sources import SessionSource, list_sessions
from routefit.services.store import Store
from routefit.streams import Stream

__all__ = [
    "CapacityOption", "CatalogOption", "Conversation", "Listenable", "Listener", "ReferencePreparer", "RouteObserver",
    "Router", "Sender", "Service", "SessionSource", "Store", "Stream", "Waterfall", "anthropic_messages",
    "list_sessions", "live_capacity", "openai_chat", "openai_responses", "outcome_of",
]  # fmt: skip
