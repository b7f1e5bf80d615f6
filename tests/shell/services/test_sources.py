import asyncio
import json
import os
import sqlite3
import threading
from compression import zstd
from contextlib import closing
from functools import partial

import pytest

from routefit import ReferencePreparer, list_sessions
from routefit.services import sources
from routefit_core import find_mentions
from tests.support.provider import user

UUID = "0199aaaa-bbbb-7ccc-8ddd-eeeeffff0000"
compress = partial(zstd.compress, options={zstd.CompressionParameter.checksum_flag: 1})


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def claude_row(text, cwd="/shop"):
    return {"type": "user", "cwd": cwd, "message": user(text)}


def codex_log(*texts, **meta):
    prompts = [{"type": "response_item", "payload": user(text)} for text in texts]
    return lines({"type": "session_meta", "payload": {"cwd": "/shop", **meta}}, *prompts)


def uuid(number):
    return f"{UUID[:-1]}{number}"


def rollout(day, *numbers):
    """The path of a thread's first file, or with a second number, of one of its pages."""
    return f"2027/01/0{day}/rollout-2027-01-0{day}T09-30-00-{'_'.join(map(uuid, numbers))}.jsonl"


def after(number, content):
    return {"thread_id": uuid(number), "end_byte_offset": len(content)}


def harness_frames(*texts):
    events = [{"type": "user/message", "surfaceOp": "append", "data": user(text)} for text in texts]
    return [compress(lines(row)) for row in ({"type": "session", "version": 3, "createdAt": 1}, *events)]


def write(folder, files):
    """Each file is newer than the one before."""
    for time, (name, content) in enumerate(files.items()):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        os.utime(path, (time, time))


def cite(source, session_id):
    """The snapshot, or why there is none."""
    prepared = ReferencePreparer(source).prepare(None, [session_id])
    return prepared.map(lambda read: json.loads(read.snapshots[0].text)).value_or(None) or str(prepared.failure())


def texts(snapshot):
    return [message["text"] for message in snapshot["conversation"]]


def test_a_folder_source_never_leaves_its_folder(tmp_path):
    folder, log = tmp_path / "sessions", lines(claude_row("hello"))
    write(folder, dict.fromkeys(("a.json", "b.v2.jsonl", "c.json", "c.jsonl", "ann/own.jsonl"), lines(user("hello"))))
    write(tmp_path, {"secret.jsonl": log, "outside/deep.jsonl": log, "sessions/bad.json": b"[{"})
    write(tmp_path, {"index": lines({"id": "a", "thread_name": "Secret"})})
    for link, target in (
        ("link.jsonl", "secret.jsonl"),
        ("ann/nested.jsonl", "secret.jsonl"),
        ("door", "outside"),
        ("session_index.jsonl", "index"),
        ("loop.json", "sessions/loop.json"),
    ):
        (folder / link).symlink_to(tmp_path / target)
    assert [texts(cite(str(folder), name)) for name in ("a", "b.v2")] == [["hello"]] * 2
    outside = ("../secret", "..\\secret", str(tmp_path / "secret"), "link", "nested", "deep", "door/deep", "loop")
    for name in (*outside, "a\0", "x" * 999, "missing"):
        assert "there is no session" in cite(folder, name)
    assert {(one.id, one.title) for one in list_sessions(folder).unwrap()} == {
        (name, "hello") for name in ("a", "b.v2", "c")
    }
    assert "only the logs of" in cite(folder, "own")
    assert "in both 'c.json' and 'c.jsonl'" in cite(folder, "c")
    assert "not valid JSON" in cite(folder, "bad")
    assert "does not exist" in cite(tmp_path / "typo", "a")


def test_each_tool_s_own_folder_is_served_by_id(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    files = {
        "projects/-shop/claude.jsonl": lines(claude_row("one")),
        "projects/-shop/claude/subagents/agent-1.jsonl": lines(claude_row("task") | {"isSidechain": True}),
        f"sessions/2027/01/02/rollout-2027-01-02T09-30-00-{UUID}.jsonl.zst": compress(codex_log("two")),
        "session_index.jsonl": lines({"id": UUID, "thread_name": "Old"}, {"id": UUID, "thread_name": "Named"}),
        "--shop--/a~002Fb/session.v10.jsonl.zstd": b"".join(harness_frames("three")),
        "--shop--/a~002Fb/session.v9.jsonl.zstd": b"".join(harness_frames("older")),
        "settings.json": b'{"theme": "dark"}',
    }
    write(tmp_path / "tool", files)
    listed = list_sessions("~/tool").unwrap()
    assert [(one.id, one.title) for one in listed] == [("a/b", "three"), (UUID, "Named"), ("claude", "one")]
    cited = [cite("~/tool", find_mentions(one.mention)[0].session_id) for one in listed]
    assert (list(map(texts, cited)), cited[1]["label"]) == ([["three"], ["two"], ["one"]], "Named")
    assert texts(cite("~/tool", "agent-1")) == ["task"]


def test_a_listing_puts_this_workspace_first_and_reads_the_ends_first(tmp_path):
    middle = lines({"type": "progress"}) * 5_000 + b"not JSON\n" * 50_000
    title = {"type": "custom-title", "customTitle": "Tax\x1b[2J\nQuotes"}
    files = {
        "p/here.jsonl": lines(claude_row("<ide_selection>x</ide_selection>"), claude_row("word " * 99)),
        "p/old.jsonl": lines(claude_row("Q", "/blog")) + middle + lines(title),
        "p/image.jsonl": lines(claude_row("x" * 99_999, "/blog"), claude_row("Later", "/blog")),
        "large.json": json.dumps([user("x" * 99_999)], indent=1).encode(),
    }
    write(tmp_path, files)
    assert [(one.id, one.title, one.modified_at) for one in list_sessions(tmp_path, cwd="/shop").unwrap()] == [
        ("here", "word " * 15 + "wo...", 0),
        ("large", "x" * 77 + "...", 3),
        ("image", "x" * 77 + "...", 2),
        ("old", "Tax [2J Quotes", 1),
    ]
    assert [one.id for one in list_sessions(tmp_path, "QUOTES blog").unwrap()] == ["old"]
    assert "does not exist" in str(list_sessions(tmp_path / "typo").failure())


def test_codex_s_undos_and_forks_are_followed_across_files(tmp_path):
    first = codex_log("task")
    page = codex_log("second", history_base=after(1, first))
    undone = lines({"type": "response_item", "payload": user("undone")})
    files = {
        rollout(1, 1) + ".zst": compress(first + undone),
        rollout(2, 1, 7): page + undone,
        rollout(3, 1, 5): codex_log("third", history_base=after(7, page)),
        rollout(4, 2): codex_log("forked", history_base=after(7, page), cwd="/fork"),
    }
    write(tmp_path, files)
    assert texts(cite(tmp_path, uuid(1))) == ["task", "second", "third"]
    assert texts(cite(tmp_path, uuid(2))) == ["task", "second", "forked"]
    assert "there is no session" in cite(tmp_path, uuid(7))
    listed = [(one.id, one.title, one.cwd) for one in list_sessions(tmp_path).unwrap()]
    assert listed == [(uuid(2), "task", "/fork"), (uuid(1), "task", "/shop")]


def test_a_codex_history_that_is_outside_circular_changed_or_too_large_is_refused(tmp_path, monkeypatch):
    first, folder = codex_log("task"), tmp_path / "codex"
    circle = codex_log(history_base=after(3, codex_log(history_base=after(3, b"x" * 100))))
    files = {
        rollout(1, 1): first,
        rollout(1, 2): codex_log(history_base=after(9, first)),
        rollout(1, 3): circle,
        rollout(1, 4): codex_log(history_base=after(3, circle)),
        rollout(1, 5): codex_log(history_base=after(1, first * 2)),
        rollout(1, 6): codex_log(history_base=after(1, first)),
    }
    write(folder, files)
    write(tmp_path, {"outside": first})
    (folder / rollout(1, 9)).symlink_to(tmp_path / "outside")
    assert all("out of reach" in cite(folder, uuid(number)) for number in (2, 3, 4))
    assert "cut short or changed" in cite(folder, uuid(5))
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", len(first))
    assert "larger than the limit" in cite(folder, uuid(6))


def test_subagents_are_not_listed_but_can_be_cited(tmp_path):
    files = {
        rollout(1, 1): codex_log("task", source={"subagent": "review"}),
        "agent-1.jsonl": lines(claude_row("task") | {"isSidechain": True}),
        "p/child/session.jsonl": lines({"type": "session", "version": 3, "createdAt": 1, "origin": "subagent"}),
    }
    write(tmp_path, files)
    assert list_sessions(tmp_path).unwrap() == ()
    assert [texts(cite(tmp_path, name)) for name in (uuid(1), "agent-1")] == [["task"]] * 2


def test_a_title_is_the_first_real_prompt_wherever_it_is(tmp_path):
    padding = lines({"type": "progress", "data": "x" * 99_999})
    write(tmp_path, {"a.jsonl": lines(claude_row("/init")) + padding + lines(claude_row("Fix it")) + padding})
    assert [one.title for one in list_sessions(tmp_path).unwrap()] == ["Fix it"]


def test_a_folder_with_only_another_tool_s_files_names_the_tool(tmp_path):
    write(tmp_path, {"p/chats/a.json": lines({"sessionId": "s", "projectHash": "p", "messages": []})})
    assert "Gemini CLI" in str(list_sessions(tmp_path).failure())
    write(tmp_path, {"b.jsonl": lines(user("hello"))})
    assert list_sessions(tmp_path, "no match").unwrap() == ()


def test_a_torn_frame_is_left_out_and_a_damaged_one_is_named(tmp_path):
    whole = b"".join(harness_frames("one", "two"))
    write(tmp_path, {"torn.jsonl.zstd": whole[:-20], "damaged.jsonl.zstd": whole[:-1] + bytes([whole[-1] ^ 1])})
    assert texts(cite(tmp_path, "torn")) == ["one"]
    assert "the compressed data is damaged" in cite(tmp_path, "damaged")


def test_a_database_is_refused_with_its_tool_s_name(tmp_path):
    with closing(sqlite3.connect(tmp_path / "a.json")) as database:
        database.execute("CREATE TABLE agent_messages (message_data TEXT)")
    assert "a SQLite database of the OpenAI Agents SDK" in cite(tmp_path, "a")


@pytest.mark.parametrize("kind", ["mapping", "function", "async function"])
def test_a_session_is_projected_off_the_event_loop(kind):
    threads = set()

    class Watched(list):
        def __iter__(self):
            threads.add(threading.current_thread())
            return super().__iter__()

    async def fetch(_):
        return stored

    stored = Watched([user("hello")])
    source = {"mapping": {"a": stored}, "function": lambda _: stored, "async function": fetch}[kind]
    asyncio.run(ReferencePreparer(source).aprepare(None, ["a"])).unwrap()
    assert threads
    assert threading.current_thread() not in threads
