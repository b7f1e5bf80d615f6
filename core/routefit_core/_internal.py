"""What only routefit's own commands, senders and file readers need. It is not public, and may change at any time."""

from routefit_core.errors import MAX_COUNT, collect, expect, is_count, quoted, value_of
from routefit_core.references.block import references_for
from routefit_core.references.citing import as_cited, distinct_mentions
from routefit_core.routes import checked, is_settled, stronger
from routefit_core.routing.overview import Observed, Overview, overview, read_saved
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
from routefit_core.wire.listings import has_no_listing, native_listing, next_page
from routefit_core.wire.refusals import names_setting
from routefit_core.wire.replies import is_junk
from routefit_core.wire.shapes import dig, entries, fields, parse_body, parse_json

__all__ = [
    # Citing without the router
    "as_cited", "distinct_mentions", "references_for",
    # The ready senders
    "is_junk", "names_setting",
    # Finding a window (ADRs 0010 and 0018)
    "checked", "stronger", "is_settled", "Catalog", "catalog_capacity", "profile_capacity", "read_genai_prices",
    "read_models_dev", "has_no_listing", "native_listing", "next_page",
    # Reading a folder of sessions (ADR 0024)
    "without_ending", "SessionFile", "current_files", "only_file", "id_meant_by", "read_session_bytes", "OtherTool",
    "first_row", "base_of", "inherited", "title_of", "CODEX_INDEX", "titles_in_index", "matching",
    # What `routefit plan` shows
    "Observed", "Overview", "overview", "read_saved",
    # Outside data, and arguments
    "parse_json", "parse_body", "dig", "entries", "fields", "MAX_COUNT", "is_count", "expect", "quoted", "collect",
    "value_of",
]  # fmt: skip
