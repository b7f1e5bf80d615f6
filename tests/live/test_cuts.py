"""Real Ollama, which cuts prompts silently. `medium` has its tokenizer, and so knows each prompt's true size."""

import random
from contextlib import closing

import pytest
from openai import OpenAI

from routefit import Router, openai_chat
from routefit_core import Route
from tests.support.apis import Api
from tests.support.hosts import CHAT_OLLAMA, HOSTS, conversation
from tests.support.provider import SUMMARY, asks_for_summary, assistant, user
from tests.support.texts import text

WINDOW_TOKENS = 2_048
ONE_OF_EACH = ["chat-send", "responses-stream", "messages-asend", "pydantic_ai-astream", "ChatOpenAI-send"]


def system(said):
    return {"role": "system", "content": said}


def mixed(pick):
    """Text of anything from one to six bytes a token."""
    table = "\n".join(f"{pick.randrange(10**6)},{pick.random():.4f}" for _ in range(pick.randint(1, 25)))
    prose = text(pick.choice(["english", "python", "html"]), pick.randint(50, 1_200), pick.random())
    return pick.choice([table, prose, prose, text("chinese", pick.randint(30, 300), pick.random())]).strip()


@pytest.mark.parametrize(
    ("host", "has_tool", "num_ctx"),
    [
        *((host, False, None) for host in HOSTS),
        *((host, True, None) for host in ONE_OF_EACH),
        *((host, True, num_ctx) for num_ctx in (1_024, 3_072) for host in CHAT_OLLAMA),
    ],
)
def test_no_answer_comes_from_a_cut_prompt(host, has_tool, num_ctx, ollama, medium, provider):
    pick, history, sizes = random.Random(f"{host}{has_tool}{num_ctx}"), [], {ollama.model: [], "large": []}
    tool = text("english", 1_500).strip() if has_tool else None
    chain = [(ollama.model, ollama.root), ("large", provider.root)]
    with conversation(host, chain, tool=tool, settings=num_ctx and {"num_ctx": num_ctx}) as say:
        while len(sizes["large"]) < 3:
            document = mixed(pick)  # It changes at each turn, so no count says much about the next.
            history.append(user(mixed(pick)))
            served = say(document, history[-1]["content"])
            assert not served.truncated
            sizes[served.route.model].append(medium.count([*[system(tool)] * has_tool, system(document), *history]))
            history.append(assistant())
    window_tokens = num_ctx or WINDOW_TOKENS
    assert max(sizes[ollama.model]) <= window_tokens
    # A route whose last count nearly filled it is put off unasked, even if the system text has since shrunk.
    assert max(*sizes[ollama.model], sizes["large"][0]) > 0.9 * window_tokens


@pytest.mark.parametrize("host", [*ONE_OF_EACH, *CHAT_OLLAMA])
def test_a_lone_ollama_still_answers_and_the_answer_is_flagged(host, ollama):
    with conversation(host, [(ollama.model, ollama.root)]) as say:
        flags = [say("Be brief.", text("english", 4_000, turn)).truncated for turn in range(4)]
    assert flags == [False, False, True, True]


def test_no_summary_is_written_from_a_cut_prompt(ollama, medium):
    client, sizes, read = OpenAI(base_url=ollama.url, api_key="unused"), [], []
    create = client.chat.completions.create

    def summarising(**request):
        """The tiny model says only "ok"."""
        response = create(**request)
        sizes.append(medium.count(request["messages"]))
        if asks_for_summary(request):
            read.append(request["messages"])
            response.choices[0].message.content = SUMMARY
        return response

    client.chat.completions.create = summarising
    pick, history = random.Random(0), []
    for turn in range(24):
        history += [user(f"Note {turn}: {mixed(pick)}"), assistant()]
    chat = Router({Route("ollama", ollama.model): openai_chat(client)}, compact=True).conversation()
    served = chat.send({"messages": [*history, user("Go on.")]}).unwrap()
    assert (served.truncated, served.compaction.is_partial) == (False, False)
    assert max(sizes) <= WINDOW_TOKENS
    assert [turn for turn in range(24) if f"Note {turn}:" not in str([read, served.request])] == []


@pytest.mark.parametrize("kind", ["english", "python"])
@pytest.mark.parametrize("has_clock", [False, True])
def test_with_a_custom_sender_at_most_one_answer_comes_from_a_cut_prompt(kind, has_clock, ollama, medium, provider):
    def sender(client):
        return lambda route, request: client.chat.completions.create(model=route.model, **request)

    local = OpenAI(base_url=ollama.url, api_key="unused")
    senders = {Route("local", ollama.model): sender(local), Route("test", "large"): sender(provider.openai())}
    chat, pick, history, cut, wrongly_skipped = Router(senders).conversation(), random.Random(kind), [], 0, 0
    for turn in range(24):
        history.append(user(text(kind, pick.choice([40, 150, 600, 1_400]), turn)))
        messages = [system(f"It is 09:{turn:02}. " * has_clock + "Be brief."), *history]
        fits = medium.count(messages) <= WINDOW_TOKENS
        is_ollama = chat.send({"messages": messages}).unwrap().route.model == ollama.model
        cut, wrongly_skipped = cut + (is_ollama and not fits), wrongly_skipped + (fits and not is_ollama)
        history.append(assistant())
    assert (fits, cut <= 1, wrongly_skipped) == (False, True, 0)


def two_routes(api, ollama, model, provider):
    senders = {Route("ollama", model): api.sender(ollama.root), Route("test", "large"): api.sender(provider.root)}
    return Router(senders).conversation()


@pytest.mark.parametrize("name", ["chat", "responses"])
@pytest.mark.parametrize(("size_bytes", "model"), [(2_000, "smol"), (6_000, "large")])
def test_a_developer_s_message_is_never_cut_unseen(name, size_bytes, model, ollama, provider):
    said = [{"role": "developer", "content": text("english", size_bytes)}, user(text("english", size_bytes, 1))]
    with closing(Api(name, "stream")) as api:
        served = api.send(two_routes(api, ollama, ollama.model, provider), said).unwrap()
    assert (served.route.model, served.truncated) == (model, False)


def thinking_round(name, call_id, thought):
    if name == "messages":
        call = {"type": "tool_use", "id": call_id, "name": "read", "input": {}}
        result = {"type": "tool_result", "tool_use_id": call_id, "content": "done"}
        return [assistant([{"type": "thinking", "thinking": thought, "signature": ""}, call]), user([result])]
    return [
        {"type": "reasoning", "id": call_id, "summary": [], "encrypted_content": thought},
        {"type": "function_call", "call_id": call_id, "name": "read", "arguments": "{}"},
        {"type": "function_call_output", "call_id": call_id, "output": "done"},
    ]


@pytest.mark.parametrize("name", ["messages", "responses"])
def test_a_thinking_tool_loop_moves_on_before_it_is_cut(name, ollama, provider):
    ollama.create(ollama.model, renderer="qwen3.5")
    provider._answer = lambda path, request: provider._serve(name, request)  # It has signed none of this thinking.
    history, counts = [user("Go.")], []
    with closing(Api(name, "send")) as api:
        chat = two_routes(api, ollama, "qwen3.5", provider)
        for step in range(6):
            history += thinking_round(name, f"call{step}", text("english", 2_400, step))
            served = api.send(chat, history).unwrap()
            if served.route.provider == "ollama":
                counts.append(served.reading.tokens)
    assert (served.route.model, counts) == ("large", sorted(counts))
    assert counts[-1] + counts[0] > WINDOW_TOKENS  # It was not left sooner than it had to be.
