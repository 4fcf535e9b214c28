"""Dynamic loss scaling, which keeps gradients in the range of float16.

Micikevicius et al. 2017, arXiv:1710.03740.
"""

from dataclasses import dataclass

INITIAL_SCALE = 2.0**16
LARGEST_SCALE = 2.0**24
SMALLEST_SCALE = 2.0**-4
BACKOFF = 4
GROWTH_INTERVAL = 100


@dataclass
class LossScale:
    """The backward pass multiplies the loss by `value`, and the optimizer divides by it again."""

    value: float = INITIAL_SCALE
    finite_steps: int = 0  # They are counted since the value last changed.

    def lower(self) -> bool:
        """Reacts to an overflow. Returns whether there was a lower scale to try."""
        if self.value <= SMALLEST_SCALE:
            return False
        self.value /= BACKOFF
        self.finite_steps = 0
        return True

    def count_finite_step(self) -> None:
        """Doubles the scale after a stretch without overflow, to keep small gradients above 0."""
        self.finite_steps += 1
        if self.finite_steps >= GROWTH_INTERVAL:
            self.value = min(2 * self.value, LARGEST_SCALE)
            self.finite_steps = 0
