"""The manual's specs, Python and links are real."""

import re
import shutil
from pathlib import Path

import pytest

from support import ROOT, command

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("text", blocks("spec.md", "toml"), ids=lambda text: text.split("\n")[0])
def test_the_specs_validate(text):
    Path("s.toml").write_text(
        text if "[frameworks" not in text else f'model.preset = "bert_base"\n{text}'
    )
    assert command("validate", "s.toml", "--json").json["ops"]


def test_the_python_example_runs(capsys):
    shutil.copytree(ROOT / "specs", "specs")
    example, *_ = blocks("python.md", "python")
    exec(example, {})
    assert capsys.readouterr().out.startswith("6738415616")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (target or page.name)).read_text()
        titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles
        ]
