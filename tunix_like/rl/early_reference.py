"""Runs the reference's pass over a batch of samples while the host decodes and scores them."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np
from jaxtyping import Float

from tunix_like import profiling
from tunix_like.batching.sequences import Sequences
from tunix_like.devices import hosts
from tunix_like.generate.protocol import Request, Sample
from tunix_like.shapes import pad

LogProbs = Float[np.ndarray, "b t"]


class EarlyReference:
    """Use it as a context around the preparation of one batch, so that no pass outlives that."""

    def __init__(self, score: Callable[[Sequences], LogProbs]) -> None:
        self._score = score
        self._pass: Future[tuple[Sequences, LogProbs]] | None = None

    def __enter__(self) -> None:
        self._pass = None

    def __exit__(self, *_: object) -> None:
        hosts.wait_for_background_work()
        self._pass = None

    def start(self, requests: Sequence[Request], samples: Sequence[Sequence[Sample]]) -> None:
        """Starts scoring each sample after its prompt."""
        sequences = _sequences(requests, samples)

        def run() -> tuple[Sequences, LogProbs]:
            with profiling.phase("reference"):
                return sequences, self._score(sequences)

        # A launch blocks once the device's queue is full, so it takes a thread to stay ahead.
        self._pass = hosts.launch_in_background(run)

    def log_probs(self, sequences: Sequences) -> LogProbs | None:
        """Returns the result, or None if the batch is not the one that was sampled."""
        if not self._pass:
            return None
        sampled, log_probs = self._pass.result()
        return log_probs if sampled.has_same_targets(sequences) else None


def _sequences(requests: Sequence[Request], samples: Sequence[Sequence[Sample]]) -> Sequences:
    counts = [len(group) for group in samples]
    completions = [sample.tokens for group in samples for sample in group]
    starts = np.repeat([len(request.prompt) for request in requests], counts)
    ends = starts + [len(tokens) for tokens in completions]
    columns = np.arange(ends.max())
    mask = (columns >= starts[:, None]) & (columns < ends[:, None])
    prompts = pad([request.prompt for request in requests], np.int32, len(columns))
    token_ids = prompts.repeat(counts, axis=0)
    token_ids[mask] = np.fromiter(itertools.chain.from_iterable(completions), np.int32, mask.sum())
    return Sequences(token_ids, mask, np.repeat(np.arange(len(counts)), counts))
