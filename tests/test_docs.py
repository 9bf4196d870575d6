"""Holds the manual's links, and the paths that it and the source cite, to the files that exist."""

import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "engines/README.md", *MANUAL]
CODE_FOLDERS = ("rvit_deploy", "tests", "benchmarks", "scripts", "export")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def read(path):
    return path.read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"^```.*?^```", "", read(page), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def resolves(link, folder, page=None):
    name, _, anchor = link.partition("#")
    target = folder / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_every_link_and_anchor_resolves(page):
    assert [link for link in links(page) if not resolves(link, page.parent, page)] == []


@each_page
def test_the_code_that_a_page_cites_exists(page):
    cited = re.findall(rf"(?<![\w/.-])(?:{'|'.join(CODE_FOLDERS)})/[\w/]*(?:\.\w+)?", read(page))
    assert [path for path in cited if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert set(MANUAL) - listed == set()


def test_the_pages_that_the_source_cites_exist():
    sources = [ROOT / name for name in ("Dockerfile", "Makefile", "pyproject.toml", ".ci/run")]
    sources += [path for folder in CODE_FOLDERS for path in (ROOT / folder).rglob("*.py")]
    pattern = re.compile(r"(?<![\w/])docs/[\w/-]+\.\w+(?:#[\w-]+)?")
    cited = [(source, link) for source in sources for link in pattern.findall(read(source))]
    assert cited
    assert [(source, link) for source, link in cited if not resolves(link, ROOT)] == []


def test_the_development_page_shows_the_layers_of_the_contract():
    contracts = tomllib.loads(read(ROOT / "pyproject.toml"))["tool"]["importlinter"]["contracts"]
    (layers,) = (contract["layers"] for contract in contracts if contract["type"] == "layers")
    section = read(ROOT / "docs/development.md").partition("\n## Layers")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    assert [" | ".join(re.findall(r"`(\w+)", cell)) for cell in cells] == layers


def test_the_modules_that_the_development_page_cites_exist():
    cited = re.findall(r"`([\w/]+\.py)`", read(ROOT / "docs/development.md"))
    assert cited
    missing = [
        path for path in cited if not any((top / path).exists() for top in (ROOT, ROOT / "rvit_deploy"))
    ]
    assert [path for path in missing if "NAME" not in path] == []
