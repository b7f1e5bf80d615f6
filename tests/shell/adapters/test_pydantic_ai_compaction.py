"""routefit beside pydantic-ai's own compaction."""

import asyncio
import warnings
from dataclasses import replace

import pytest
from pydantic_ai import Agent, BinaryContent, capabilities
from pydantic_ai.capabilities import (
    AbstractCapability,
    ModelFallback,
)
from pydantic_ai.messages import (
    CompactionPart,
    ModelRequest,
    ToolCallPart,
)
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.providers.ollama import OllamaProvider
from pydantic_ai_harness import compaction

from routefit import outcome_of
from routefit.pydantic_ai import RouteFit, RouteSkipped, route_of
from routefit_core import Capacity
from tests.support.frameworks import PydanticAI, converse
from tests.support.provider import user

SESSIONS = {"old": [user("x" * 999_999)]}
CITING = "see @[it](session:old)"
pytestmark = pytest.mark.skipif(
    not hasattr(capabilities, "CompactionThreshold"), reason="this release has no compaction"
)


class Summarise(AbstractCapability):
    def __init__(self):
        self.reasons = []

    async def for_run(self, ctx):
        return self

    async def compact_history(self, ctx, request):
        self.reasons.append(request.reason)
        part = CompactionPart("A summary.")
        return capabilities.CompactionResult(
            messages=[ModelRequest([part]), request.messages[-1]], part=part, handler="test"
        )


def test_a_skip_for_size_and_an_overflow_that_only_routefit_knows_start_the_framework_s_compaction(provider):
    small, summarise = PydanticAI.model("small", provider.url), Summarise()
    agent = Agent(small, capabilities=[summarise, RouteFit(capacity={route_of(small): Capacity(1_000)})])
    assert converse(agent, provider, "x" * 3_900, "more") == ["small", "small"]
    history = agent.run_sync("hi").all_messages()
    provider.script("small", 400, {"error": {"message": "request (9 tokens) exceeds the available context size"}})
    agent.run_sync("more", message_history=history)
    assert summarise.reasons == ["context_overflow"] * 2


def test_a_skip_for_vision_starts_no_compaction(provider):
    (small, large), summarise = (PydanticAI.model(name, provider.url) for name in ("small", "large")), Summarise()
    fit = RouteFit(capacity={route_of(small): Capacity(1_000, vision=False)})
    Agent(small, capabilities=[summarise, ModelFallback(large), fit]).run_sync(
        [BinaryContent(b"P", media_type="image/png")]
    )
    assert (provider.calls(), summarise.reasons) == ("large", [])


def test_the_framework_s_threshold_gets_the_learned_window_and_keeps_it_across_compactions(provider):
    summarise = Summarise()
    agent = Agent(
        PydanticAI.model("small", provider.url),
        capabilities=[capabilities.CompactionThreshold(), summarise, RouteFit()],
    )
    with pytest.warns(UserWarning, match="no known `context_window`"):
        calls = converse(agent, provider, *["x" * 400] * 40)
    assert " ".join(calls).count(":400") == 1
    assert (summarise.reasons[0], set(summarise.reasons[1:])) == ("context_overflow", {"threshold"})


def test_a_run_that_only_compacts_keeps_the_learned_window(provider):
    small = PydanticAI.model("small", provider.url)
    agent, history = Agent(small, capabilities=[Summarise(), RouteFit()]), []
    for _ in range(2):
        history = agent.run_sync("x" * 3_000, message_history=history).all_messages()
    compacted = asyncio.run(agent.compact_history(history))
    result = agent.run_sync("more", message_history=compacted.all_messages())
    assert outcome_of(result.response).window_tokens == 1_000


def test_the_harness_s_summarisers_write_from_the_cached_prefix(provider):
    provider.models["small"] = (4_000, 4)
    own = [
        capabilities.CompactionThreshold(),
        compaction.InContextCompaction(),
        compaction.SummarizingCompaction(keep_tokens=1_500),
    ]
    with pytest.warns(UserWarning, match="no known `context_window`"):
        calls = converse(
            Agent(PydanticAI.model("small", provider.url), capabilities=[*own, RouteFit()]), provider, *["x" * 800] * 60
        )
    in_context = [one for one in provider.requests if len(one["messages"]) > 9 and "record" in str(one["messages"][-1])]
    assert (" ".join(calls).count(":400"), len(in_context) >= 2) == (1, True)


def test_the_threshold_measures_the_cited_text_that_the_model_gets_and_the_run_s_new_messages_have_the_block(provider):
    model, summarise = PydanticAI.model("medium", provider.url), Summarise()
    fit = RouteFit(sessions=SESSIONS, capacity={route_of(model): Capacity(30_000)})
    agent = Agent(model, capabilities=[capabilities.CompactionThreshold(), summarise, fit])
    asked, _ = agent.run_sync(CITING, message_history=agent.run_sync("hi").all_messages()).new_messages()
    assert (summarise.reasons, asked.parts[0].content) == ([], provider.requests[-1]["messages"][-1]["content"])


def test_a_summariser_s_call_to_a_model_that_cuts_is_judged_too(provider):
    summaries = []

    class Summarising(AbstractCapability):
        async def prepare_model_request(self, ctx, request_context):
            if len(ctx.messages) > 1:
                with pytest.raises(RouteSkipped, match="cuts silently"):
                    await Agent(request_context.model).run("word " * 2_000)
                summaries.append((await Agent(request_context.model).run("Short.")).output)
            return request_context

    model = OpenAIChatModel("small", provider=OllamaProvider(base_url=provider.url))
    fit, fallback = RouteFit(capacity={route_of(model): Capacity(1_000)}), PydanticAI.model("large", provider.url)
    agent = Agent(model, capabilities=[ModelFallback(fallback), Summarising(), fit])
    # The call that is refused is the probe, which this server does not know.
    assert (converse(agent, provider, "One.", "Two."), summaries) == (["small", "small:400 small small"], ["ok"])


@pytest.mark.parametrize("is_declared", [False, True])
@pytest.mark.parametrize("is_one_model", [False, True])
def test_the_run_s_results_are_not_taken_again_and_again_while_a_later_model_holds_them(
    provider, is_one_model, is_declared
):
    class Rereading(WrapperModel):
        """It needs three files in view at once."""

        async def request(self, messages, *rest):
            response = await self.wrapped.request(messages, *rest)
            missing = [name for name in "abc" if f"file {name}:" not in str(provider.requests[-1])]
            return replace(response, parts=[ToolCallPart("read", {"name": missing[0]})]) if missing else response

    class KeepingTheLastCall(Summarise):
        async def compact_history(self, ctx, request):
            result = await super().compact_history(ctx, request)
            return replace(result, messages=[result.messages[0], *request.messages[-2:]])

    def read(name: str) -> str:
        return f"file {name}: " + "x" * 1_700

    small, large = (Rereading(PydanticAI.model(name, provider.url)) for name in ("small", "large"))
    summarise, fit = KeepingTheLastCall(), RouteFit(capacity={route_of(small): Capacity(1_000)} if is_declared else ())
    model, fallback = (FallbackModel(small, large), []) if is_one_model else (small, [ModelFallback(large)])
    agent = Agent(model, tools=[read], capabilities=[capabilities.CompactionThreshold(), summarise, *fallback, fit])
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # The framework knows no window.
        result = agent.run_sync("Compare the files.")
    assert (result.output, result.response.model_name) == ("ok", "large")
    assert len(summarise.reasons) <= 1


def test_a_lone_model_s_summariser_is_never_held_back(provider):
    class Summarising(AbstractCapability):
        async def prepare_model_request(self, ctx, request_context):
            await Agent(request_context.model).run("9" * 2_000)
            return request_context

    model = OpenAIChatModel("small", provider=OllamaProvider(base_url=provider.url))
    agent = Agent(model, capabilities=[Summarising(), RouteFit(capacity={route_of(model): Capacity(1_000)})])
    assert converse(agent, provider, "One.") == ["small small"]
