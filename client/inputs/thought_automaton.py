"""Compiles a reasoning format to an automaton over a vocabulary, so that a rank needs no text to follow a thought.

It reads the bytes that the reasoning parser reads, so both find a marker in whichever tokens it comes.
"""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from engine_wire.text.thoughts import ReasoningFormat, ThoughtState

_GAPS = (b"\n", b"\n\n")  # one of these may come before a thought, and one after, where a grammar forbids it


class Place(NamedTuple):
    part: Literal["before", "thought", "after", "answer"]
    pending: bytes = b""  # the start of a marker
    is_spaced: bool = False  # whitespace has come, and nothing else


BEFORE, THOUGHT, AFTER, ANSWER = Place("before"), Place("thought"), Place("after"), Place("answer")
FIRST_PLACES = (BEFORE, THOUGHT, AFTER, ANSWER)  # the first states, in order


class AutomatonCompiler:
    def __init__(self, form: ReasoningFormat, pieces: Mapping[int, bytes], added_ids: Collection[int]) -> None:
        """`pieces` has the text of each token. With `has_channels`, a grammar's answer begins after its header."""
        self._starts, self._ends = (tuple(map(str.encode, each)) for each in (form.starts, form.ends))
        self._headers = (form.answer_start.encode(),) if form.has_channels else ()
        self._padding, self._added_ids = form.padding.encode(), added_ids
        self._pieces = _involved(pieces, (*self._starts, *self._headers), self._ends)
        self._targets = functools.cache(self._find_targets)

    def compile(self, *, forces_header: bool) -> list[ThoughtState]:
        """Return the states. Without `forces_header`, the grammar writes the answer's header itself."""
        numbers = {place: number for number, place in enumerate(FIRST_PLACES)}
        places, states = list(numbers), []
        for place in places:  # which grows
            targets = self._targets(place)
            for target in targets.values():
                if numbers.setdefault(target, len(places)) == len(places):
                    places.append(target)
            moves = {token_id: numbers[target] for token_id, target in targets.items()}
            if place.part == "thought":
                states.append(self._thinking(place, targets, moves))
            elif place.part == "answer":
                states.append(ThoughtState(False, moves, numbers[ANSWER]))
            else:
                states.append(self._waiting(place, targets, moves, self._headers if forces_header else ()))
        return states

    def _find_targets(self, place: Place) -> dict[int, Place]:
        """Return where each token leads, except those that lead where all other text does."""
        pieces, pending, is_thought = self._pieces, place.pending, place.part == "thought"
        targets = self._targets(THOUGHT) if is_thought and pending else {}
        if pending:  # which matters only to a token that goes on with it, or with its end
            markers, endings = (
                (*self._starts, *self._ends, *self._headers),
                [pending[at:] for at in range(len(pending))],
            )
            firsts = {each[len(part) :][:1] for each in markers for part in endings if each.startswith(part)}
            pieces = {token_id: piece for token_id, piece in pieces.items() if not piece or piece[:1] in firsts}
        targets = targets | {token_id: self._after(place, piece) for token_id, piece in pieces.items()}
        return {each: target for each, target in targets.items() if target != (THOUGHT if is_thought else ANSWER)}

    def _after(self, place: Place, piece: bytes) -> Place:
        if place.part == "answer" or not piece:
            return place
        text = place.pending + piece
        if place.part == "thought":
            if found := [(at, end) for end in self._ends if (at := text.find(end)) >= 0]:
                at, end = min(found)
                return self._after(AFTER, text[at + len(end) :])
            endings = (text[at:] for at in range(len(text)))
            return Place("thought", next((each for each in endings if _begins(each, self._ends)), b""))
        if not (text := text.lstrip()):
            return Place(place.part, is_spaced=True)
        if start := next(filter(text.startswith, self._starts), None):
            return self._after(THOUGHT, text[len(start) :])
        return Place(place.part, text) if _begins(text, (*self._starts, *self._headers)) else ANSWER

    def _thinking(self, place: Place, targets: dict[int, Place], moves: dict[int, int]) -> ThoughtState:
        rest = next(end for end in self._ends if end.startswith(place.pending))[len(place.pending) :]
        # A model knows its end marker best as the added token, so that comes even after text that begins like it.
        added = [each for each in self._spelling(self._ends[0])[:1] if each in self._added_ids]
        closers = (*(each for each in added if len(place.pending) < len(self._pieces[each])), *self._spelling(rest))
        ending = {each: place.pending + self._pieces[each] for each in targets if targets[each].part != "thought"}
        overruns = (each for each, text in ending.items() if not text.rstrip(self._padding).endswith(self._ends))
        return ThoughtState(True, moves, FIRST_PLACES.index(THOUGHT), closers, overruns=tuple(overruns))

    def _waiting(
        self, place: Place, targets: dict[int, Place], moves: dict[int, int], headers: tuple[bytes, ...]
    ) -> ThoughtState:
        """Return a state in which a thought may still open."""
        pending, offers, lead_ins = place.pending, set[int](), set[int]()
        for marker in (*(self._starts if place.part == "before" else ()), *headers):
            if marker.startswith(pending):
                rest = marker[len(pending) :]
                spelling = self._spelling(rest)
                offers.update(spelling[:1] if spelling and spelling[0] in self._added_ids else spelling)
                if marker in headers:
                    lead_ins.update(each for each in spelling if self._pieces[each] == rest)
                elif pending:
                    offers.update(each for each in targets if self._pieces[each].rstrip() == rest)
        if place in (BEFORE, AFTER) and not self._headers:
            gaps = {each for each in targets if self._pieces[each] in _GAPS}
            offers |= gaps
            lead_ins |= gaps if place == AFTER else set()

        def is_opening(at: Place) -> bool:
            """Without channels, what begins like a start marker may yet be an answer."""
            return at.part == "thought" or bool(at.pending and self._headers and not _begins(at.pending, self._headers))

        is_uncommitted = not pending or _begins(pending, self._headers)
        return ThoughtState(
            False,
            moves,
            FIRST_PLACES.index(ANSWER),
            reopeners=tuple(each for each in targets if is_uncommitted and is_opening(targets[each])),
            offers=tuple(sorted(offers)),
            lead_ins=frozenset(lead_ins),
            needs_header=bool(headers and offers),
        )

    def _spelling(self, text: bytes) -> tuple[int, ...]:
        """Return the tokens with which the text can begin, the longest first. Of equals, a byte fallback is last."""
        found = (each for each, piece in self._pieces.items() if piece and text.startswith(piece))
        return tuple(sorted(found, key=lambda each: (len(self._pieces[each]), each), reverse=True))


def _begins(text: bytes, markers: tuple[bytes, ...]) -> bool:
    """Return whether the text is the start of a marker, and not all of it."""
    return any(marker.startswith(text) and marker != text for marker in markers)


def _involved(pieces: Mapping[int, bytes], openers: tuple[bytes, ...], ends: tuple[bytes, ...]) -> dict[int, bytes]:
    """Select the tokens that are blank, or can hold part of a marker. All others have one effect."""
    markers = (*openers, *ends)
    inner = {each[start:stop] for each in markers for stop in range(len(each) + 1) for start in range(stop + 1)}
    tails = tuple(each[at:] for each in markers for at in range(len(each)))
    heads = tuple(each[:at] for each in ends for at in range(1, len(each)))
    whole = re.compile(b"|".join(map(re.escape, markers)))

    def is_involved(piece: bytes) -> bool:
        is_inside = piece in inner or piece.lstrip() in inner
        return is_inside or piece.startswith(tails) or piece.endswith(heads) or bool(whole.search(piece))

    return {token_id: piece for token_id, piece in pieces.items() if is_involved(piece)}
