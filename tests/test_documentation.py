"""The manual's Python examples run, its commands parse, and its links and paths resolve."""

import importlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import tyro

from scenes.common.constraints import check_constraints

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
# A block that imports one of these needs a package that is not among the test dependencies.
THIRD_PARTY_IMPORT = re.compile(r"^from (lerobot|openpi_client)\b", re.M)


def list_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.M | re.S)


def list_commands(page):
    script = "".join(list_code_blocks(page, "sh")).replace("\\\n", " ")
    for name, value in re.findall(r'^(\w+)="(.*)"$', script, re.M):
        script = script.replace(f"${name}", value)
    return re.findall(r"python -m (harness\.\S+)(.*)", script)


def list_anchors(text):
    headings = re.findall(r"^#+ (.*)", text, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if list_code_blocks(page, "python")])
def test_python_examples_run(page, dataset, tmp_path):
    blocks = [b for b in list_code_blocks(page, "python") if not THIRD_PARTY_IMPORT.search(b)]
    if not blocks:
        pytest.skip("the page's examples need a third-party client")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/houses").symlink_to(dataset)
    (tmp_path / "example.py").write_text("\n".join(blocks), "utf-8")
    result = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.parametrize("page", [page for page in PAGES if list_commands(page)])
def test_command_flags_parse(page):
    for module, arguments in list_commands(page):
        flags_class = importlib.import_module(module).Flags
        flags = tyro.cli(flags_class, args=shlex.split(arguments, comments=True))
        check_constraints(flags)


@pytest.mark.parametrize("page", PAGES)
def test_links_and_source_paths_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        assert not anchor or anchor in list_anchors(path.read_text("utf-8")), f"{target}#{anchor}"
    packages = "agents|harness|policies|reports|scenes|tests"
    for path in re.findall(rf"`((?:{packages})/[\w/]+\.py)`", PAGES[page]):
        assert (ROOT / path).exists(), path
