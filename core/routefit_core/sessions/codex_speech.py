"""Tell the user's words from the text that Codex wraps them in, or writes in their name. See ADR 0006."""

import html
import re

from routefit_core.sessions.session import Message, spoken
from routefit_core.wire.shapes import dig, entries, fields, parse_json, text_of

_INJECTED = re.compile(
    r"\s*+(?:<(environment_context|\w*instructions|skill|user_shell_command|user_action|turn_aborted|hook_prompt"
    r"|subagent_notification|recommended_plugins|goal_context|heartbeat|codex_\w+|realtime_\w+)[\s>].*</\1>\s*+\Z"
    r"|# AGENTS\.md instructions(?: for |\n)|</?image(?: [^>]*)?>\Z"
    r"|Warning: (?:apply_patch was requested via|The maximum number of unified exec processes))",
    re.DOTALL | re.IGNORECASE,
)
_EDITOR_CONTEXT = re.compile(
    r"\A\s*# (?:Context from my IDE setup|Files mentioned by the user):.*?\n## My request(?: for Codex)?:\s*", re.DOTALL
)
_GOAL = re.compile(r'\s*+<codex_internal_context source="user_goal">\s*+User set the goal: (".*")')
_DELEGATION = re.compile(r"\s*+<codex_delegation>(?>.*?<input>)(.*)</input>", re.DOTALL)
_REPLY = re.compile(r"\s*+<(send_user_message_question_reply)>(.*)</\1>", re.DOTALL)
# A tag that is set in backticks is only talked about.
_MEMORY_CITATION = re.compile(r"(?<!`)<oai-mem-citation>.*?(?:</oai-mem-citation>|\Z)", re.DOTALL)
_NOTE_PREFIX = "user_note: "


def typed_in(text: str) -> str | None:
    """The user's words in one part of their message. `None` means that all of it is Codex's."""
    if task := delegated_task(text):
        return task
    if reply := _REPLY.match(text):
        answers = _parsed(reply[2])
        return "\n".join(text_of(dig(one, "answer")) for one in entries(answers) or [answers]).strip() or reply[2]
    return None if _INJECTED.match(text) else _EDITOR_CONTEXT.sub("", text)


def delegated_task(text: str) -> str:
    found = _DELEGATION.match(text)
    return html.unescape(found[1]).strip() if found else ""


def goal_in(text: str) -> str:
    found = _GOAL.match(text)
    return text_of(_parsed(found[1])) if found else ""


def without_memory_citations(answer: str) -> str:
    plain = _MEMORY_CITATION.sub("", answer) if "<oai-mem-citation>" in answer else answer
    return answer if plain == answer else plain.rstrip()


def questions_and_answers(arguments: object, output: object) -> list[Message]:
    """A call of `request_user_input` as a dialogue. A question that got no answer is left out."""
    answers = fields(dig(_parsed(output), "answers"))
    said = []
    for question in map(fields, entries(dig(_parsed(arguments), "questions"))):
        chosen = entries(dig(answers.get(text_of(question.get("id"))), "answers"))
        if answer := spoken("user", [text_of(one).removeprefix(_NOTE_PREFIX) for one in chosen]):
            said += [*spoken("assistant", [text_of(question.get("question"))]), *answer]
    return said


def _parsed(value: object) -> object:
    return parse_json(value.encode(errors="replace")).value_or(None) if isinstance(value, str) else value
