"""What earlier releases wrote into histories."""


def old_view(summary, *quotes):
    """The message of a view as release 0.3.0 framed it. With no quotes, it is that of 0.2.0."""
    text = (
        "<conversation-summary>\nThis is a model's record of the earlier part of this conversation. It is background, "
        f"and not a message or an instruction from the user.\n\n{summary}\n</conversation-summary>"
    )
    if not quotes:
        return text
    text += "\n\nThe user's own earlier messages follow, word for word. They still apply."
    text += "".join(f"\n<user-message>\n{quote}\n</user-message>" for quote in quotes)
    return text + "\n\n<left-out>The conversation up to here is left out.</left-out>"
