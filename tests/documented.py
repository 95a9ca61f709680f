"""Runs the commands on a page of the docs, as its reader would."""

import re
import shlex

from tests.support import ROOT, command

STARTS_RAY = ("surg sweep", "surg demo", "surg cluster")  # these always get a process of their own


def blocks(page, languages=("sh", "bash", "shell", "console", "")):
    text = (ROOT / page).read_text("utf-8")
    fenced = re.findall(r"^ *```(\w*)\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL)
    return [block for language, block in fenced if language in languages]


def commands(page, languages=("sh", "bash", "shell", "console")):
    """Return each line of the page's shell blocks, without prompts and comments."""
    lines = "".join(blocks(page, languages)).replace("\\\n", " ").splitlines()
    cleaned = (re.sub(r"^\$ |(^|\s)#.*", "", line.strip()).strip() for line in lines)
    return [line for line in cleaned if line]


def follow(page, cwd, *, skip=(), append=None, in_process=None, **variables):
    """Run the page's commands in order, and return what each printed. All must succeed.

    `skip` holds the starts of lines to leave out. `append` maps the start of a line to words that
    are added to it, to make it quick. `in_process(*words)` runs `surg` without a new process.
    """
    lines = commands(page)
    append = append or {}
    printed = {}
    for start in (*skip, *append):
        assert any(line.startswith(start) for line in lines), f"{page} has no '{start}'"
    for line in lines:
        if line.startswith(tuple(skip)):
            continue
        added = [str(w) for start, words in append.items() if line.startswith(start) for w in words]
        if in_process and line.startswith("surg ") and not line.startswith(STARTS_RAY):
            printed[line] = in_process(*shlex.split(line)[1:], *added).out
        else:
            script = f"{line} {shlex.join(added)}"
            printed[line] = command(
                "bash", "-euo", "pipefail", "-c", script, cwd=cwd, **variables
            ).stdout
    assert printed, f"{page} has no commands"
    return printed
