"""Finds markers in text that arrives in chunks, in time linear in the text."""

from collections.abc import Iterable, Iterator, Sequence

_SLICE_CHARS = 1024


def slices(text: str) -> Iterator[str]:
    """Cut up a long text, since each marker that is found makes a copy of the rest."""
    return (text[at : at + _SLICE_CHARS] for at in range(0, len(text), _SLICE_CHARS))


def split_at_marker(text: str, markers: Sequence[str]) -> tuple[str, str, str]:
    """Partition the text at its first marker. With none, the last part is the end that may be the start of one."""
    if found := [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]:
        at, marker = min(found)
        return text[:at], marker, text[at + len(marker) :]
    firsts = [marker[0] for marker in markers]
    for at in range(max(0, len(text) - max(map(len, markers))), len(text)):
        if text[at] in firsts and may_begin(text[at:], markers):
            return text[:at], "", text[at:]
    return text, "", ""


def may_begin(text: str, markers: Iterable[str]) -> bool:
    """Return whether the text starts with a marker, or would with more text."""
    return any(marker.startswith(text) or text.startswith(marker) for marker in markers)


class Trimmer:
    """Drops some characters from both ends of a text. Those at the end of a chunk wait for what follows."""

    def __init__(self, characters: str | None = None, *, has_begun: bool = False) -> None:
        self._characters = characters  # whitespace by default
        self._has_begun = has_begun
        self._held: list[str] = []

    def push(self, text: str) -> str:
        if not self._has_begun:
            text = text.lstrip(self._characters)
        if not (kept := text.rstrip(self._characters)):
            self._held.append(text)
            return ""
        released, self._held, self._has_begun = "".join(self._held), [text[len(kept) :]], True
        return released + kept
