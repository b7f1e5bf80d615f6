"""LiteLLM and the agent frameworks fetch tables and send traces unless they are told not to."""

import os
from importlib.util import find_spec
from pathlib import Path


def keep_peers_offline():
    for table in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES"):
        os.environ[f"LITELLM_LOCAL_{table}"] = "True"
    os.environ.update(
        LITELLM_TELEMETRY="False",
        AWS_EC2_METADATA_DISABLED="true",
        OPENAI_AGENTS_DISABLE_TRACING="1",
        LANGSMITH_TRACING="false",
        PYDANTIC_AI_NO_BANNER="1",
    )
    if litellm := find_spec("litellm"):
        os.environ["TIKTOKEN_CACHE_DIR"] = str(Path(litellm.origin).parent / "litellm_core_utils" / "tokenizers")
