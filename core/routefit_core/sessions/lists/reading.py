"""Read a list of messages. Each is recognised by itself, because a history can mix a framework's and an API's."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeGuard

from routefit_core.errors import BadInput
from routefit_core.sessions.lists import api, langchain, pydantic_ai
from routefit_core.sessions.lists.holders import as_holder, held_items
from routefit_core.sessions.session import Message, Session
from routefit_core.sessions.speech import Row, at_item, spoken
from routefit_core.wire.shapes import text_of


def read(session_id: str, items: Iterable[object], holder: Row) -> Session:
    messages: list[Message] = []
    previous: Row = {}
    number = silent_items = 0
    for number, item in enumerate(items, 1):
        try:
            if (
                type(item) is dict
                and len(item) == 2
                and (role := item.get("role")) in ("user", "assistant")
                and type(text := item.get("content")) is str
            ):
                messages += spoken(role, (text,))  # Most messages are this plain, and a file can hold a million.
            elif _holds_no_text(item):
                silent_items += 1
            elif _is_run(item):
                _add_run(messages, item)
            else:
                previous = _add_item(messages, item, previous)
        except BadInput as error:
            raise at_item(number, error) from None
    if number and silent_items == number:
        raise BadInput("no message was found; expected a list of messages, or an object that holds one as 'messages'")
    label = text_of(holder.get("label") or holder.get("title")) or None
    return Session(session_id, messages, label, text_of(holder.get("cwd")) or None, number - 1 if number else None)


def _holds_no_text(item: object) -> bool:
    """An event such as `{"type": "ended", "at": 5}` can be passed over, whatever it means."""
    return type(item) is dict and all(
        name != "role" and (name == "type" or isinstance(value, int | float | None)) for name, value in item.items()
    )


def _is_run(item: object) -> TypeGuard[Sequence[object]]:
    return isinstance(item, list) and not (item and isinstance(item[0], str))


def _add_run(messages: list[Message], items: Sequence[object]) -> None:
    """A host that saves each run on a line saves either its new messages, or all the messages so far."""
    run: list[Message] = []
    previous: Row = {}
    for item in items:
        previous = _add_item(run, item, previous)
    repeats_history = len(run) > len(messages) and run[: len(messages)] == messages
    if repeats_history or (run and run[0].checkpoint):
        messages.clear()
    messages += run


def _add_item(messages: list[Message], item: object, previous: Row) -> Row:
    if isinstance(item, tuple | list) and len(item) == 2:  # LangChain's (role, text)
        item = {"role": item[0], "content": item[1]}
    record = as_holder(item)
    if not record and not isinstance(item, Mapping):
        raise BadInput(f"is {type(item).__name__}, not a message")
    if pydantic_ai.recognises(record):
        pydantic_ai.add_item(messages, record, previous)
    elif langchain.recognises(record):
        langchain.add_item(messages, record)
    elif "type" not in record and held_items(record) is not None:
        raise BadInput("is a whole conversation, and a session holds only one; save each by itself")
    else:
        api.add_item(messages, record)
    return record
