"""A conversation as a reference sees it."""

from typing import Literal

from attrs import field, frozen

from routefit_core.errors import BadInput, quoted


@frozen(weakref_slot=False)
class Message:
    """What the user or the assistant said. A checkpoint is a summary that stands for earlier messages."""

    role: Literal["user", "assistant"]
    text: str
    checkpoint: bool = False

    def __attrs_post_init__(self) -> None:
        if self.role not in ("user", "assistant") or not isinstance(self.text, str):
            given = f"{quoted(self.role)} and {type(self.text).__name__}"
            raise BadInput(f"a message needs the role 'user' or 'assistant' and text, not {given}")


@frozen
class Session:
    """A projected conversation. `captured_through` is the position of the last item that was read."""

    id: str
    messages: tuple[Message, ...] = field(converter=tuple[Message, ...], repr=lambda held: f"<{len(held)} messages>")
    label: str | None = field(default=None, repr=False)  # A title can be the user's first words.
    cwd: str | None = None
    captured_through: int | None = None
