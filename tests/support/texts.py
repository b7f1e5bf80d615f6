"""Seeded text of several kinds."""

import random

_WORDS = "we found that the cache was stale after each deploy so please check the worker logs and retry the job".split()  # noqa: SIM905
_HANZI = "我们发现每次部署之后缓存都会过期所以请检查日志然后重新运行任务"
_PIECES = {
    "english": lambda pick: " ".join(pick.choices(_WORDS, k=12)) + pick.choice([". ", ". ", ".\n"]),
    "chinese": lambda pick: "".join(pick.choices(_HANZI, k=14)) + pick.choice("，。\n"),
    "html": lambda pick: f'<li class="{pick.choice(_WORDS)}">{pick.choice(_WORDS)}</li>\n',
    "python": lambda pick: " " * 4 * pick.randint(2, 5) + "{} = {}({})\n".format(*pick.choices(_WORDS, k=3)),
}


def text(kind, size_bytes, seed=0):
    pick = random.Random(seed)
    sample = "".join(_PIECES[kind](pick) for _ in range(min(size_bytes // 15 + 1, 2_000))).encode()
    return (sample * (size_bytes // len(sample) + 1))[:size_bytes].decode(errors="ignore")


def chat(kind, count, size_bytes):
    """Messages that take turns, and end with the user's."""
    return [
        {"role": ("assistant", "user")[(count - n) % 2], "content": text(kind, size_bytes, n)} for n in range(count)
    ]
