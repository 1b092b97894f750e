"""A request's prompt as the KV cache holds it. Places in it are slots: positions, plus those of any cross-attention.

An image that is attended to fills whole blocks before the first token, and has a row to itself. An inline image is
encoded by the row that reaches it. Ranks keep the result until the next plan, so a chunk may end in the middle of it.
"""

import bisect
import itertools

from engine_wire.messages.client_messages import Request
from engine_wire.model.images import Image


class Prompt:
    def __init__(self, request: Request) -> None:
        images = self._images = request.images
        self.offset = request.num_image_slots  # the slot of position 0
        self.token_ids = (0,) * self.offset + request.prompt_token_ids
        self.attended = tuple((image.position, image.num_tiles) for image in images) if self.offset else ()
        self._starts = [image.position for image in images]
        if self.offset:
            self._starts = [0, *itertools.accumulate(image.num_slots for image in images[:-1])]
        self._ends = [start + image.num_slots for start, image in zip(self._starts, images, strict=True)]
        self.images_end = max(self._ends, default=0)

    def digests_in(self, start: int, end: int) -> list[tuple[int, bytes]]:
        """Of the images that bear on these slots, each with its first slot."""
        return [(self._starts[index], self._images[index].digest) for index in self._overlapping(start, end)]

    def resumable(self, num_slots: int) -> int:
        """The most of them after which computing can go on. An image that is attended to is stored whole."""
        return num_slots if num_slots >= self.offset else self._starts[bisect.bisect(self._ends, num_slots)]

    def cut(self, start: int, end: int, budget: int, *, was_in_last_plan: bool) -> tuple[int, tuple[Image, ...]]:
        """Where a row that could reach `end` does end, and the images that it encodes.

        An image is taken if any budget is left at its first token. It may overdraw that, or a large one never runs.
        """
        if start < self.offset:
            index = self._starts.index(start)
            return self._ends[index], (self._images[index],)
        taken = []
        for index in self._overlapping(start, end):
            num_before = self._starts[index] - start
            if num_before >= budget:
                end = self._starts[index]
                break
            if num_before >= 0 or not was_in_last_plan:
                taken.append(self._images[index])
                budget = max(budget - taken[-1].cost, 0)
        return end, tuple(taken)

    def _overlapping(self, start: int, end: int) -> range:
        return range(bisect.bisect(self._ends, start), bisect.bisect_left(self._starts, end))
