"""Made-up logs with the rows of Claude Code and Codex. A turn is a question, three tool calls and an answer."""

import json
import uuid
from itertools import count

from tests.support.texts import text

TIME, CWD = "2026-01-05T12:00:00.000Z", "/home/someone/shop"
QUESTION, ANSWER, RESULT = text("english", 200), text("english", 800), text("python", 1_500)
COMMAND = {"command": "grep -rn cache src"}
USAGE = {"input_tokens": 4, "cache_creation_input_tokens": 605, "cache_read_input_tokens": 15_163, "output_tokens": 61}


def claude_code():
    ids = (str(uuid.UUID(int=number)) for number in count())
    common = {"isSidechain": False, "userType": "external", "cwd": CWD, "sessionId": next(ids), "timestamp": TIME}
    parent = None

    def row(role, content, **more):
        nonlocal parent
        previous, parent = parent, next(ids)
        reply = {"id": f"msg_{parent}", "type": "message", "model": "claude-sonnet-4-5", "usage": USAGE}
        message = {"role": role, "content": content} | (reply if role == "assistant" else {})
        return {"parentUuid": previous, **common, "type": role, "message": message, "uuid": parent, **more}

    while True:
        yield row("user", QUESTION)
        for call in (next(ids) for _ in range(3)):
            yield row("assistant", [{"type": "tool_use", "id": call, "name": "Bash", "input": COMMAND}])
            result = {"type": "tool_result", "tool_use_id": call, "content": RESULT}
            yield row("user", [result], toolUseResult={"stdout": RESULT})
        yield row("assistant", [{"type": "text", "text": ANSWER}])


def codex():
    def row(kind, **payload):
        return {"timestamp": TIME, "type": kind, "payload": payload}

    yield row("session_meta", id=str(uuid.UUID(int=0)), cwd=CWD, originator="cli")
    while True:
        yield row("turn_context", cwd=CWD, approval_policy="never", model="gpt-5")
        yield row("response_item", type="message", role="user", content=[{"type": "input_text", "text": QUESTION}])
        yield row("event_msg", type="user_message", message=QUESTION)
        for call in ("call_1", "call_2", "call_3"):
            yield row("response_item", type="function_call", name="shell", arguments=json.dumps(COMMAND), call_id=call)
            yield row("response_item", type="function_call_output", call_id=call, output=RESULT)
            yield row("event_msg", type="token_count", info={"total_token_usage": USAGE})
        yield row("response_item", type="message", role="assistant", content=[{"type": "output_text", "text": ANSWER}])
        yield row("event_msg", type="agent_message", message=ANSWER)


def write_log(path, rows, size_bytes):
    with path.open("w") as file:
        while size_bytes > 0:
            size_bytes -= file.write(json.dumps(next(rows), separators=(",", ":")) + "\n")
    return path
