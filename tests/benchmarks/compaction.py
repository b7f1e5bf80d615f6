"""What each compactor costs over a long coding conversation, and what the model can still get at afterwards.

A setup gives a function that runs one turn, and one that makes a call of its search tool from a word.
"""

import json
import logging
from functools import partial
from random import Random

from openai import OpenAI

from routefit import Router, openai_chat
from routefit_core import SESSION_TOOL, Capacity, CompactionPolicy, Route
from tests.benchmarks.replay import SYSTEM, WINDOW, Model, Step, conversation, defines, read, shows, tokens
from tests.benchmarks.timing import table
from tests.support.provider import user

TRIGGER, SAMPLE = 40_000, 40
PARAMETERS = {"path": {"type": "string"}, "start": {"type": "integer"}, "count": {"type": "integer"}}
READ = {"name": "read", "description": read.__doc__, "parameters": {"type": "object", "properties": PARAMETERS}}


def with_routefit(url, trigger):
    route, send = Route("local", "coder"), openai_chat(OpenAI(base_url=url, api_key="unused", max_retries=0))
    router = Router({route: send}, capacity={route: Capacity(WINDOW)}, compact=CompactionPolicy(at_tokens=trigger))
    chat, messages = router.conversation(), [{"role": "system", "content": SYSTEM}]
    request = {"messages": messages, "tools": [{"type": "function", "function": one} for one in (READ, SESSION_TOOL)]}

    def say(said):
        messages.append(user(said))
        while messages[-1]["role"] != "assistant":
            answer = chat.send(request).unwrap().response.choices[0].message
            messages.append(answer.model_dump(exclude_none=True))
            for call in answer.tool_calls or ():
                given = call.function.arguments
                found = (
                    read(**json.loads(given)) if call.function.name == "read" else chat.run_session_tool(request, given)
                )
                messages.append({"role": "tool", "tool_call_id": call.id, "content": found})

    return say, lambda word: (SESSION_TOOL["name"], {"query": word})


def with_pydantic_ai(url, trigger, resets):
    from pydantic_ai import Agent
    from pydantic_ai.capabilities import CompactionThreshold
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider
    from pydantic_ai_harness.compaction import InContextCompaction, ResetCompaction, SummarizingCompaction
    from pydantic_ai_harness.work_log import InMemoryWorkLogStore, WorkLog

    provider, log = OpenAIProvider(base_url=url, api_key="unused"), WorkLog(InMemoryWorkLogStore())
    model = OpenAIChatModel("coder", provider=provider, profile={"context_window": WINDOW})
    compactors = [ResetCompaction(log)] if resets else [InContextCompaction(), SummarizingCompaction()]
    default = {"fraction": 0.6} if resets else {}  # As in the documentation of `ResetCompaction`.
    threshold = CompactionThreshold(**({"tokens": trigger} if trigger else default))
    agent, history = Agent(model, instructions=SYSTEM, tools=[read], capabilities=[log, threshold, *compactors]), []

    def say(said):
        nonlocal history
        history = agent.run_sync(said, message_history=history, conversation_id="one").all_messages()

    return say, lambda word: ("search_work_log", {"query": word})


def with_deepagents(url, trigger):
    from deepagents import create_deep_agent
    from deepagents.backends import StateBackend
    from deepagents.middleware.summarization import SummarizationMiddleware
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.memory import InMemorySaver

    model = ChatOpenAI(model="coder", base_url=url, api_key="unused", profile={"max_input_tokens": WINDOW})
    backend, middleware = StateBackend(), []
    if trigger:  # This takes the place of the built-in one, which starts at 85% of the window and keeps 10%.
        sizes = {"trigger": ("tokens", trigger), "keep": ("tokens", trigger * 10 // 85)}
        middleware = [SummarizationMiddleware(model, backend=backend, trim_tokens_to_summarize=None, **sizes)]
    agent = create_deep_agent(
        model, [read], system_prompt=SYSTEM, backend=backend, middleware=middleware, checkpointer=InMemorySaver()
    )

    def say(said):
        agent.invoke({"messages": [user(said)]}, {"configurable": {"thread_id": "one"}}, durability="exit")

    return say, lambda word: ("grep", {"pattern": word, "path": "/", "output_mode": "content"})


SETUPS = {
    "routefit": with_routefit,
    "pydantic-ai, summary": partial(with_pydantic_ai, resets=False),
    "pydantic-ai, reset": partial(with_pydantic_ai, resets=True),
    "deepagents": with_deepagents,
}


def play(setup, trigger, turns, names):
    with Model() as model:
        say, model.search = setup(model.url, trigger)

        def turn(said, steps):
            model.said = said
            model.steps.extend(steps)
            say(said)
            assert not model.steps

        def search(name):
            turn("Find it for me.", [Step("I will look that up.", model.search(name)), Step("Here it is.")])
            return next(text for text in reversed(model.prompt) if text.startswith("tool\n"))

        for one in turns:
            turn(*one)
        bill, last = model.bill.copy(), model.prompt
        seen = {name: last if defines(name, last) else [*last, search(name)] for name in names}
    reached = (sum(test(name, texts) for name, texts in seen.items()) for test in (shows, defines))
    kept = sum(any(said in text for text in last) for said, _ in turns)
    counts = bill["summaries"], bill["searches"], f"{bill['largest']:,}"
    return f"{bill['cost'] / 1e6:.2f}", *counts, kept, *reached


def main():
    logging.disable()
    turns, names = conversation()
    sample = Random(0).sample(names, SAMPLE)
    calls = [step.call[1] for _, steps in turns for step in steps if step.call]
    returned = sum(tokens(read(**one)) for one in calls)
    table(
        f"{len(turns)} turns, with {len(calls)} tool calls that return {returned:,} tokens",
        [
            *("Library", "Trigger", "Cost, millions", "Summaries", "Searches", "Largest prompt"),
            *(f"User's messages, of {len(turns)}", f"Names, of {SAMPLE}", f"Definitions, of {SAMPLE}"),
        ],
        (
            (name, f"{trigger:,}" if trigger else "default", *play(setup, trigger, turns, sample))
            for trigger in (None, TRIGGER)
            for name, setup in SETUPS.items()
        ),
    )
