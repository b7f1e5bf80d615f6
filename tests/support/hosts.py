"""Each host that can probe Ollama, behind one face. A chain is a list of (model name, server root)."""

from contextlib import closing, contextmanager

from langchain.agents import create_agent
from langchain_core.tools import StructuredTool
from langchain_ollama import ChatOllama
from langchain_openai import ChatOpenAI
from pydantic_ai import Agent, Tool
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.ollama import OllamaProvider
from pydantic_ai.providers.openai import OpenAIProvider

from routefit import Router, outcome_of
from routefit.langchain import RouteFitMiddleware
from routefit.pydantic_ai import RouteFit
from routefit_core import Route
from tests.support.apis import APIS, WAYS, Api
from tests.support.frameworks import LangChain
from tests.support.provider import assistant, user

SENDERS = [f"{name}-{way}" for name in APIS for way in WAYS]
CHAT_OLLAMA = ["ChatOllama-send", "ChatOllama-asend"]
HOSTS = [*SENDERS, "pydantic_ai-asend", "pydantic_ai-astream", "ChatOpenAI-send", "ChatOpenAI-asend", *CHAT_OLLAMA]
HEADERS = {"x-team": "blue", "connection": "close"}


@contextmanager
def conversation(host, chain, *, tool=None, is_named=True, settings=None, **options):
    """Yield a function of (system text, user's text) that gives the turn's outcome.

    `tool` is a tool's description. `settings` are those of the first model, or of the router's requests. `is_named`
    says that the first route's name shows Ollama, where the host lets it.
    """
    name, way = host.split("-")
    build = _router if name in APIS else _pydantic_ai if name == "pydantic_ai" else _langchain
    with closing(Api(name if name in APIS else "chat", way)) as api:
        yield build(name, api, chain, tool, is_named, settings or {}, options)


def look_up() -> str:
    return "nothing"


def _router(name, api, chain, tool, is_named, settings, options):
    senders = {
        Route("ollama" if is_named and not at else "local", model): api.sender(root)
        for at, (model, root) in enumerate(chain)
    }
    function, schema = {"name": "look_up", "description": tool}, {"type": "object", "properties": {}}
    declared = {
        "chat": {"type": "function", "function": function | {"parameters": schema}},
        "responses": {"type": "function", **function, "parameters": schema},
        "messages": function | {"input_schema": schema},
    }[name]
    chat, history, plain = Router(senders, **options).conversation(), [], api.request

    def request(system, messages):
        if name == "chat":
            return plain([{"role": "system", "content": system}, *messages])
        return plain(messages) | {"instructions" if name == "responses" else "system": system}

    def say(system, said):
        more = settings | {"extra_headers": HEADERS} | ({"tools": [declared]} if tool else {})
        api.request = lambda messages: request(system, messages) | more
        served = api.send(chat, [*history, user(said)]).unwrap()
        history.extend([user(said), assistant()])
        return served

    return say


def _pydantic_ai(_, api, chain, tool, is_named, settings, options):
    def model(at, name, root):
        provider = (OllamaProvider if is_named and not at else OpenAIProvider)(openai_client=api.client(root))
        return OpenAIChatModel(name, provider=provider, settings=None if at else settings | {"extra_headers": HEADERS})

    first, *others = (model(at, *link) for at, link in enumerate(chain))
    capabilities = [*([ModelFallback(*others)] if others else []), RouteFit(**options)]
    agent, history = Agent(first, tools=[Tool(look_up, description=tool)] * bool(tool), capabilities=capabilities), []

    async def say(system, said):
        if api.way == "astream":
            async with agent.run_stream(said, message_history=history, instructions=system) as result:
                await result.get_output()
        else:
            result = await agent.run(said, message_history=history, instructions=system)
        history[:] = result.all_messages()
        return outcome_of(history[-1])

    return lambda system, said: api.loop.run_until_complete(say(system, said))


def _langchain(name, api, chain, tool, _, settings, options):
    (model, root), *others = chain
    if name == "ChatOllama":
        first = ChatOllama(model=model, base_url=root, client_kwargs={"headers": HEADERS}, **settings)
    else:
        own = {"api_key": "unused", "max_retries": 0, "model_kwargs": {"extra_headers": HEADERS}}
        own["default_headers"] = {"connection": "close"}
        first = ChatOpenAI(model=model, base_url=f"{root}/v1", **own, **settings)
    middleware = RouteFitMiddleware(*(LangChain.model(model, f"{root}/v1") for model, root in others), **options)
    tools, history = [StructuredTool.from_function(look_up, description=tool)] if tool else [], []

    def say(system, said):
        agent = create_agent(first, tools=tools, system_prompt=system, middleware=[middleware])
        turn = {"messages": [*history, ("user", said)]}
        state = agent.invoke(turn) if api.way == "send" else api.loop.run_until_complete(agent.ainvoke(turn))
        history[:] = state["messages"]
        return outcome_of(history[-1])

    return say
