"""Input that no rule of routefit's was tuned to: Python's own code and manual, and generated data."""

import base64
import json
import sysconfig
import uuid
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics


@cache
def modules():
    """The lines of each long module, by its file's name."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return {path.name: lines for path in paths if len(lines := path.read_text("utf-8").splitlines()) > 400}


@cache
def paragraphs():
    """The manual's prose, without its examples and tables."""
    found = (
        " ".join(one.split()) for name in sorted(topics) for one in topics[name].split("\n\n") if one[:1].isupper()
    )
    return [one for one in dict.fromkeys(found) if 120 < len(one) < 700 and one.endswith(".")]


def excerpt(pick, name, count):
    start = pick.randrange(len(modules()[name]) - count)
    return start + 1, "\n".join(modules()[name][start : start + count]).strip()


def words(pick, first, last):
    letters = [chr(point) for point in range(ord(first), ord(last) + 1)]
    return " ".join("".join(pick.choices(letters, k=pick.randint(2, 8))) for _ in range(6))


# Each gives a line or a paragraph.
KINDS = {
    "prose": lambda pick: pick.choice(paragraphs()),
    "code": lambda pick: excerpt(pick, pick.choice(list(modules())), 8)[1],
    "JSON": lambda pick: json.dumps({"sku": pick.randrange(10**5), "topic": pick.choice(sorted(topics)), "ok": True}),
    "logs": lambda pick: f"12:{pick.randrange(60):02} GET /orders/{uuid.UUID(int=pick.getrandbits(128))} 200",
    "numbers": lambda pick: "\t".join(f"{pick.gauss(0, 500):.2f}" for _ in range(6)),
    "base64": lambda pick: base64.b64encode(pick.randbytes(45)).decode(),
    "Greek": lambda pick: words(pick, "α", "ω"),
    "kana": lambda pick: words(pick, "あ", "ん"),
}
