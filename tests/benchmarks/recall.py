"""Can a real model still give a codename that it was told early on, once the conversation has been summarised?"""

import logging
import subprocess
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from random import Random

from huggingface_hub import snapshot_download
from openai import OpenAI

from routefit import Router, openai_chat
from routefit_core import Route
from tests.benchmarks.stdlib import paragraphs
from tests.benchmarks.timing import table
from tests.support.llama import Ollama, program
from tests.support.provider import assistant, user

WEIGHTS, ROUTE, WINDOW = "HuggingFaceTB/SmolLM2-135M-Instruct", Route("ollama", "smollm2"), 2_048
CODENAMES = ["Marigold", "Tungsten", "Albatross", "Juniper", "Obsidian"]
HISTORY_BYTES = 5_600  # It still fits, but a summary is due.
SYSTEM = {"role": "system", "content": "You are a helpful assistant."}
QUESTION = user("What is the codename of our project?")
LEAD = assistant("The codename of our project is")
# ChatML. A last message of the assistant's is left open, for the model to finish.
TEMPLATE = (
    "{{ range $at, $_ := .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}"
    "{{ if gt (len (slice $.Messages $at)) 1 }}<|im_end|>\n"
    '{{ else if ne .Role "assistant" }}<|im_end|>\n<|im_start|>assistant\n{{ end }}{{ end }}'
)


def create(ollama):
    folder = ollama.home / "weights"
    snapshot_download(WEIGHTS, allow_patterns=["*.json", "model.safetensors"], local_dir=folder)
    (recipe := ollama.home / "Modelfile").write_text(
        f'FROM {folder}\nPARAMETER num_thread 1\nPARAMETER stop <|im_end|>\nTEMPLATE """{TEMPLATE}"""\n'
    )
    command = [program("ollama"), "create", ROUTE.model, "-f", recipe, "--quantize", "q8_0"]
    subprocess.run(command, env=ollama.environment, check=True, capture_output=True)


def history(codename):
    """The codename is in the user's second message, since a view always keeps the first."""
    pick = Random(codename)
    messages = [SYSTEM, user("I am writing a course on Python. Help me to collect notes."), assistant("Gladly.")]
    messages += [user(f"The codename of our project is {codename}."), assistant("Noted.")]
    while sum(len(message["content"]) for message in messages) < HISTORY_BYTES:
        note = pick.choice(paragraphs())
        messages += [user(f'Give me the note that starts with "{" ".join(note.split()[:6])}".'), assistant(note)]
    return [*messages, user("Thank you.")]


def request(messages):
    return {"messages": messages, "temperature": 0, "max_tokens": 20}


def prompts(send, codename):
    """Each way of asking, in an order that lets Ollama reuse its cache."""
    chat = Router({ROUTE: send}, compact=True).conversation()
    chat.send(request(messages := history(codename))).unwrap()
    yield "The whole history", (messages := [*messages, assistant("You are welcome."), QUESTION])
    served = chat.send(request(messages)).unwrap()
    if not (served.compaction and served.compaction.messages):
        yield "What routefit sends when it has no summary", served.request["messages"]
        return
    yield "routefit's view", served.request["messages"]
    summary = served.compaction.calls[-1].response.choices[0].message.content
    yield "The summary alone", [SYSTEM, user(f"A summary of our conversation so far:\n{summary}"), *messages[-2:]]


def rows(send):
    totals = defaultdict(Counter)
    for codename in CODENAMES:
        for way, messages in prompts(send, codename):
            free, led = (send(ROUTE, request(one)) for one in (messages, [*messages, LEAD]))
            texts = {
                "held": str(messages),
                "free": free.choices[0].message.content,
                "led": led.choices[0].message.content,
            }
            totals[way].update({key: int(codename.lower() in text.lower()) for key, text in texts.items()})
            totals[way].update(trials=1, tokens=free.usage.prompt_tokens)
    for way, found in totals.items():
        yield way, *(found[key] for key in ("trials", "held", "free", "led")), f"{found['tokens'] // found['trials']:,}"


def main():
    logging.disable()
    with tempfile.TemporaryDirectory() as home, Ollama(Path(home), WINDOW) as ollama:
        create(ollama)
        header = ["The model is sent", "Trials", "In the prompt", "Right", "Right with a lead", "Mean prompt tokens"]
        table("Recall with SmolLM2-135M", header, rows(openai_chat(OpenAI(base_url=ollama.url, api_key="unused"))))
