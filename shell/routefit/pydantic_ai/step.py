"""One of pydantic-ai's model steps, with the way to its run's history."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, cast

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, UserPromptPart
from pydantic_ai.models import Model, StreamedResponse

from routefit.pydantic_ai.translation import PartsDialect
from routefit.runtime.adapting import LEDGER_KEY, Adapter, ModelStep
from routefit.runtime.driver import Driver
from routefit.runtime.effects import Program
from routefit_core import LookupFailed, Mention, Missing, References, Route, Served, Source
from routefit_core.fallback.evidence import advisory_capacity
from routefit_core.references.citing import entering_mentions, entering_position
from routefit_core.routing import Paused
from routefit_core.routing.state import Owner
from routefit_core.wire.prompts import Prompt, Settings


class AgentStep(ModelStep):
    def __init__(self, adapter: Adapter, ctx: RunContext[Any]) -> None:
        metadata = (message.metadata for message in reversed(ctx.messages))
        super().__init__(adapter, metadata, ctx.conversation_id, ctx)
        self._ctx = ctx
        self._has_source = adapter.sessions_for is not None
        self._replaced: tuple[ModelMessage, ModelMessage] | None = None
        self.attempt_model: Model | None = None
        self.attempt_models: dict[Route, Model | None] = {}
        self.requests: dict[Route, Callable[[], Awaitable[ModelResponse]]] = {}
        self.first_error: Exception | None = None

    @property
    def wanted(self) -> Route | None:
        """The route that was put off, and that the next attempt is for."""
        action = self.driver and self.driver.state.action
        return action.wanted if isinstance(action, Paused) else None

    @property
    def can_know_a_window(self) -> bool:
        return bool(self.ledger.limits or self.adapter.setup.services)

    def window_of(self, route: Route) -> Program[int | None]:
        """A window that the framework does not have from its own catalog."""
        lookup, setup = (yield from self.look_up(route)), self.adapter.setup
        lookup = Missing.CAPACITY if isinstance(lookup, LookupFailed) else lookup
        capacity = advisory_capacity(lookup, self.ledger.limit(route), int(setup.clock()), setup.policy)
        return capacity.limit_tokens if capacity and capacity.source is not Source.CATALOG else None

    def keep_limits(self) -> None:
        """A run that only compacts gives no answer, and may have dropped every message that held the ledger."""
        history = self._ctx.messages
        if self.ledger.limits and history and not any(LEDGER_KEY in (one.metadata or {}) for one in history):
            history[0] = replace(history[0], metadata={**(history[0].metadata or {}), **self.metadata(None)})

    def offer_candidate(self, route: Route, prompt: Prompt) -> Driver:
        self.attempt_models[route] = self.attempt_model
        self.keep_in_history(None)
        return self.offer(route, prompt, self.mentions(), Owner.FRAMEWORK)

    def deliver(self, served: Served[ModelResponse]) -> ModelResponse:
        self.keep_in_history(served.references)
        self.stamp(served.response, served)
        return served.response

    def stamp(self, answer: ModelResponse | StreamedResponse, served: Served[Any] | None) -> None:
        answer.metadata = {**(answer.metadata or {}), **self.metadata(served)} or None

    def mentions(self) -> list[Mention]:
        return entering_mentions(self._typed(self._ctx.messages)[1]) if self._has_source else []

    def _typed(self, messages: Sequence[ModelMessage]) -> tuple[list[tuple[int, Any]], Prompt]:
        """The parts that no response follows, with their messages' positions, and the same in the core's terms."""
        waiting = takewhile(lambda at: isinstance(messages[at], ModelRequest), range(len(messages) - 1, -1, -1))
        parts = [(at, part) for at in reversed(list(waiting)) for part in messages[at].parts]
        # Tools return content as user parts too, so beside a tool's result only the run's own prompt is typed.
        if any(hasattr(part, "tool_name") for _, part in parts):
            parts = [
                (at, part)
                for at, part in parts
                if isinstance(part, UserPromptPart) and part.content == self._ctx.prompt
            ]
        return parts, Prompt(PartsDialect((), None, Settings()), tuple(part for _, part in parts))

    def with_block(self, messages: list[ModelMessage], references: References | None) -> list[ModelMessage]:
        """Copy the messages, with the block at the start of the entering prompt."""
        if references is None:
            return messages
        parts, typed = self._typed(messages)
        if (entering := entering_position(typed)) is None:
            return messages
        at, prompt = parts[entering]
        cited = typed.dialect.with_prefix(prompt, references.block)
        holder = cast("ModelRequest", messages[at])
        changed = replace(holder, parts=[cited if part is prompt else part for part in holder.parts])
        return [*messages[:at], changed, *messages[at + 1 :]]

    def keep_in_history(self, references: References | None) -> None:
        """Put this block in the run's history, in the place of any that an earlier candidate put there."""
        history = self._ctx.messages
        if self._replaced:
            (typed, rendered), self._replaced = self._replaced, None
            history[:] = [typed if message is rendered else message for message in history]
        if references:
            changed = self.with_block(history, references)
            self._replaced = next((pair for pair in zip(history, changed, strict=True) if pair[0] is not pair[1]), None)
            history[:] = changed
