"""A value that changes over the run."""

import math


class Ramp:
    """From `start` at the first update towards `end` at the run's end, along half a cosine."""

    def __init__(self, who: str, start: float, end: float) -> None:
        self.who = who
        self.start = start
        self.end = end
        self._length = math.inf

    def measure(self, total_steps: int | None) -> None:
        self._length = total_steps or math.inf
        if self.start != self.end and math.isinf(self._length):
            raise ValueError(f"{self.who}: a ramp needs the length of the run, which is unknown. Set max_steps.")

    def at(self, step: int) -> float:
        return self.end + (self.start - self.end) * (1 + math.cos(math.pi * min(1, step / self._length))) / 2
