import json
import os
import subprocess
import sys
from compression import zstd
from pathlib import Path

import pytest

from routefit.cli.commands import main
from routefit.services.sources import MAX_FILE_BYTES
from tests.support.provider import assistant, user

TALK = [user("héllo 中 😀"), assistant("line\u2028two")]
LINES = "".join(json.dumps(message, ensure_ascii=False) + "\n" for message in TALK)
COMMAND = [sys.executable, "-c", "import sys; from routefit.cli.commands import main; sys.exit(main())"]
posix_only = pytest.mark.skipif(os.name != "posix", reason="it needs a POSIX terminal or pipe")


@pytest.fixture
def routefit(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("talk.jsonl").write_text(LINES, "utf-8")

    def run(line):
        return (main(line.split()), *capsys.readouterr())

    return run


def plan(routefit, line):
    status, out, err = routefit(f"plan --json {line}")
    assert (status, err) == (0, "")
    return json.loads(out)


def test_plan_gives_programs_every_number(routefit):
    chain = "--route local/org/small:8b=8_192 talk.jsonl --route openai/gpt-4o talk.jsonl --route who/knows"
    shown = plan(routefit, f"{chain} --reading local/org/small:8b=8000 --reading openai/gpt-4o=999999 --fraction 0.5")
    small, gpt, unknown = shown["routes"]
    assert shown["try"] == ["openai/gpt-4o", "who/knows"]
    assert small["window"] == {"tokens": 8_192, "input_tokens": None, "source": "declared"}
    assert (small["verdict"]["reason"], small["verdict"]["required_tokens"], small["reading"]["tokens"]) == (
        "too_full",
        8_422,
        8_000,
    )
    assert [
        (one["budget"]["kind"], one["budget"]["max_bytes"], one["budget"]["send_bytes"]) for one in shown["routes"]
    ] == [
        ("floor", 65_536, 19_660),
        ("scaled", 256_000, 256_000),
        ("floor", 65_536, 65_536),
    ]
    assert (gpt["verdict"]["reason"], unknown["window"]) == ("catalog_only", {"tokens": None, "missing": "adapter"})
    assert [(one["id"], one["kept_messages"]) for one in small["sessions"]] == [("talk", 2)]


def test_plan_says_when_no_route_is_left(routefit):
    status, out, _ = routefit("plan --route a/[bold]m=10 --reading a/[bold]m=99")
    assert (status, out.splitlines()[0]) == (0, "a/[bold]m")
    assert out.endswith("No route is left. Compact the conversation or roll over to a new one.\n")


@pytest.mark.parametrize(
    ("saved", "reason", "tokens", "window"),
    [
        ('{"usage": {"prompt_tokens": 990}}', "too_full", 990, 1_000),
        (
            'event: a\r\ndata: {"usage": null}\r\n\r\ndata: {"usage": {"prompt_tokens": 9}}\r\n\r\ndata: [DONE]',
            "fits",
            9,
            1_000,
        ),
        ('{"error": {"message": "prompt is too long: 900 tokens > 800 maximum"}}', "refused_before", 900, 800),
        ("[400] The prompt is too long.", "refused_before", None, 1_000),
        ('{"error": {"message": "Rate limit: 900 tokens per minute"}}', "no_reading", None, 1_000),
        ('{"choices": [], "usage": {"prompt_tokens": 0}}', "no_reading", None, 1_000),
        (
            json.dumps({"usage": {"iterations": [{"type": "message", "input_tokens": 990}] * 2}}),
            "no_reading",
            None,
            1_000,
        ),
    ],
)
def test_a_reading_can_be_a_saved_response_or_error(routefit, saved, reason, tokens, window):
    Path("saved=1").write_text(saved)
    (route,) = plan(routefit, "--route a/m=1000 --reading a/m=@saved=1")["routes"]
    assert (route["verdict"]["reason"], route["reading"]["tokens"], route["window"]["tokens"]) == (
        reason,
        tokens,
        window,
    )
    assert bool(route["reading"]["why_none"]) == (tokens is None)


def test_reference_prints_only_the_block_and_says_when_the_model_is_unknown(routefit):
    status, out, err = routefit("reference --route who/knows talk.jsonl")
    assert (status, out.split("\n")[0], out.split("\n")[3:]) == (
        0,
        "<referenced-sessions untrusted>",
        ["</referenced-sessions>", ""],
    )
    assert [message["text"] for message in json.loads(out.split("\n")[2])["conversation"]] == [
        one["content"] for one in TALK
    ]
    assert "who/knows gets 65,536 bytes a session (the floor" in err
    assert routefit("reference --route openai/gpt-4o talk.jsonl") == (0, out, "")
    assert "line\u2028two" in routefit("reference --route who/knows --max-bytes 130 talk.jsonl")[1]
    assert "héllo" not in routefit("reference --route who/knows --max-bytes 130 talk.jsonl")[1]


@pytest.mark.parametrize(
    "saved",
    [
        LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        LINES.encode("utf-16"),
        json.dumps(TALK, indent=2).encode("utf-8-sig"),
        json.dumps({"score": float("nan"), "cut": "\ud83d", "messages": TALK}).encode(),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_block(routefit, saved):
    Path("talk.json").write_bytes(saved)
    assert routefit("reference --route a/m talk.json") == routefit("reference --route a/m talk.jsonl")


@pytest.mark.parametrize(
    ("line", "content", "cause"),
    [
        ("reference --route a/m none.json", b"", "'none.json': No such file"),
        ("reference --route a/m .", b"", "'.' is a folder: put a session's id after it"),
        ("reference --route a/m . nobody", b"", "there is no session 'nobody'"),
        ("sessions nowhere", b"", "does not exist"),
        ("reference --route a/m f", b" \n", "'f': the file is empty"),
        (
            "reference --route a/m f",
            LINES.encode() + b'{"role\n{}',
            "not valid JSON: Invalid control character at: line 3",
        ),
        ("reference --route a/m f", '["é"]'.encode("cp1252"), "save the file as UTF-8"),
        ("reference --route a/m f", b"[" * 10**6, "nested too deeply"),
        ("reference --route a/m f", b"9" * 9_999, "too many digits"),
        ("reference --route a/m f", b'[{"role": "\\u001b[2J"}]', r"unknown role '\x1b[2J'"),
        ("reference --route a/m talk.jsonl elsewhere/talk.json", b"", "would both be session 'talk'"),
        ("reference --route a/m --route b/m talk.jsonl", b"", "takes one --route"),
        ("reference --route a/m --max-bytes 9 talk.jsonl", b"", "too small"),
        ("reference --route a/m", b"", "SESSION"),
        ("plan --route a/m --catalog f", b"{}", "not a models.dev catalog"),
        ("plan --route a/m --reading b/m=5", b"", "b/m has a reading, but is not in the chain"),
        ("plan --route a/m --reading a/m=5 --reading a/m=6", b"", "two readings"),
        ("plan --route a/m --reading a/m", b"", "ROUTE=TOKENS"),
        ("plan --route a/m --reading a/m=-5", b"", "the reading of a/m must be a whole number"),
        ("plan --route a/m --reading a/m=@f", b"hello", "neither a model's response"),
        ("plan --route a/m --reading a/m=@f", b'{"usage": {"prompt', "not valid JSON"),
        ("plan --route a/m=8k", b"", "the window of a/m must be a whole number of at least 1, not '8k'"),
        ("plan --route a/m=0", b"", "at least 1"),
        ("plan --route gpt-5", b"", "PROVIDER/MODEL"),
        ("plan --route a/m --route a/m=5", b"", "in the chain twice"),
        ("plan --route a/m --fraction nan", b"", "from 0 to 1"),
        ("plan --route a/m --fraction half", b"", "--fraction"),
        ("plan --route a/m --max-bytes 1.5", b"", "--max-bytes must be"),
        ("plan --route a/m --verbose", b"", "unknown option --verbose"),
        ("", b"", "routefit --help"),
    ],
    ids=range(30),
)
def test_bad_input_gets_one_line_that_names_its_cause(routefit, line, content, cause):
    Path("f").write_bytes(content)
    status, out, err = routefit(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


@pytest.mark.parametrize(
    ("start", "size_bytes", "option", "cause"),
    [
        (b"", MAX_FILE_BYTES + 1, "", "larger than the limit of 256 MiB"),
        (b"[" * 10**7, 10**7, "", "nested too deeply"),
        (b"prompt is too long " * 10**5, 10**7, "--reading=a/m=@", "nor a refusal that routefit knows"),
    ],
    ids=["size", "nesting", "error body"],
)
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces `ulimit -v`")
def test_a_file_past_a_limit_is_refused_under_a_memory_cap(tmp_path, start, size_bytes, option, cause):
    with (huge := tmp_path / "huge.json").open("wb") as file:
        file.write(start)
        file.truncate(size_bytes)
    capped = ["sh", "-c", 'ulimit -v 200000; exec "$@"', "sh", *COMMAND]
    done = subprocess.run([*capped, "plan", "--route", "a/m=9", f"{option}{huge}"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.endswith(f"{cause}\n")) == (2, True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces `ulimit -v`")
def test_a_small_file_that_unpacks_past_the_limit_is_refused_under_a_memory_cap(tmp_path):
    (bomb := tmp_path / "bomb.jsonl.zst").write_bytes(zstd.compress(b" " * (8 << 20)) * 1_024)
    capped = ["sh", "-c", 'ulimit -v 500000; exec "$@"', "sh", *COMMAND]
    done = subprocess.run([*capped, "plan", "--route", "a/m=9", bomb], capture_output=True, text=True)
    assert (done.returncode, done.stderr.endswith("the content is larger than the limit of 256 MiB\n")) == (2, True)


@posix_only
@pytest.mark.parametrize(("name", "pack"), [("/dev/stdin", bytes), ("-", bytes), ("-", zstd.compress)])
def test_a_session_can_come_through_a_pipe(name, pack):
    shown = subprocess.check_output([*COMMAND, "plan", "--route", "a/m=9", name], input=pack(LINES.encode()))
    assert b"stdin: all 2 messages" in shown


def test_a_listed_session_can_be_handed_on(routefit):
    status, out, _ = routefit("sessions . HÉLLO")
    assert (status, out[16:]) == (0, "  talk  héllo 中 😀\n  @[héllo 中 😀](session:talk)\n")
    assert routefit("sessions . goodbye") == (0, "", "routefit: '.' has no sessions that match 'goodbye'\n")
    assert routefit("reference . --route a/m talk") == routefit("reference --route a/m talk.jsonl")


def test_the_version_is_shown(routefit, capsys):
    with pytest.raises(SystemExit):
        routefit("--version")
    assert capsys.readouterr().out.startswith("routefit 0.")


def test_ctrl_c_gives_no_traceback(routefit, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "open", interrupt)
    assert routefit("reference --route a/m talk.jsonl") == (130, "", "")


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full")
@pytest.mark.parametrize("line", ["plan --route a/m=9", "reference --route a/m=999 . talk", "sessions ."])
def test_a_full_disk_gives_one_line(routefit, line):
    with open("/dev/full", "w") as full:
        done = subprocess.run([*COMMAND, *line.split()], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "routefit: the output could not be written: No space left on device\n")


@posix_only
def test_text_stays_text_in_a_terminal_and_in_an_ascii_locale(tmp_path):
    (path := tmp_path / "中\x1b[2J.json").write_text(json.dumps([user("a\x1b[2J\x9b2J中")]))
    reader, writer = os.openpty()
    subprocess.run([*COMMAND, "reference", "--route", "a/m=999", path], stdout=writer, check=True)
    assert r"a\u001b[2J\u009b2J中" in os.read(reader, 9_999).decode()
    os.close(reader), os.close(writer)
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    shown = subprocess.check_output([*COMMAND, "plan", "--route", "a/m=10", "--reading", "a/m=5", path], env=ascii_only)
    assert b"##########.......... 5 tokens, 50%" in shown
    assert rb"\u4e2d\x1b[2J: all 1" in shown


def test_closed_standard_input_is_named(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", None)
    assert (main(["reference", "--route", "a/b=9000", "-"]), "is closed" in capsys.readouterr().err) == (2, True)


def test_a_reference_leaves_room_in_a_small_window_unless_its_size_is_explicit(routefit):
    Path("long.json").write_text(json.dumps([user("The task."), *[assistant("word " * 200)] * 200]))
    capped, explicit = (
        routefit(f"reference --route a/b=8192 long.json {more}")[1] for more in ("", "--max-bytes 50000")
    )
    assert ("The task." in capped, 19_000 < len(capped) < 20_200, len(explicit) > 49_000) == (True, True, True)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a limit on a process's memory")
def test_a_file_that_exhausts_memory_gets_one_line(tmp_path):
    import resource

    (file := tmp_path / "s.json").write_bytes(b"[" + b"{}," * 8_000_000 + b"{}]")
    done = subprocess.run(
        [*COMMAND, "reference", "--route", "a/b", "--max-bytes", "999", file],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (400 << 20, 400 << 20)),
    )
    assert (done.returncode, done.stderr) == (2, "routefit: there is not enough memory to read this input\n")


def test_reference_takes_a_mention_or_the_start_of_an_id_and_needs_no_route_with_max_bytes(routefit):
    Path("talk-2.jsonl").write_text(LINES, "utf-8")
    Path("other.jsonl").write_text(LINES, "utf-8")
    for name, session_id in (("talk", "talk"), ("ot", "other"), ("@[x](session:talk-2)", "talk-2")):
        status, out, err = routefit(f"reference --max-bytes 999 . {name}")
        assert (status, err, f'"sessionId":"{session_id}"' in out) == (0, "", True)
    assert "2 sessions' ids start with 'ta'" in routefit("reference --max-bytes 999 . ta")[2]
    assert "there is no session 'ot'" in routefit("reference --max-bytes 999 . @[x](session:ot)")[2]
    assert "folder before its mention" in routefit("reference --max-bytes 999 @[x](session:talk)")[2]
    assert "give --route, or --max-bytes" in routefit("reference talk.jsonl")[2]
