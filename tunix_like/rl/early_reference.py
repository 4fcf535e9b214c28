"""Runs the reference's pass over a batch of samples while the host decodes and scores them."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from tunix_like import profiling
from tunix_like.batching.trie import Sequences
from tunix_like.devices import hosts
from tunix_like.generate.protocol import Request, Sample
from tunix_like.shapes import pad


class EarlyReference:
    """Use it as a context around one batch's preparation, so that no pass outlives that."""

    def __init__(self, score: Callable[[Sequences], np.ndarray]) -> None:
        self._score = score
        self._pass: Future[tuple[Sequences, np.ndarray]] | None = None

    def __enter__(self) -> None:
        self._pass = None

    def __exit__(self, *_: Any) -> None:
        hosts.wait_for_earlier_programs()
        self._pass = None

    def start(self, requests: Sequence[Request], samples: Sequence[Sequence[Sample]]) -> None:
        sequences = _sequences(requests, samples)

        def run() -> tuple[Sequences, np.ndarray]:
            with profiling.phase("reference"):
                return sequences, self._score(sequences)

        # Launching blocks once the device's queue is full, so it takes a thread to stay ahead of the device.
        self._pass = hosts.launch_in_background(run)

    def log_probs(self, sequences: Sequences) -> np.ndarray | None:
        """The reference's log-probs for a batch, or None if it is not the one that was sampled."""
        if not self._pass:
            return None
        sampled, log_probs = self._pass.result()
        return log_probs if sampled.has_rows_of(sequences) else None


def _sequences(requests: Sequence[Request], samples: Sequence[Sequence[Sample]]) -> Sequences:
    counts = [len(group) for group in samples]
    starts = np.repeat([len(request.prompt) for request in requests], counts)
    ends = starts + [len(sample.tokens) for group in samples for sample in group]
    columns = np.arange(ends.max())
    mask = (columns >= starts[:, None]) & (columns < ends[:, None])
    token_ids = pad([request.prompt for request in requests], np.int32, len(columns)).repeat(
        counts, 0
    )
    tokens = itertools.chain.from_iterable(sample.tokens for group in samples for sample in group)
    token_ids[mask] = np.fromiter(tokens, np.int32, mask.sum())
    return Sequences(token_ids, mask, np.repeat(np.arange(len(counts)), counts))
