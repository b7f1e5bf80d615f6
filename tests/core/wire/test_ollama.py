"""A Responses or Messages request in the form that takes Ollama's probe (ADR 0029)."""

import pytest

from routefit_core.wire.ollama import as_chat
from tests.core.compaction.chats import messages_round, responses_round
from tests.support.provider import assistant, user
from tests.support.simulation import prompt_of

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


@pytest.mark.parametrize(
    ("key", "system_key", "schema_key", "tool_round"),
    [("messages", "system", "input_schema", messages_round), ("input", "instructions", "parameters", responses_round)],
)
def test_all_that_takes_room_is_in_the_chat_form(key, system_key, schema_key, tool_round):
    tool = {"name": "f", "description": "It reads."}
    said = [user("Q"), *tool_round(["1"], "ARGUMENTS", "RESULT"), assistant("A")]
    chat = as_chat(prompt_of({key: said, system_key: "Be brief.", "tools": [tool | {schema_key: SCHEMA}]}))
    assert chat["tools"] == [{"type": "function", "function": tool | {"parameters": SCHEMA}}]
    system, asked, call, result, answer = chat["messages"]
    assert (system, asked, answer) == ({"role": "system", "content": "Be brief."}, user("Q"), assistant("A"))
    assert (call["role"], "ARGUMENTS" in call["content"]) == ("assistant", True)
    assert result == {"role": "tool", "content": "RESULT"}
