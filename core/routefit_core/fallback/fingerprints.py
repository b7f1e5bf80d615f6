"""Which request a finding is about, and how a later request relates to it. ADR 0012 has the rules."""

from itertools import islice

from attrs import field, frozen

from routefit_core.wire.digests import Digests, message_digests, shows_whole_prompt, version_1_digest
from routefit_core.wire.messages import Speaker, read_entry
from routefit_core.wire.prompts import Prompt
from routefit_core.wire.sizes import Size, size_of, utf8_bytes


@frozen
class Sketch:
    """Enough to recognise a conversation that has changed: its last settled message's digest, and its size."""

    anchor: str
    size: Size


@frozen
class Fingerprint:
    """A request's digest and its number of messages.

    `may_shrink` says that it ended in a turn with text that a chat template drops once the user speaks again.
    `settled` is its digest without its last message and its clock, and `last_bytes` the size of that message.
    """

    digest: str
    length: int
    may_shrink: bool = False
    settled: str | None = None
    last_bytes: int = 0
    sketch: Sketch | None = None
    is_version_1: bool = False


@frozen
class Draft:
    """The request that one route is about to get. Without `digests`, it neither uses nor leaves evidence."""

    prompt: Prompt
    digests: Digests | None = field(repr=False)

    @property
    def is_whole(self) -> bool:
        """Whether the model should get all of this request, and no more."""
        return self.digests is not None or shows_whole_prompt(self.prompt)

    def fingerprint(self, sketch: Sketch | None) -> Fingerprint | None:
        length = len(self.prompt.messages)
        if self.digests is None or (digest := self.digests.exact(length)) is None:
            return None
        last = self.prompt.entry(-1)
        # A host may take media out of a message that has been answered, and no byte count shows what that saves.
        settled = None if last.has_media else self.digests.settled(length)
        may_shrink = not last.opens_turn and self._turn_may_shrink()
        return Fingerprint(digest, length, may_shrink, settled, utf8_bytes(last.text), sketch)

    def sketch(self) -> Sketch | None:
        if self.digests is None:
            return None
        newest = list(islice(message_digests(self.prompt), 2))
        is_first_message = len(self.prompt.messages) - self.prompt.head_length < 2
        return Sketch(newest[0 if is_first_message else 1], size_of(self.prompt))

    def extends(self, earlier: Fingerprint) -> bool:
        """The proof: this request equals the earlier one, or only adds messages to it."""
        if self.digests is None or earlier.length > len(self.prompt.messages):
            return False
        if earlier.is_version_1:
            return version_1_digest(self.prompt, earlier.length) == earlier.digest
        return self.digests.exact(earlier.length) == earlier.digest

    def nearly_extends(self, earlier: Fingerprint) -> bool:
        """It adds messages, and only the digits of the head or the earlier request's last message have changed."""
        if self.digests is None or earlier.settled is None or earlier.length >= len(self.prompt.messages):
            return False
        return self.digests.settled(earlier.length) == earlier.settled

    def resembles(self, earlier: Fingerprint, spare_bytes: int = 0) -> bool:
        """It still has the earlier request's last settled message, and is no smaller but for `spare_bytes`."""
        if self.digests is None or earlier.sketch is None:
            return False
        before, now = earlier.sketch.size, size_of(self.prompt)
        return (
            now.text_bytes + spare_bytes >= before.text_bytes
            and now.non_ascii_bytes + spare_bytes >= before.non_ascii_bytes
            and now.opaque_messages >= before.opaque_messages
            and earlier.sketch.anchor in message_digests(self.prompt)
        )

    def may_have_shrunk(self, earlier: Fingerprint) -> bool:
        added = self.prompt.entries_from(earlier.length) if earlier.may_shrink else ()
        return any(entry.speaker is Speaker.USER for entry in added)

    def _turn_may_shrink(self) -> bool:
        for entry in map(read_entry, reversed(self.prompt.messages)):
            if entry.speaker is Speaker.ASSISTANT and (entry.has_reasoning or any(entry.texts)):
                return True
            if entry.opens_turn:
                break
        return False
