"""The conversations that every library is put through."""

from random import Random

from attrs import frozen

from tests.support.texts import text

TURNS = 20
SYSTEM = "Be brief."
# Chosen because SmolLM2 needs fewer tokens for such words than OpenAI's tokenizer does.
BIOLOGY = (
    "Photosynthesis in chloroplasts and respiration in mitochondria sustain eukaryotic phytoplankton and zooplankton. "
)


@frozen
class Turn:
    """With `keep`, the program first trims its history to that many messages."""

    said: str = "Go on."
    system: str = SYSTEM
    keep: int | None = None
    is_small_down: bool = False


def messages(kind, mean_bytes, seed, count=TURNS):
    """Each is between a fifth and nine fifths of the mean."""
    pick = Random(seed)
    return [text(kind, pick.randint(mean_bytes // 5, mean_bytes * 9 // 5), pick.random()) for _ in range(count)]


def steady(kind, mean_bytes, count=TURNS):
    return [Turn(said) for said in messages(kind, mean_bytes, kind, count)]


def clock():
    said = messages("english", 900, "clock")
    return [Turn(said[n], f"It is 09:{n:02}. {SYSTEM}") for n in range(TURNS)]


def documents():
    said, found = messages("english", 300, "questions"), messages("english", 5_000, "documents")
    return [Turn(said[n], f"{SYSTEM} Use these documents.\n{found[n]}") for n in range(TURNS)]


CONVERSATIONS = {
    "English": steady("english", 900),
    "Python": steady("python", 650),
    "Chinese": steady("chinese", 300),
    "Biology": [Turn(BIOLOGY * 4)] * TURNS,
    "Clock": clock(),
    "Documents": documents(),
    "Sliding": [Turn(said, keep=12) for said in messages("english", 1_400, "sliding")],
    "Outage": [Turn(said, is_small_down=3 <= n < 6) for n, said in enumerate(messages("english", 200, "outage"))],
    "Brim": [Turn(" a" * 1_730), *[Turn()] * (TURNS - 1)],
    "Paste": [Turn(text("english", 15_000)), *[Turn()] * (TURNS - 1)],
    "Trim": [Turn(said, keep=2 if n == 12 else None) for n, said in enumerate(messages("english", 1_200, "trim"))],
}
ENDLESS = {"Endless": steady("english", 1_200, count=80)}
