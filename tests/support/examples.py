"""The examples in the README and the other pages, as they are written there."""

import re
import shlex
import textwrap
from dataclasses import dataclass

from tests.support.servers import ROOT

PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
}
_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_LAUNCHER = re.compile(r"(?:\./launch\.sh|lockstep|(?:\.venv/bin/)?python -m launcher)(?= |$)")


@dataclass(frozen=True)
class Example:
    page: str
    line: int
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def words(self):
        """The command's words, up to any pipe or redirection."""
        words = shlex.split(self.text, comments=True)
        return words[: next((n for n, word in enumerate(words) if word in ("|", ">", "&")), None)]

    @property
    def launcher_arguments(self):
        """The launcher's arguments, subcommand first, or None if this runs another program."""
        if not (program := _LAUNCHER.match(self.text)):
            return None
        words = self.words[len(program[0].split()) :]
        return words if words and not words[0].startswith("-") else ["serve", *words]

    @property
    def promises(self):
        """The output that the example's comments promise."""
        return re.findall(r'# prints "(.*)"', self.text)


def blocks(*languages):
    return [
        Example(page, text.count("\n", 0, block.start(2)) + 1, textwrap.dedent(block[2]))
        for page, text in PAGES.items()
        for block in _FENCE.finditer(text)
        if block[1] in languages
    ]


def languages():
    return {block[1] for text in PAGES.values() for block in _FENCE.finditer(text)}


def commands():
    return [
        Example(block.page, block.line + block.text.count("\n", 0, line.start()), line[0].replace("\\\n", ""))
        for block in blocks("sh", "bash")
        for line in re.finditer(r"^[^#\n](?:\\\n|.)*", block.text, re.MULTILINE)
    ]


def launcher_commands_in_prose():
    return [
        Example(page, text.count("\n", 0, span.start()) + 1, span[1])
        for page, text in PAGES.items()
        for span in re.finditer(rf"`({_LAUNCHER.pattern} [^`\n]+)`", text)
    ]
