import re
import subprocess
import sys
from pathlib import Path

import pytest


def test_a_user_s_type_checker_sees_responses_attempts_and_failures(tmp_path):
    pytest.importorskip("mypy")
    source = Path(__file__).with_name("user_program.txt").read_text()
    (tmp_path / "program.py").write_text(source)
    command = [sys.executable, "-m", "mypy", "--config-file=", "--strict", "--follow-imports=silent", "program.py"]
    report = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path).stdout
    wrong = {number for number, line in enumerate(source.split("\n"), 1) if line.endswith("  # wrong")}
    assert set(map(int, re.findall(r"program\.py:(\d+): error", report))) == wrong, report
