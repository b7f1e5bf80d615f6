"""One of pydantic-ai's model steps, with the way to its run's history."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from attrs import evolve
from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestContext, StreamedResponse

from routefit.pydantic_ai.translation import history_prompt, messages_of
from routefit.runtime.adapting import Adapter, ModelStep
from routefit.runtime.driver import Driver
from routefit.runtime.effects import Program
from routefit.runtime.metadata import LEDGER_KEY, latest_ledger, metadata_of
from routefit_core import Ledger, Request, Route, Served
from routefit_core.references.placing import Placed
from routefit_core.references.staging import with_served_blocks, withheld
from routefit_core.routing import Paused, Replied, Summarise
from routefit_core.routing.offers import offer, staged_for, window_to_share, windows_of
from routefit_core.routing.state import Owner


def ledger_in(messages: Sequence[ModelMessage]) -> Ledger:
    return latest_ledger(message.metadata for message in reversed(messages))


class AgentStep(ModelStep):
    def __init__(self, adapter: Adapter, ctx: RunContext[Any]) -> None:
        super().__init__(adapter, [message.metadata for message in ctx.messages])
        self._ctx = ctx
        self._replaced: list[tuple[ModelMessage, ModelMessage]] = []
        self.is_staged = False
        self.served_blocks: tuple[Placed, ...] = ()
        self.attempt_model: Model | None = None
        self.attempt_models: dict[Route, Model | None] = {}
        self.requests: dict[Route, Callable[[], Awaitable[ModelResponse]]] = {}
        self.summarisers: dict[Route, Callable[[Summarise], Awaitable[Replied]]] = {}
        self.chain_length = 0
        """The number of models that the agent can fall back through, its first included."""
        self.has_lost_results = False
        self.usage = ctx.usage
        self.first_error: Exception | None = None

    @property
    def wanted(self) -> Route | None:
        """The route that was put off, and that the next attempt is for."""
        action = self.driver and self.driver.state.action
        return action.wanted if isinstance(action, Paused) else None

    def moves_on_from(self, route: Route) -> bool:
        """Once the framework's compaction has taken the run's own results, a full model gives way to a later one."""
        is_last = list(self._members).index(route) + 1 >= self.chain_length
        return self.has_lost_results and not is_last and not (self.driver and self.driver.state.progress.all_offered)

    def stage(self, context: ModelRequestContext, *, is_typed: bool) -> Program[None]:
        ctx, history = self._ctx, self._ctx.messages
        before = history_prompt(history)
        prompt = yield from self.adapter.stage(before, self.ledger, ctx.conversation_id, ctx, is_typed=is_typed)
        self.is_staged = prompt is not before
        changed = {id(old): new for old, new in zip(history, messages_of(prompt, history), strict=True)}
        context.messages = [changed.get(id(message), message) for message in context.messages]
        history[:] = [changed[id(message)] for message in history]

    def prepare(self, context: ModelRequestContext, routes: Sequence[Route]) -> Program[int | None]:
        """Shrink staged text to what this attempt's models can take, and give the window that routefit knows."""
        setup, lookups = self.adapter.setup, {}
        for route in routes:
            lookups[route] = yield from self.look_up(route)
        windows = windows_of(lookups, self.ledger, int(setup.clock()), setup.policy)
        if self.is_staged:
            prompt = history_prompt(context.messages)
            prompt, self.served_blocks = staged_for(prompt, windows, self.ledger, setup.budget)
            context.messages = messages_of(prompt, context.messages)
        return window_to_share(one for route, one in zip(routes, windows, strict=True) if not self.moves_on_from(route))

    def offer_candidate(self, route: Route, request: Request) -> Driver:
        """The framework is about to call this route."""
        self.attempt_models[route] = self.attempt_model
        is_open = len(self.attempt_models) < self.chain_length
        if self.driver is None:
            return self.begin({route: request}, Owner.FRAMEWORK, is_open=is_open)
        self.driver.move_to(offer(self.driver.state, route, request, is_open=is_open, can_probe=route in self.probers))
        return self.driver

    def deliver(self, served: Served[ModelResponse]) -> ModelResponse:
        self.served_blocks = self.blocks[served.route]
        self.stamp(served.response, served)
        return served.response

    def stamp(self, answer: ModelResponse | StreamedResponse, served: Served[Any] | None) -> None:
        answer.metadata = {**(answer.metadata or {}), **self.metadata(served)} or None

    def settle(self, blocks: tuple[Placed, ...]) -> None:
        """Put these blocks in the run's history, in the place of the staged text or of an earlier attempt's blocks."""
        self.served_blocks, history = blocks, self._ctx.messages
        if self.is_staged:
            staged = {id(new): old for old, new in self._replaced}
            before = [staged.get(id(message), message) for message in history]
            history[:] = messages_of(with_served_blocks(history_prompt(before), blocks, self.ledger.renderings), before)
            self._replaced = list(zip(before, history, strict=True))

    def withhold(self, answer: ModelResponse) -> None:
        """A guard gave this answer in the model's place."""
        if self.is_staged and self.attempt_model is None:
            renderings = withheld(history_prompt(self._ctx.messages), self.ledger.renderings)
            self.ledger = evolve(self.ledger, renderings=renderings)
            self.stamp(answer, None)

    def keep_limits(self) -> None:
        """A run that only compacts gives no answer, and may have dropped every message that held the ledger."""
        history = self._ctx.messages
        if self.ledger.limits and history and not any(LEDGER_KEY in (one.metadata or {}) for one in history):
            history[0] = replace(history[0], metadata={**(history[0].metadata or {}), **metadata_of(self.ledger)})
