"""`parsers` needs only the standard library, and its page's examples work."""

import ast
import re
import shutil
import subprocess
import sys

import parsers
from parsers import CALL_FORMATS, Call, Content, Format, detect
from parsers.families import calls
from runner.models.card_reader import read_card
from tests.parsers import test_conformance as conformance
from tests.support.models import ROOT

PAGE = (ROOT / "docs" / "parsers.md").read_text()


def examples(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGE, re.DOTALL | re.MULTILINE)


def test_only_the_standard_library_is_imported():
    imported = set()
    for path in (ROOT / "parsers").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    assert imported - sys.stdlib_module_names == {"parsers"}


def test_the_folder_alone_runs_the_first_example(tmp_path):
    shutil.copytree(ROOT / "parsers", tmp_path / "parsers")
    (tmp_path / "example.py").write_text(examples("python")[0])
    without_packages = [sys.executable, "-S", "-E", "example.py"]
    printed = subprocess.check_output(without_packages, cwd=tmp_path, text=True)
    assert printed == examples("text")[0]


def test_the_page_names_every_export_and_format():
    names = [*parsers.__all__, *CALL_FORMATS, *parsers.REASONING_FORMATS]
    assert [name for name in names if not re.search(rf"`{name}[`(]", PAGE)] == []


def test_the_example_of_a_new_family(monkeypatch, tmp_path):
    _, source, rows = examples("python")
    monkeypatch.setitem(CALL_FORMATS, "acme", eval(f"{{{source}}}", vars(calls))["acme"])

    [(format, rows)] = eval(f"{{{rows}}}", vars(conformance)).items()
    for _, fields in rows:
        conformance.test_row(format, *fields)
    assert {type(event) for _, fields in rows for event in fields[1]} == {Content, Call}

    assert detect([], "<|use|>{{ name }} {{ arguments }}<|used|>") == Format(None, "acme")
    (tmp_path / "Acme-7B.toml").write_text(examples("toml")[0])
    assert read_card(tmp_path / "Acme-7B.toml").tooling.format == "acme"
