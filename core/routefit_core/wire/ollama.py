"""Tell Ollama from other servers, and ask it whether a request fits. ADR 0029 has the rules."""

import re
from itertools import takewhile
from typing import Any

import msgspec
import xxhash

from routefit_core.routes import Route
from routefit_core.wire.editing import user_message
from routefit_core.wire.encoding import encodable
from routefit_core.wire.prompts import Prompt
from routefit_core.wire.shapes import Record, dig, text_of

PROBE_FLAG = {"_debug_render_only": True}
"""With this in its body, Ollama returns the prompt that it would evaluate, and evaluates nothing."""
_CLOUD = re.compile(r"//(?:[^/]*[.@])?ollama\.com\.?(?:[:/]|$)", re.IGNORECASE)
_NOT_FOR_A_PROBE = ("stream", "stream_options", "timeout", "extra_body", "extra_headers", "extra_query")
_UNSET = ("NotGiven", "Omit")  # The SDKs' classes for an argument that is left out
_MARK_DIGITS = 7


def is_ollama(route: Route) -> bool:
    return "ollama" in route.provider or ":11434" in (route.endpoint or "")


def is_hosted(route: Route) -> bool:
    """Ollama's cloud models are passed through to a server that refuses, and that would charge for a probe."""
    return route.model.endswith((":cloud", "-cloud")) or is_ollama_cloud(route.endpoint)


def is_ollama_cloud(address: object) -> bool:
    return _CLOUD.search(str(address)) is not None


def shows_ollama(record: Record) -> bool:
    """Say whether a response, an event or a framework's metadata has the marks of Ollama's two APIs."""
    return record.get("system_fingerprint") == "fp_ollama" or "done_reason" in record


def mark_for(prompt: Prompt) -> str:
    """It depends on the newest message, so that no conversation holds it by chance, or by quoting an earlier one."""
    newest = f"{len(prompt.messages)}{prompt.entry(-1).text}"
    return "q" + xxhash.xxh3_64_hexdigest(newest.encode(errors="replace"))[:_MARK_DIGITS]


def with_mark(prompt: Prompt, mark: str) -> Prompt:
    """Put a tiny exchange where Ollama drops first, so that it stays only if all fits.

    Ollama drops the oldest messages, and spares only the role "system". A developer's message is not spared.
    """
    spared = len(list(takewhile(lambda message: dig(message, "role") == "system", prompt.messages)))
    asking = user_message(mark, prompt.messages, prompt.key)
    exchange = [(None, asking), (None, {"role": "assistant", "content": "."})]
    lines = prompt.lines
    return prompt.with_lines([*lines[:spared], *exchange, *lines[spared:]]).with_output(1)


def probe_body(request: Record) -> Any:
    """A Chat Completions request as plain JSON with the flag. A server that doesn't know that writes one token."""
    given = {name: value for name, value in request.items() if type(value).__name__ not in _UNSET}
    body = {name: value for name, value in given.items() if name not in _NOT_FOR_A_PROBE}
    body |= {**(given.get("extra_body") or {}), **PROBE_FLAG, "max_tokens": 1}
    return msgspec.to_builtins(body, enc_hook=encodable)


def read_probe(mark: str, response: object) -> bool | None:
    """Say whether the prompt fits. `None` means that the server did not understand."""
    rendered = text_of(dig(response, "_debug_info", "rendered_template"))
    return mark in rendered if rendered else None
