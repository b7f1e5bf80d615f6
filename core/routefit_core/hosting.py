"""What an adapter or a reader of files needs, besides the step function. routefit's own shell uses nothing deeper."""

from routefit_core.errors import MAX_COUNT, collect, expect, is_count, quoted, value_of
from routefit_core.fallback.evidence import Withheld
from routefit_core.fallback.outcomes import explain, outcome_fields, read_outcome
from routefit_core.references.block import Placed, mentions_of, references_for
from routefit_core.references.citing import as_cited, has_cited, select_sources
from routefit_core.references.search import ToolQuery, answer_in, as_told, read_arguments
from routefit_core.references.staging import (
    after_a_stopped_run,
    citations_to_stage,
    stage_position,
    unstaged,
    with_served_blocks,
    with_sessions_staged,
)
from routefit_core.routes import UNNAMED, checked, is_settled, stronger
from routefit_core.routing import memory
from routefit_core.routing.overview import Observed, Overview, overview, read_saved
from routefit_core.routing.transitions import may_cut, staged_for, window_to_share, windows_of
from routefit_core.sessions.codex import CODEX_INDEX, base_of, inherited, titles_in_index
from routefit_core.sessions.folders import (
    SessionFile,
    current_files,
    id_meant_by,
    matching,
    only_file,
    title_of,
    without_ending,
)
from routefit_core.sessions.reading import OtherTool, first_row, read_session_bytes
from routefit_core.wire.catalogs import Catalog, catalog_capacity, profile_capacity, read_genai_prices, read_models_dev
from routefit_core.wire.chat_form import as_chat
from routefit_core.wire.frames import FROM_A_TOOL
from routefit_core.wire.listings import has_no_listing, native_listing, next_page
from routefit_core.wire.messages import read_entry
from routefit_core.wire.ollama import PROBE_FLAG, is_ollama_cloud, probe_body, shows_ollama
from routefit_core.wire.prompts import OUTPUT_KEYS, Prompt, read_request, under_api_names, with_output
from routefit_core.wire.refusals import names_setting
from routefit_core.wire.replies import UNEXPLAINED, Answer, Bug, StreamSoFar, is_junk, joined, read_failure, stop_in
from routefit_core.wire.shapes import dig, entries, fields, parse_body, parse_json
from routefit_core.wire.summary_rules import forces_a_call, plain_settings, runs_by_itself, without_thinking
from routefit_core.wire.tool_calls import ANSWER_TOOLS
from routefit_core.wire.usage import is_repeated_count, ran_on_server, with_cached

__all__ = [
    # Reading a request, and shaping a framework's own
    "Prompt", "read_request", "read_entry", "under_api_names", "OUTPUT_KEYS", "with_output", "UNNAMED",
    "ANSWER_TOOLS", "memory",
    # A provider's rules for a summary request (ADR 0028)
    "plain_settings", "without_thinking", "forces_a_call", "runs_by_itself",
    # Reading what came of a call
    "Answer", "Bug", "UNEXPLAINED", "StreamSoFar", "read_failure", "is_junk", "names_setting", "stop_in", "joined",
    "with_cached", "ran_on_server", "is_repeated_count",
    # Asking Ollama (ADR 0029)
    "PROBE_FLAG", "as_chat", "shows_ollama", "is_ollama_cloud", "probe_body",
    # Telling a framework of windows and outcomes (ADR 0020)
    "windows_of", "window_to_share", "may_cut", "explain", "outcome_fields", "read_outcome",
    # Citing, and the session tool
    "as_cited", "select_sources", "mentions_of", "references_for", "has_cited", "read_arguments", "ToolQuery",
    "answer_in", "as_told", "Withheld",
    # Staging cited text for an agent's guards (ADR 0025)
    "FROM_A_TOOL", "Placed", "unstaged", "citations_to_stage", "with_sessions_staged", "stage_position", "staged_for",
    "with_served_blocks", "after_a_stopped_run",
    # Finding a window (ADRs 0010 and 0018)
    "checked", "stronger", "is_settled", "Catalog", "catalog_capacity", "profile_capacity", "read_genai_prices",
    "read_models_dev", "has_no_listing", "native_listing", "next_page",
    # Reading a folder of sessions (ADR 0024)
    "without_ending", "SessionFile", "current_files", "only_file", "read_session_bytes", "OtherTool", "first_row",
    "base_of", "inherited", "title_of", "CODEX_INDEX", "titles_in_index", "matching", "id_meant_by",
    # What `routefit plan` shows
    "Observed", "Overview", "overview", "read_saved",
    # Outside data, and arguments
    "parse_json", "parse_body", "dig", "entries", "fields", "MAX_COUNT", "is_count", "expect", "quoted",
    "collect", "value_of",
]  # fmt: skip
