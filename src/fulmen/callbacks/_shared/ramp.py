"""This file holds a value that changes over the run."""

import math
from collections.abc import Callable


class Ramp:
    """`Ramp` moves a value from `start` at the first update towards `end` at the run's end, along half a cosine."""

    def __init__(self, who: str, start: float, end: float) -> None:
        self.who = who
        self.start = start
        self.end = end
        self._length = math.inf

    def __str__(self) -> str:
        return f"{self.start}, {self.end}"

    def measure(self, total_steps: int | None) -> None:
        self._length = total_steps or math.inf
        if self.start != self.end and math.isinf(self._length):
            raise ValueError(f"{self.who}: a ramp needs the length of the run, which is unknown. Set max_steps.")

    def at(self, step: int) -> float:
        return self.end + (self.start - self.end) * (1 + math.cos(math.pi * min(1, step / self._length))) / 2


class GivenRamp(Ramp):
    """`GivenRamp` follows the user's function of the step and the run's total steps, whose values lie from 0 to 1."""

    def __init__(self, who: str, function: Callable[[int, int | None], float]) -> None:
        super().__init__(who, 0, 0)
        self.function = function
        self._total_steps: int | None = None

    def __str__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def measure(self, total_steps: int | None) -> None:
        self._total_steps = total_steps
        try:
            self.at(0)
        except TypeError as error:
            problem = f"{self.who}: it is called with (step, total_steps), and failed: {error}."
            if total_steps is None:
                problem += " The run's length is unknown, so total_steps is None: set max_steps."
            raise ValueError(problem) from error

    def at(self, step: int) -> float:
        if not 0 <= (value := float(self.function(step, self._total_steps))) <= 1:
            raise ValueError(f"{self.who}: must be from 0 to 1, and is {value} at step {step}.")
        return value
