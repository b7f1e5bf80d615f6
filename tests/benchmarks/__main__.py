"""Run `python -m tests.benchmarks [peers] [interfaces] [growth] [decisions]`. With no name, all of them run."""

import sys
from importlib import import_module

from tests.support.offline import keep_peers_offline

keep_peers_offline()
for name in sys.argv[1:] or ["peers", "interfaces", "growth", "decisions"]:
    import_module(f"tests.benchmarks.{name}").main()
