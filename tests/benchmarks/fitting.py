"""Fitting a session into its budget, beside the npm peer."""

import json
import shutil
import subprocess
import time
from functools import partial
from pathlib import Path

from routefit_core import fit_session, read_session
from tests.benchmarks.timing import median_ms, medians, table
from tests.support.llama import CACHE
from tests.support.provider import user
from tests.support.texts import chat, text

NPM_PEER = "@deepseek-ai/dsh-session-reference@0.1.0-rc.8"


def peer_ms(driver, case):
    return [float(subprocess.check_output(["node", driver], input=json.dumps(case), text=True))]


def our_ms(case):
    """Python caches a string's UTF-8, so each round gets new strings. The clock is the wall's, as the peer's is."""
    stored, rounds = json.dumps(case["messages"]), case["rounds"]
    fresh = [read_session("s", json.loads(stored)).unwrap() for _ in range(rounds)]
    return median_ms(lambda n: fit_session(fresh[n], case["maxBytes"]).unwrap(), rounds=rounds, clock=time.perf_counter)


def rows():
    home = CACHE / "npm-peer"
    if not (home / "node_modules").exists():
        subprocess.run(["npm", "install", "--silent", "--ignore-scripts", "--prefix", home, NPM_PEER], check=True)
    driver = shutil.copy(Path(__file__).with_name("npm_peer.mjs"), home)
    for name, messages, max_bytes, rounds in (
        ("20 KB of English that fits", chat("english", 20, 1_000), 65_536, 301),
        ("20 KB of Chinese that fits", chat("chinese", 20, 1_000), 65_536, 301),
        ("500 short messages that fit", chat("english", 500, 60), 65_536, 301),
        ("500 KB of Python that fits", chat("python", 100, 5_000), 800_000, 51),
        ("one 5 MB page of HTML", [user(text("html", 5_000_000))], 800_000, 3),
        ("1,000 Chinese messages", chat("chinese", 1_000, 1_000), 800_000, 3),
        ("1,000 English messages", chat("english", 1_000, 1_000), 65_536, 3),
    ):
        case = {"messages": messages, "maxBytes": max_bytes, "rounds": rounds}
        (theirs,), (ours,) = medians(partial(peer_ms, driver, case), partial(our_ms, case), rounds=3)
        yield name, theirs, ours, theirs / ours


def main():
    table("Fitting a session", ["Session", "Peer, ms", "routefit, ms", "Times faster"], rows())
