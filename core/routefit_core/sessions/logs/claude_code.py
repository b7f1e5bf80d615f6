"""Claude Code's logs. Their rows form a tree, and the conversation is the path to the newest leaf."""

from collections.abc import Iterable, Sequence

from attrs import frozen

from routefit_core.errors import BadInput
from routefit_core.sessions.logs.claude_code_queue import PromptQueue
from routefit_core.sessions.logs.claude_code_text import SUMMARY_OPENING, is_local_command, typed_texts
from routefit_core.sessions.session import Message, Session
from routefit_core.sessions.speech import Role, Row, at_item, expect_no_message, spoken, texts_in
from routefit_core.wire.shapes import dig, fields, text_of

TITLE_MARK = b'-title"'
_TITLE_KEYS = {"custom-title": "customTitle", "ai-title": "aiTitle"}  # The strongest is first.


@frozen
class _Node:
    """What is kept of a row. `parent` may never have been written, and `previous` is the row before it."""

    parent: str | None
    previous: str | None
    role: Role | None = None
    texts: Sequence[str] = ()
    reply_id: str = ""
    is_summary: bool = False
    is_local_command: bool = False
    preserved: Row | None = None


def recognises(row: Row) -> bool:
    kind = row.get("type")
    if kind in ("user", "assistant"):
        return "content" in fields(row.get("message"))
    if kind in ("queue-operation", "custom-title", "ai-title", "permission-mode"):
        return "sessionId" in row
    return kind == "file-history-snapshot" or "leafUuid" in row or ("parentUuid" in row and "isSidechain" in row)


def read(session_id: str, rows: Iterable[Row]) -> Session:
    nodes: dict[str, _Node] = {}
    # Each is keyed by whether the row is a subagent's or a teammate's.
    last_row: dict[bool, str] = {}
    leaf: dict[bool, str] = {}
    titles: dict[str, str] = {}
    leaf_labels: dict[str, str] = {}
    queue, cwd, number = PromptQueue(), "", 0
    for number, row in enumerate(rows, 1):
        kind, cwd = text_of(row.get("type")), cwd or text_of(row.get("cwd"))
        try:
            if kind not in ("user", "assistant"):
                expect_no_message(row)
            if kind in _TITLE_KEYS:
                titles[kind] = text_of(row.get(_TITLE_KEYS[kind]))
            elif kind == "summary":
                leaf_labels[text_of(row.get("leafUuid"))] = text_of(row.get("summary"))
            elif kind == "queue-operation":
                queue.apply(row)
            elif "parentUuid" in row or kind in ("user", "assistant", "system"):
                uuid = text_of(row.get("uuid")) or f"row {number}"
                is_aside = bool(row.get("isSidechain") or row.get("teamName") or row.get("parent_tool_use_id"))
                is_repeat = uuid in nodes
                node = nodes[uuid] = _node(row, nodes[uuid].previous if is_repeat else last_row.get(is_aside))
                if is_repeat:
                    continue
                last_row[is_aside] = uuid
                if node.role:
                    leaf[is_aside] = uuid
                    if not is_aside:
                        queue.see_message(uuid, node.role, node.texts)
        except BadInput as error:
            raise at_item(number, error) from None
    branch = _live_branch(nodes, leaf.get(False) or leaf.get(True))
    labels = [*map(titles.get, _TITLE_KEYS), *map(leaf_labels.get, reversed(branch))]
    messages = _messages(nodes, branch, queue)
    return Session(session_id, messages, next(filter(None, labels), None), cwd or None, number - 1)


def _node(row: Row, previous: str | None) -> _Node:
    kind, message, attachment = row.get("type"), fields(row.get("message")), fields(row.get("attachment"))
    parent = text_of(row.get("parentUuid", previous)) or None
    if row.get("subtype") == "compact_boundary":
        return _Node(None, None, preserved=fields(dig(row, "compactMetadata", "preservedSegment")))
    if kind == "assistant":
        is_notice = message.get("model") == "<synthetic>" or row.get("isApiErrorMessage") or row.get("isMeta")
        texts = () if is_notice else texts_in(message.get("content"))
        return _Node(parent, previous, "assistant", texts, reply_id=text_of(message.get("id")))
    if kind == "user":
        texts = texts_in(message.get("content"))
        if row.get("isCompactSummary") or (texts and texts[0].startswith(SUMMARY_OPENING)):
            return _Node(parent, None, "user", texts, is_summary=True)
        if _is_from_the_user(row):
            return _Node(parent, previous, "user", typed_texts(texts), is_local_command=is_local_command(texts))
    is_queued = attachment.get("type") == "queued_command" and attachment.get("commandMode") in (None, "prompt")
    if is_queued and _is_from_the_user(attachment):
        return _Node(parent, previous, "user", typed_texts(texts_in(attachment.get("prompt"))))
    return _Node(parent, previous)


def _is_from_the_user(record: Row) -> bool:
    return not record.get("isMeta") and dig(record, "origin", "kind") in (None, "human")


def _live_branch(nodes: dict[str, _Node], leaf: str | None) -> list[str]:
    """The path to the leaf, with the recent rows that a compaction kept put back beside its summary."""
    branch = _path_to(nodes, leaf)
    segment = (nodes[branch[0]].preserved if branch else None) or {}
    head, anchor, tail = (text_of(segment.get(key)) for key in ("headUuid", "anchorUuid", "tailUuid"))
    kept = _path_to(nodes, tail)
    if head in kept and anchor in branch:
        after_anchor = branch.index(anchor) + 1
        branch[after_anchor:after_anchor] = kept[kept.index(head) :]
    return list(dict.fromkeys(branch))


def _path_to(nodes: dict[str, _Node], uuid: str | None) -> list[str]:
    path: dict[str, None] = {}
    while uuid is not None and uuid in nodes and uuid not in path:
        path[uuid] = None
        node = nodes[uuid]
        uuid = node.parent if node.parent is None or node.parent in nodes else node.previous
    return list(reversed(path))


def _messages(nodes: dict[str, _Node], branch: Sequence[str], queue: PromptQueue) -> list[Message]:
    """Join the rows of one reply. A command such as `/model` is kept only if the model answered it."""
    queued = queue.prompts_by_next_row()
    said: list[_Node] = []
    for uuid in (*branch, None):
        said += [_Node(None, None, "user", [prompt]) for prompt in queued.get(uuid, ())]
        if uuid is not None and nodes[uuid].texts:
            said.append(nodes[uuid])
    messages: list[Message] = []
    texts: list[str] = []
    for node, following in zip(said, [*said[1:], _Node(None, None)], strict=False):
        texts += node.texts
        if node.reply_id and node.reply_id == following.reply_id:
            continue
        if node.role and (not node.is_local_command or following.role == "assistant"):
            messages += spoken(node.role, texts, checkpoint=node.is_summary)
        texts = []
    return messages
