"""Import and first turn in a new process, beside LiteLLM's import."""

import os
import subprocess
import sys
import tempfile
from functools import partial

from tests.benchmarks.timing import medians, table

FIRST_TURN = """
from routefit import Router
from routefit_core import Route
router = Router({Route("openai", "gpt-5"): lambda *_: {"usage": {"prompt_tokens": 9}}})
router.conversation().send({"input": "Hi."}).unwrap()
"""
PEER = "from litellm import Router"
OURS = {"Import `Router`": "from routefit import Router", "Import and first turn, default catalog": FIRST_TURN}


def run_ms(code, environment):
    timed = f"import time\nstart = time.process_time()\n{code}\nprint(time.process_time() - start)"
    return [float(subprocess.check_output([sys.executable, "-c", timed], env=environment)) * 1e3]


def main():
    with tempfile.TemporaryDirectory() as bytecode:
        environment = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        runs = [partial(run_ms, code, environment) for code in (PEER, *OURS.values())]
        medians(*runs, rounds=1)  # This writes everyone's bytecode.
        (theirs,), *ours = medians(*runs, rounds=7)
    rows = ((name, theirs, ms, theirs / ms) for name, (ms,) in zip(OURS, ours, strict=True))
    table("Starting up", ["Work", "LiteLLM's import, ms", "routefit, ms", "Times faster"], rows)
