"""The manual's guides are run, and its other commands and its links are checked."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

from dispatch.cli.main import Commands

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [text for kind, text in FENCED.findall(page.read_text()) if kind == language]


def bash(script, directory, **variables):
    """Its output. A command that fails, fails the test."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "TMPDIR": str(directory), **variables}
    done = subprocess.run(
        ["bash", "-e", "-c", script], cwd=directory, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_getting_started_and_the_python_example_run_as_they_are_written(serve, tmp_path):
    install, *steps = blocks(ROOT / "docs/getting-started.md", "sh")
    assert install.endswith("dispatch serve\n")  # the fixture does that, on a port that is free
    config = str(serve(Containers={"CloudVMs": {"TimeoutIdle": "1m"}}).config)

    output = bash("".join(steps), tmp_path, DISPATCH_CONFIG=config)

    assert output.startswith("hello\nmy GPU is 0\n")
    assert "\n6000\n" in output
    assert set(re.findall(r"step-(\d+)", output)) == {str(it) for it in range(10, 201, 10)}
    [example] = blocks(ROOT / "docs/python.md", "python")
    output = bash(f"python -c {shlex.quote(example)}", tmp_path, DISPATCH_CONFIG=config)
    assert output == "0 b'hello\\n'\n"


def commands_of(page):
    """Each `dispatch ...` of its shell blocks and inline code, up to any command that it runs."""
    lines = [
        line for kind in ("sh", "console") for it in blocks(page, kind) for line in it.split("\n")
    ]
    prose = " ".join(FENCED.sub("", page.read_text()).split())
    for text in *lines, *re.findall(r"`([^`]+)`", prose):
        for command in re.findall(r"(?:^|[$|&;(] ?)dispatch ([a-z][^|&;#>]*)", text):
            yield command.partition(" -- ")[0].split()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_and_option_exists(page):
    for name, *words in commands_of(page):
        context = click.Context(Commands())
        command = Commands().get_command(context, name)
        assert command, name
        if isinstance(command, click.Group) and words:
            command = command.commands[words[0]]
        known = {it for param in command.params for it in (*param.opts, *param.secondary_opts)}

        assert set(re.findall(r"(?<![\w-])--[a-z-]+", " ".join(words))) <= {*known, "--help"}, name


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page

        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_index_lists_every_page():
    listed = set(re.findall(r"\]\(([\w-]+\.md)", (ROOT / "docs/index.md").read_text()))

    assert listed == {page.name for page in PAGES} - {"README.md", "index.md"}
