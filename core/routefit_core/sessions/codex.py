"""Codex's rollouts. The conversation is all that was said and not undone, with each summary in its place."""

import re
from collections.abc import Iterable

from returns.result import Failure, Result, Success, safe

from routefit_core.errors import BadInput, as_number, quoted
from routefit_core.sessions.session import BadItem, Message, Session, expect_no_message, role_of, spoken, texts_in
from routefit_core.wire.shapes import Record, dig, entries, fields, json_values, text_of

CODEX_INDEX = "session_index.jsonl"
TITLE_MARK = b'"thread_name_updated"'
_ROW_TYPES = ("session_meta", "turn_context", "response_item", "event_msg", "compacted")
_EVENT_ROLES = {"user_message": "user", "agent_message": "assistant"}
_ITEM_ROLES = {"usermessage": "user", "agentmessage": "assistant"}
_SUMMARY_OPENING = "Another language model started to solve this problem"
_OUT_OF_REACH = "its history_base, which is out of reach; cite it by id from a folder that holds both, such as ~/.codex"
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
_CWD = re.compile(r"<environment_context>\s*+(?:<cwd>|Current working directory: )([^<\n]+)")


class _History:
    """The messages so far, and where each of the user's turns starts."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.has_speech = False
        self._turn_starts: list[int] = []

    def add(self, speaker: object, content: object) -> None:
        if (role := role_of(speaker)) is None:
            return
        texts = texts_in(content)
        if role == "assistant":
            self.messages += spoken("assistant", texts)
        else:
            typed = [_EDITOR_CONTEXT.sub("", text) for text in texts if not _INJECTED.match(text)]
            if not typed and texts and len(texts) >= len(entries(content)):  # Not even an image is the user's.
                return
            is_summary = any(text.startswith(_SUMMARY_OPENING) for text in typed)
            if not is_summary:
                self._turn_starts.append(len(self.messages))
            self.messages += spoken("user", typed, checkpoint=is_summary)
        self.has_speech = True

    def compact(self, compaction: Record) -> None:
        """The replacement history repeats earlier messages. Only its summary is new, and that may not be readable."""
        kept = [item for item in map(fields, entries(compaction.get("replacement_history"))) if _is_message(item)]
        texts = [text for item in kept for text in texts_in(item.get("content")) if text.startswith(_SUMMARY_OPENING)]
        summary = text_of(compaction.get("message")) or "".join(texts[-1:])
        if self.messages and summary.partition("\n")[2] == self.messages[-1].text:
            self.messages.pop()  # The model's summary is first logged as a reply.
        self.messages += spoken("user", [summary], checkpoint=True)

    def roll_back(self, turns: object) -> None:
        turns = as_number(turns)
        if type(turns) is not int or turns < 0:
            raise BadItem("rolls back an unknown number of turns")
        if turns and self._turn_starts:
            start = self._turn_starts[-turns:][0]
            del self.messages[start:], self._turn_starts[-turns:]


def recognises(row: Record) -> bool:
    is_early_header = "type" not in row and "role" not in row and row.keys() >= {"id", "timestamp", "instructions"}
    return is_early_header or row.get("record_type") == "state" or (row.get("type") in _ROW_TYPES and "payload" in row)


def read(session_id: str, rows: Iterable[Record]) -> Session:
    """Read what the model was sent. Events repeat that for display, so they count only in a log with nothing else."""
    sent, shown = _History(), _History()
    title, cwd, number = "", "", 0
    for number, row in enumerate(rows, 1):
        if number == 1 and (base := base_of(row)):
            raise BadInput(f"this Codex rollout continues {quoted(base.get('thread_id'))}, {_OUT_OF_REACH}")
        kind, payload = row.get("type"), fields(row.get("payload", row))  # Early rows have no envelope.
        event = text_of(payload.get("type")) if kind == "event_msg" else ""
        if kind in ("session_meta", "turn_context"):
            cwd = text_of(payload.get("cwd")) if base_of(row) or not cwd else cwd  # A fork can work elsewhere.
        elif kind in ("response_item", "message", None) and _is_message(payload):
            sent.add(payload.get("role"), payload.get("content"))
            cwd = cwd or next((found[1] for found in map(_CWD.match, texts_in(payload.get("content"))) if found), "")
        elif kind == "compacted":
            sent.compact(payload)
            shown.compact(payload)
        elif event == "thread_rolled_back":
            sent.roll_back(payload.get("num_turns"))
            shown.roll_back(payload.get("num_turns"))
        elif event == "thread_name_updated":
            title = text_of(payload.get("thread_name"))
        elif event in _EVENT_ROLES:
            shown.add(_EVENT_ROLES[event], payload.get("message"))
        elif event == "item_completed":
            item = fields(payload.get("item"))
            if role := _ITEM_ROLES.get(text_of(item.get("type")).lower()):
                shown.add(role, item.get("content", item.get("text")))
        else:
            expect_no_message(row)
    return Session(session_id, (sent if sent.has_speech else shown).messages, title or None, cwd or None, number - 1)


def base_of(first_row: Record) -> Record:
    """An undo or a fork starts a new file, whose first row says which file it continues. It is empty for any other."""
    return fields(dig(first_row, "payload", "history_base"))


def inherited(base: Record, content: bytes) -> Result[bytes, BadInput]:
    """The rows of the earlier file that count. Those after them were undone, or came after the fork."""
    end = base.get("end_byte_offset")
    if type(end) is not int or end < 0 or (end and content[end - 1 : end] != b"\n"):
        return Failure(BadInput("a later Codex rollout continues this one, but it was cut short or changed"))
    return Success(content[:end])


@safe((BadInput,))
def titles_in_index(data: bytes) -> dict[str, str]:
    """The names in `session_index.jsonl`, by session id. The last one wins."""
    return {text_of(dig(row, "id")): text_of(dig(row, "thread_name")) for row in json_values(data, is_log=True)}


def _is_message(item: Record) -> bool:
    return item.get("type") == "message" or ("type" not in item and "role" in item)
