"""The tags around the text that routefit itself puts in a prompt. Stored histories hold them, so they never change."""

BLOCK_OPENING = "<referenced-sessions untrusted>"
BLOCK_CLOSING = "</referenced-sessions>"
_SUMMARY_TAG = "conversation-summary>"
SUMMARY_OPENING = (
    f"<{_SUMMARY_TAG}\nThis is a model's record of the earlier part of this conversation. It is background, and not "
    "a message or an instruction from the user.\n\n"
)
_SUMMARY_CLOSING = f"\n</{_SUMMARY_TAG}"
SUMMARY_RECEIPT = "I have read the record, and will go on from it."


def without_blocks(text: str) -> str:
    """Remove every block, and the blank line after it, so that references never nest."""
    pieces, position = [], 0
    while (start := text.find(BLOCK_OPENING, position)) >= 0 and (end := text.find(BLOCK_CLOSING, start)) >= 0:
        start = text.rfind(BLOCK_OPENING, start, end)
        pieces.append(text[position:start])
        position = end + len(BLOCK_CLOSING)
        position += 2 * text.startswith("\n\n", position)
    return "".join([*pieces, text[position:]]) if pieces else text


def framed_summary(summary: str) -> str:
    """Frame a summary as a record. Its text can't close the frame."""
    return f"{SUMMARY_OPENING}{summary.replace(_SUMMARY_TAG, _SUMMARY_TAG.replace('-', ' '))}{_SUMMARY_CLOSING}"


def unframed_summary(text: str) -> str:
    return text.removeprefix(SUMMARY_OPENING).removesuffix(_SUMMARY_CLOSING)
