"""What the parts that stand in for a model have in common."""


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def record(summary, instruction):
    """A summary in the form that was asked for. pydantic-ai's `InContextCompaction` takes only its own tags."""
    return f"<compaction><summary>{summary}</summary></compaction>" if "<compaction>" in instruction else summary
