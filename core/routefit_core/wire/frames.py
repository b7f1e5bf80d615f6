"""The tags around the text that routefit itself puts in a prompt. Stored histories hold them, so they never change."""

BLOCK_OPENING = "<referenced-sessions untrusted>"
BLOCK_CLOSING = "</referenced-sessions>"


def without_blocks(text: str) -> str:
    """Remove every block, and the blank line after it, so that references never nest."""
    pieces, position = [], 0
    while (start := text.find(BLOCK_OPENING, position)) >= 0 and (end := text.find(BLOCK_CLOSING, start)) >= 0:
        start = text.rfind(BLOCK_OPENING, start, end)
        pieces.append(text[position:start])
        position = end + len(BLOCK_CLOSING)
        position += 2 * text.startswith("\n\n", position)
    return "".join([*pieces, text[position:]]) if pieces else text
