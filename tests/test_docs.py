"""The manual against the product."""

import re

import click
import pytest

from provisioner.cli.root import provision as root
from tests.support.needs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_command_and_option_is_in_the_manual():
    words = set(re.findall(r"[\w-]+", " ".join(page.read_text() for page in PAGES)))
    context = click.Context(root)
    names = root.list_commands(context)
    assert "ls" in names and set(names) <= words
    for command in (root, *(root.get_command(context, name) for name in names)):
        options = [each for each in command.params if isinstance(each, click.Option) and not each.hidden]
        assert [each.opts for each in options if not words & set(each.opts)] == [], command.name


def test_the_python_example_holds():
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)[1]
    assert "assert " in example
    exec(example, {})
