"""Read a route's configured window, never its trained one, from a server's list of models."""

from collections.abc import Sequence
from urllib.parse import urlencode

from routefit_core.errors import as_number, is_count
from routefit_core.routes import Capacity, Missing, Source
from routefit_core.wire.refusals import read_error
from routefit_core.wire.shapes import Record, dig, entries, fields, text_of

_WINDOWS = (
    ("default_generation_settings", "n_ctx"),  # llama.cpp's /props
    ("meta", "n_ctx"),  # llama.cpp
    ("max_model_len",),  # vLLM
    ("loaded_context_length",),  # LM Studio's /api/v0
    ("context_length",),  # OpenRouter, and Ollama's /api/ps
    ("top_provider", "context_length"),
    ("context_window",),  # Groq
    ("max_input_tokens",),  # Anthropic
    ("inputTokenLimit",),  # Gemini
    ("input_token_limit",),
    ("capabilities", "limits", "max_context_window_tokens"),  # Copilot
)
_VISION = (("capabilities", "vision"), ("capabilities", "image_input", "supported"), ("modalities", "vision"))
# LM Studio's `max_context_length` is the trained size. Mistral's is the served one.
_LM_STUDIO = ("loaded_instances", "compatibility_type", "state", "key")


def read_listing(listing: object, model: str) -> Capacity | Missing:
    """Find `model` in one page of a listing, as JSON or SDK objects.

    >>> read_listing({"data": [{"id": "m", "meta": {"n_ctx": 2048, "n_ctx_train": 8192}}]}, "m").window_tokens
    2048
    """
    models = _models(listing)
    entry = _named(models, model)
    if not entry and len(models) == 1 and _is_llama_cpp(models[0]):
        entry = models[0]  # It serves its one model under any name.
    window = _window(entry, model)
    if window is None and (parent := text_of(entry.get("parent"))):
        window = _window(_named(models, parent), model)  # vLLM's LoRA adapters
    if window is None:
        return Missing.CAPACITY
    cap = dig(entry, "capabilities", "limits", "max_prompt_tokens")
    return Capacity(
        window_tokens=window, input_tokens=cap if is_count(cap) else None, vision=_vision(entry), source=Source.SERVER
    )


def next_page(listing: object) -> str | None:
    """The query string of the next page. A link gives only its query, so that no key goes to another host."""
    page = fields(listing)
    if page.get("has_more") is True and (last := text_of(page.get("last_id"))):
        return urlencode({"after_id": last}, errors="replace")
    if token := text_of(page.get("nextPageToken")):
        return urlencode({"pageToken": token}, errors="replace")
    return text_of(dig(page, "links", "next")).partition("?")[2] or None


def native_listing(listing: object) -> str | None:
    """Where a local server keeps the window that its OpenAI-style listing leaves out, from the server's root."""
    models = _models(listing)
    if any(_is_llama_cpp(entry) for entry in models):
        return "props" if len(models) == 1 else None
    if any(entry.get("owned_by") == "organization_owner" for entry in models):
        return "api/v1/models"
    return "api/ps" if models and all(":" in text_of(entry.get("id")) for entry in models) else None


def has_no_listing(error: Exception) -> bool:
    """Say whether an error means that this server or key offers no listing, which is an absence and no failure."""
    refusal = read_error(error)
    return refusal is not None and refusal.status in (400, 401, 403, 404, 405, 501)


def _models(listing: object) -> Sequence[Record]:
    page = fields(listing)
    return [fields(entry) for entry in entries(page.get("data") or page.get("models") or listing)] or [page]


def _named(models: Sequence[Record], model: str) -> Record:
    exact = (entry for entry in models if model in [entry.get(name) for name in ("id", "key", "name", "model")])
    others = (
        entry
        for entry in models
        if entry.get("name") in (f"models/{model}", f"{model}:latest")
        or model in entries(entry.get("aliases"))
        or any(dig(instance, "id") == model for instance in entries(entry.get("loaded_instances")))
    )
    return next(exact, None) or next(others, {})


def _is_llama_cpp(entry: Record) -> bool:
    return entry.get("owned_by") == "llamacpp" or "default_generation_settings" in entry


def _window(entry: Record, model: str) -> int | None:
    instances = entries(entry.get("loaded_instances"))
    instances = [instance for instance in instances if dig(instance, "id") == model] or instances
    found = [dig(instance, "config", "context_length") for instance in instances if len(instances) == 1]
    found += [dig(entry, *path) for path in _WINDOWS]
    if not any(name in entry for name in _LM_STUDIO):
        found.append(entry.get("max_context_length"))
    return next(filter(is_count, map(as_number, found)), None)


def _vision(entry: Record) -> bool | None:
    if inputs := entries(dig(entry, "architecture", "input_modalities")):
        return "image" in inputs
    return next((stated for path in _VISION if isinstance(stated := dig(entry, *path), bool)), None)
