"""Dynamic loss scaling, which keeps gradients in the range of float16 (Micikevicius et al., arXiv:1710.03740)."""

from dataclasses import dataclass

INITIAL_SCALE = 2.0**16
LARGEST_SCALE = 2.0**24
SMALLEST_SCALE = 2.0**-4
BACKOFF = 4
GROWTH_INTERVAL = 100


@dataclass
class LossScale:
    """The loss is multiplied by `value` for the backward pass, and the float32 gradient is then divided by it."""

    value: float = INITIAL_SCALE
    finite_steps: int = 0  # since the value last changed

    def lower(self) -> bool:
        """Reacts to an overflow. Returns whether there is a lower scale to try."""
        if self.value <= SMALLEST_SCALE:
            return False
        self.value, self.finite_steps = self.value / BACKOFF, 0
        return True

    def count_finite_step(self) -> None:
        """Doubles the scale after a stretch without overflow, so that small gradients are not rounded to zero."""
        self.finite_steps += 1
        if self.finite_steps >= GROWTH_INTERVAL:
            self.value, self.finite_steps = min(2 * self.value, LARGEST_SCALE), 0
