"""Exponential backoff between retries."""

import random


class Backoff:
    """Delays in seconds, which grow by `factor` from `initial_delay` up to `max_delay`."""

    def __init__(
        self, initial_delay: float, max_delay: float, *, factor: float = 2, jitter: bool = False
    ) -> None:
        """With `jitter`, each delay is shortened at random by up to half."""
        self._initial_delay = self._delay = initial_delay
        self._max_delay = max_delay
        self._factor = factor
        self._jitter = jitter

    def next_delay(self) -> float:
        delay, self._delay = self._delay, min(self._delay * self._factor, self._max_delay)
        return delay * random.uniform(0.5, 1) if self._jitter else delay

    def reset(self) -> None:
        self._delay = self._initial_delay
