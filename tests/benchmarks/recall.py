"""Does a real model answer as well from a view as from the whole history? Run it on an idle machine."""

import json
import logging
import subprocess
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from random import Random

from huggingface_hub import snapshot_download
from openai import OpenAI

from routefit import Router, openai_chat
from routefit_core import CompactionPolicy, Route
from tests.benchmarks.stdlib import paragraphs
from tests.benchmarks.timing import table
from tests.support.llama import Ollama, program
from tests.support.provider import assistant, user

WEIGHTS, ROUTE, WINDOW = "HuggingFaceTB/SmolLM2-1.7B-Instruct", Route("ollama", "smollm2"), 4_096
CONVERSATIONS, HISTORY_BYTES, AT_TOKENS = 6, 6_000, 1_200
NAMES = ["Heron", "Birch", "Comet", "Lantern", "Maple", "Otter", "Pepper", "Raven", "Tulip", "Violet", "Willow", "Zinc"]
KINDS = ["The user's facts", "Corrections", "Its own choices", "Tool loops"]
WHOLE, VIEW = "The whole history", "routefit's view"
SYSTEM = {"role": "system", "content": "You are a helpful assistant. Keep your answers short."}
TEMPLATE = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}"
    "{{ range .ToolCalls }}{{ .Function.Name }}({{ .Function.Arguments }}){{ end }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n"
)


def create(ollama):
    folder = ollama.home / "weights"
    snapshot_download(WEIGHTS, allow_patterns=["*.json", "*.txt", "model.safetensors"], local_dir=folder)
    recipe = ollama.home / "Modelfile"
    recipe.write_text(f'FROM {folder}\nPARAMETER stop <|im_end|>\nTEMPLATE """{TEMPLATE}"""\n')
    command = [program("ollama"), "create", ROUTE.model, "-f", recipe, "--quantize", "q4_K_M"]
    subprocess.run(command, env=ollama.environment, check=True, capture_output=True)


def tool_loop(asked, command, output, answer):
    call = {"id": command, "type": "function", "function": {"name": "run", "arguments": json.dumps({"cmd": command})}}
    result = {"role": "tool", "tool_call_id": command, "content": output}
    return [user(asked), assistant("") | {"tool_calls": [call]}, result, assistant(answer)]


def conversation(seed):
    """Its messages, and its questions: each a kind, a text, and the word that a right answer has."""
    pick = Random(seed)
    lead, bucket, first_host, host, package, job = pick.sample(NAMES, 6)
    first_limit, limit, failed, version = pick.sample(range(21, 99), 4)
    statements = [
        [user(f"Uploads are limited to {first_limit} MB."), assistant("Understood.")],
        [user(f"We deploy to {first_host}."), assistant("All right.")],
        [user(f"Our team lead is called {lead}."), assistant("Good to know.")],
        [user(f"The backups go to a bucket named {bucket}."), assistant("Noted.")],
        [user("Think of a name for the new package."), assistant(f"I propose {package}. It is easy to spell.")],
        [user("Name the cleanup job for me."), assistant(f"Let us name the cleanup job {job}. That stands out.")],
        tool_loop(
            "Run the tests.", "pytest", f"{'.' * 200}\n{failed} failed", f"I ran the tests, and {failed} failed."
        ),
        tool_loop("Upgrade the database.", "migrate", "ok", f"I upgraded the database to schema version {version}."),
    ]
    corrections = [
        [user(f"I was wrong about uploads earlier: the limit is really {limit} MB."), assistant("Thanks, updated.")],
        [user(f"One more change: from now on we deploy to {host} instead."), assistant("I will remember that.")],
    ]
    notes = []
    while len(str([statements, corrections, notes])) < HISTORY_BYTES + 1_500:  # With the messages' own syntax
        note = pick.choice([one for one in paragraphs() if 300 < len(one) < 700])
        notes.append([user(f'Read me the note that starts with "{" ".join(note.split()[:4])}".'), assistant(note)])
    earlier, later = [*statements, *notes[3:]], [*corrections, *notes[:2]]
    turns = [*pick.sample(earlier, len(earlier)), *pick.sample(later, len(later)), notes[2]]
    opening = [SYSTEM, user("I look after a photo sharing site, and need some help today."), assistant("Of course.")]
    questions = [
        (KINDS[0], "What is our team lead called?", lead),
        (KINDS[0], "Which bucket do the backups go to?", bucket),
        (KINDS[1], "What is the limit on uploads?", limit),
        (KINDS[1], "Where do we deploy to?", host),
        (KINDS[2], "Which name did you propose for the new package?", package),
        (KINDS[2], "What did you name the cleanup job?", job),
        (KINDS[3], "How many tests failed when you ran them?", failed),
        (KINDS[3], "Which schema version did you upgrade the database to?", version),
    ]
    return [*opening, *(message for turn in turns for message in turn)], questions


def request(messages, max_tokens=24):
    return {"messages": messages, "temperature": 0, "max_tokens": max_tokens}


def says(text, word):
    return str(word).lower() in text.lower()


def rows(send):
    totals = defaultdict(Counter)
    for seed in range(CONVERSATIONS):
        history, questions = conversation(seed)
        chat = Router({ROUTE: send}, compact=CompactionPolicy(at_tokens=AT_TOKENS)).conversation()
        chat.send(request(history[:-1], 1)).unwrap()
        for way in (WHOLE, VIEW):  # In this order, Ollama reuses its cache.
            for kind, question, right in questions:
                sent = request([*history, user(question)])
                if way == WHOLE:
                    response = send(ROUTE, sent)
                else:
                    served = chat.send(sent).unwrap()
                    sent, response = served.request, served.response
                totals[way][kind] += says(response.choices[0].message.content, right)
                totals[way]["shown"] += any(says(message["content"], right) for message in sent["messages"])
                totals[way].update(asked=1, tokens=response.usage.prompt_tokens)
    for way, found in totals.items():
        right = [found[kind] for kind in KINDS]
        mean_tokens = found["tokens"] // found["asked"]
        yield way, *right, f"{sum(right)} of {found['asked']}", found["shown"], f"{mean_tokens:,}"


def main():
    logging.disable()
    with tempfile.TemporaryDirectory() as home, Ollama(Path(home), WINDOW) as ollama:
        create(ollama)

        def send(route, asked):
            """A summary that runs on is stopped, to save time."""
            return to_ollama(route, asked | {"max_tokens": min(asked["max_tokens"], 400)})

        to_ollama = openai_chat(OpenAI(base_url=ollama.url, api_key="unused"))
        header = ["The model is sent", *KINDS, "All", "Answer in the prompt", "Mean prompt tokens"]
        table("Recall with SmolLM2-1.7B", header, rows(send))
