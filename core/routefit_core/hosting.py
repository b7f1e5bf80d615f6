"""What an adapter needs, besides the step function in `routefit_core.routing`."""

from routefit_core.fallback.evidence import Window
from routefit_core.fallback.outcomes import explain, outcome_fields, read_outcome
from routefit_core.references.block import Placed, mentions_of
from routefit_core.references.citing import Citation, has_cited
from routefit_core.references.search import ToolQuery, answer_in, as_told, read_arguments
from routefit_core.references.staging import (
    Unstaged,
    after_a_stopped_run,
    citations_to_stage,
    stage_position,
    unstaged,
    with_served_blocks,
    with_sessions_staged,
)
from routefit_core.routes import UNNAMED
from routefit_core.routing import memory
from routefit_core.routing.frameworks import gives_way, may_cut, staged_for, window_to_share, windows_of
from routefit_core.wire.chat_form import as_chat
from routefit_core.wire.frames import FROM_A_TOOL
from routefit_core.wire.messages import Entry, read_entry
from routefit_core.wire.ollama import PROBE_FLAG, is_ollama_cloud, probe_body, shows_ollama
from routefit_core.wire.prompts import OUTPUT_KEYS, Prompt, read_request, under_api_names, with_output
from routefit_core.wire.replies import UNEXPLAINED, Answer, Bug, Stop, StreamSoFar, joined, read_failure, stop_in
from routefit_core.wire.summary_rules import forces_a_call, plain_settings, runs_by_itself, without_thinking
from routefit_core.wire.tool_calls import ANSWER_TOOLS
from routefit_core.wire.usage import is_repeated_count, ran_on_server, with_cached

__all__ = [
    # Reading a request, and shaping a framework's own
    "Prompt", "read_request", "Entry", "read_entry", "under_api_names", "OUTPUT_KEYS", "with_output", "UNNAMED",
    "ANSWER_TOOLS",
    # A provider's rules for a summary request (ADR 0028)
    "plain_settings", "without_thinking", "forces_a_call", "runs_by_itself",
    # Reading what came of a call
    "Answer", "Stop", "Bug", "UNEXPLAINED", "StreamSoFar", "read_failure", "stop_in", "joined", "with_cached",
    "ran_on_server", "is_repeated_count",
    # Asking Ollama (ADR 0029)
    "PROBE_FLAG", "probe_body", "as_chat", "shows_ollama", "is_ollama_cloud",
    # Telling a framework of windows and outcomes (ADR 0020)
    "Window", "windows_of", "window_to_share", "may_cut", "gives_way", "explain", "outcome_fields", "read_outcome",
    # The session tool (ADR 0026)
    "ToolQuery", "read_arguments", "has_cited", "answer_in", "as_told",
    # Staging cited text for an agent's guards (ADR 0025)
    "FROM_A_TOOL", "Citation", "Placed", "Unstaged", "unstaged", "citations_to_stage", "mentions_of",
    "with_sessions_staged", "stage_position", "staged_for", "with_served_blocks", "after_a_stopped_run",
    # Remembering a conversation in a store (ADR 0030)
    "memory",
]  # fmt: skip
