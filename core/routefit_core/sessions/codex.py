"""Codex's rollouts. The conversation is all that was said and not undone, with each summary in its place."""

import re
from collections.abc import Iterable

from returns.result import Failure, Result, Success, safe

from routefit_core.errors import BadInput, as_number, quoted
from routefit_core.sessions import codex_speech
from routefit_core.sessions.session import BadItem, Message, Session, expect_no_message, role_of, spoken, texts_in
from routefit_core.wire.messages import result_texts
from routefit_core.wire.shapes import Record, dig, entries, fields, json_values, text_of

CODEX_INDEX = "session_index.jsonl"
TITLE_MARK = b'"thread_name_updated"'
_ROW_TYPES = ("session_meta", "turn_context", "response_item", "event_msg", "compacted")
_EVENT_ROLES = {"user_message": "user", "agent_message": "assistant"}
_ITEM_ROLES = {"usermessage": "user", "agentmessage": "assistant"}
_SUMMARY_OPENING = "Another language model started to solve this problem"
_OUT_OF_REACH = "its history_base, which is out of reach; cite it by id from a folder that holds both, such as ~/.codex"
_DELEGATING_TOOLS = ("create_thread", "send_message_to_thread")
_CWD = re.compile(r"<environment_context>\s*+(?:<cwd>|Current working directory: )([^<\n]+)")


class _History:
    """The messages so far, and where each of the user's turns starts."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.has_speech = False
        self._turn_starts: list[int] = []
        self._goal = ""
        self._goal_calls: set[str] = set()  # The model's calls of `create_goal` that have no output yet
        self._questions: dict[str, object] = {}  # The arguments of each open `request_user_input`, by its call's id

    def add(self, speaker: object, content: object) -> None:
        role = role_of(speaker)
        if role == "assistant":
            self.messages += spoken("assistant", map(codex_speech.without_memory_citations, texts_in(content)))
            self.has_speech = True
        elif role == "user":
            self._add_in_the_user_s_role(content)

    def _add_in_the_user_s_role(self, content: object) -> None:
        texts = texts_in(content)
        for goal in filter(None, map(codex_speech.goal_in, texts)):
            self.set_goal(goal)
            self.has_speech = True
        typed = [words for words in map(codex_speech.typed_in, texts) if words is not None]
        has_an_image = len(entries(content)) > len(texts)
        if texts and not (typed or has_an_image):
            return
        is_summary = any(text.startswith(_SUMMARY_OPENING) for text in typed)
        if not is_summary:
            self._turn_starts.append(len(self.messages))
        self.messages += spoken("user", typed, checkpoint=is_summary)
        self.has_speech = True

    def set_goal(self, goal: str) -> None:
        """Codex repeats a goal in a message and at each change of its status. The model can also set one itself."""
        if goal and goal != self._goal and not self._goal_calls:
            self.messages += spoken("user", [f"/goal {goal}"])
        self._goal = goal

    def add_tool_item(self, item: Record) -> None:
        """The user also speaks in the results of a few of Codex's own tools."""
        call_id = text_of(item.get("call_id"))
        if item.get("type") == "function_call":
            if item.get("name") == "create_goal":
                self._goal_calls.add(call_id)
            elif item.get("name") == "request_user_input":
                self._questions[call_id] = item.get("arguments")
        elif item.get("type") == "function_call_output":
            self._goal_calls.discard(call_id)
            output = "".join(result_texts(item))
            if call_id in self._questions:
                self.messages += codex_speech.questions_and_answers(self._questions.pop(call_id), output)
            elif item.get("name") in _DELEGATING_TOOLS and (task := codex_speech.delegated_task(output)):
                self.add("user", task)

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
            if any(one.text == f"/goal {self._goal}" for one in self.messages[start:]):
                self._goal = ""
            del self.messages[start:], self._turn_starts[-turns:]


def recognises(row: Record) -> bool:
    is_early_header = "type" not in row and "role" not in row and row.keys() >= {"id", "timestamp", "instructions"}
    return is_early_header or row.get("record_type") == "state" or (row.get("type") in _ROW_TYPES and "payload" in row)


def read(session_id: str, rows: Iterable[Record]) -> Session:
    """Read what the model was sent. Events repeat that for display, so they count only in a log with nothing else."""
    log = _Log()
    number = 0
    for number, row in enumerate(rows, 1):
        if number == 1 and (base := base_of(row)):
            raise BadInput(f"this Codex rollout continues {quoted(base.get('thread_id'))}, {_OUT_OF_REACH}")
        log.take(row)
    history = log.sent if log.sent.has_speech else log.shown
    return Session(
        session_id, history.messages, label=log.title or None, cwd=log.cwd or None, captured_through=number - 1
    )


class _Log:
    """What the rows so far have given: the history that the model was `sent`, and the one that the user was `shown`."""

    def __init__(self) -> None:
        self.sent = _History()
        self.shown = _History()
        self.title = ""
        self.cwd = ""

    def take(self, row: Record) -> None:
        kind = row.get("type")
        payload = fields(row.get("payload", row))  # Early rows have no envelope.
        if kind in ("session_meta", "turn_context"):
            if base_of(row) or not self.cwd:  # A fork can work elsewhere.
                self.cwd = text_of(payload.get("cwd"))
        elif kind in ("response_item", "message", None) and _is_message(payload):
            self.sent.add(payload.get("role"), payload.get("content"))
            self.cwd = self.cwd or _cwd_in(payload.get("content"))
        elif kind == "compacted":
            self.sent.compact(payload)
            self.shown.compact(payload)
        elif kind == "event_msg":
            self._take_event(row, payload)
        else:
            expect_no_message(row)
            self.sent.add_tool_item(payload)

    def _take_event(self, row: Record, event: Record) -> None:
        kind = text_of(event.get("type"))
        if kind == "thread_rolled_back":
            self.sent.roll_back(event.get("num_turns"))
            self.shown.roll_back(event.get("num_turns"))
        elif kind == "thread_goal_updated":
            self.sent.set_goal(text_of(dig(event, "goal", "objective")))
            self.shown.set_goal(text_of(dig(event, "goal", "objective")))
        elif kind == "thread_name_updated":
            self.title = text_of(event.get("thread_name"))
        elif kind in _EVENT_ROLES:
            self.shown.add(_EVENT_ROLES[kind], event.get("message"))
        elif kind == "item_completed":
            item = fields(event.get("item"))
            if role := _ITEM_ROLES.get(text_of(item.get("type")).lower()):
                self.shown.add(role, item.get("content", item.get("text")))
        else:
            expect_no_message(row)


def _cwd_in(content: object) -> str:
    return next((found[1] for found in map(_CWD.match, texts_in(content)) if found), "")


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
