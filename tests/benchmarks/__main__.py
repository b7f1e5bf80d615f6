"""Run `python -m tests.benchmarks [PART ...]`. With no name, all parts run, each in a process of its own."""

import subprocess
import sys
from importlib import import_module

from tests.support.offline import keep_peers_offline

COUNTING = ["compaction", "search", "cuts", "recall", "decisions", "budgets"]
TIMING = ["routing", "adapters", "hosts", "startup", "streams", "fitting", "sessions", "growth"]
PARTS = COUNTING + TIMING

names = sys.argv[1:] or PARTS
if not set(names) <= set(PARTS):
    sys.exit(f"The parts are {', '.join(PARTS)}.")
keep_peers_offline()
if len(names) == 1:
    import_module(f"tests.benchmarks.{names[0]}").main()
else:
    for name in names:
        subprocess.run([sys.executable, "-m", "tests.benchmarks", name], check=True)
