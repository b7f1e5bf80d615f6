"""The documents' examples run, and their links and test names exist."""

import ast
import re
import shlex
from pathlib import Path

import pytest

from routefit.cli.commands import main

ROOT = Path(__file__).parents[1]
ADRS = sorted(ROOT.glob("ADR/0*.md"))
PAGES = [*ADRS, *(ROOT / folder / "README.md" for folder in (".", "core", "shell", "ADR", "tests/benchmarks"))]
MODELS = {"qwen3": (8_192, 4), "gpt-6.1-sol": (1_050_000, 4), "claude-sonnet-5-6": (1_000_000, 4)}


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@each([page for page in PAGES if blocks(page, "python")])
def test_python_examples_print_what_they_say(page, provider, monkeypatch, capsys):
    provider.models = MODELS
    provider.pages["/v1/models"] = {"data": [{"id": "qwen3", "max_model_len": 8_192}]}
    monkeypatch.chdir(ROOT)
    for name, url in (("OPENAI", provider.url), ("ANTHROPIC", provider.root)):
        monkeypatch.setenv(f"{name}_BASE_URL", url)
        monkeypatch.setenv(f"{name}_API_BASE", url)
        monkeypatch.setenv(f"{name}_API_KEY", "unused")
    monkeypatch.setattr("litellm.suppress_debug_info", True)
    names = {"__name__": "example"}
    for code in blocks(page, "python"):
        exec(code.replace("http://127.0.0.1:8080", provider.root), names)
        assert capsys.readouterr().out.splitlines() == re.findall(r"^ *#> (.*)", code, re.MULTILINE)


@each([ROOT / "README.md", ROOT / "shell/README.md"])
def test_each_example_shows_its_imports(page):
    trees = [list(ast.walk(ast.parse(code))) for code in blocks(page, "python")]
    imports = [{node.name for node in nodes if isinstance(node, ast.alias)} for nodes in trees]
    for nodes, own in zip(trees, imports, strict=True):
        assert {node.id for node in nodes if isinstance(node, ast.Name)} & set().union(*imports) <= own


@each([page for page in PAGES if blocks(page, "console")])
def test_commands_print_what_they_show(page, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    for block in blocks(page, "console"):
        command, _, shown = block.partition("\n")
        assert main(shlex.split(command.partition("routefit ")[2])) == 0
        assert capsys.readouterr().out == shown


@each(PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    assert [link for link in re.findall(r"\]\((?!https:)([^)#]+)", prose) if not (page.parent / link).exists()] == []


@each(ADRS)
def test_an_adr_has_its_sections_is_in_the_index_and_names_real_tests(page):
    text = page.read_text("utf-8")
    sections = re.findall("^## (.*)", text, re.MULTILINE)
    assert sections == ["Problem", "Decision", "Example", "Alternatives", "Consequences", "Tests"]
    assert f"[{page.name[:4]}]({page.name}) {text.splitlines()[0][8:]}" in (ROOT / "ADR/README.md").read_text("utf-8")
    assert re.search(r"^Source: \[`.*`\]\(\.\./(core|shell)/", text, re.MULTILINE)
    assert "#> " in blocks(page, "python")[0]
    for line in text.partition("## Tests")[2].strip().split("\n"):
        path, name = re.fullmatch(r"- `(tests/\S+)::(\w+)`", line).groups()
        assert re.search(rf"^(def {name}\(|{name} = )", (ROOT / path).read_text("utf-8"), re.MULTILINE), line
