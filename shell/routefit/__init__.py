"""The thin shell: services, agent identity and the router. Records and decisions are in `routefit_core`.

The framework adapters are `routefit.pydantic_ai` and `routefit.langchain`.
"""

from routefit.live import live_capacity
from routefit.observer import RouteObserver
from routefit.preparer import ReferencePreparer
from routefit.router import Conversation, Router
from routefit.senders import anthropic_messages, openai_chat, openai_responses
from routefit.streams import Stream
from routefit.waterfall import Waterfall

__all__ = [
    "Conversation", "ReferencePreparer", "RouteObserver", "Router", "Stream", "Waterfall", "anthropic_messages",
    "live_capacity", "openai_chat", "openai_responses",
]  # fmt: skip
