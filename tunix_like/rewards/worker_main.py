"""The program that a reward worker runs. `worker_process.py` is the other end.

It may run in another Python environment, so it imports nothing of this package. Its standard input
is a socket, on which it reads a line of JSON and answers with one: {"result": ...} or
{"error": ...}. The first line is the set-up, whose "kind" picks the handler of all later lines.
Before an answer it may send empty lines, each of which says that it has begun to import a module.
"""

import asyncio
import base64
import inspect
import json
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Handler = Callable[[Any], object]
# "src" is the source, "mt" its translation, and "ref" a reference, if there is one.
Segment = dict[str, str]

STDIN = 0
METRICX_SCORE_TOKEN = 250089  # <extra_id_10>
METRICX_MAX_TOKENS = 1536
METRICX_WORST_SCORE = 25


def unpack(text: str) -> Any:
    return pickle.loads(base64.b64decode(text))


def function_handler(fn: str, paths: list[str]) -> Handler:
    """Returns a handler that calls a pickled reward function on pickled keyword arguments."""
    sys.path[:] = paths
    reward_fn = unpack(fn)
    # All calls share one loop, since clients stay bound to the loop that first used them.
    loop = asyncio.new_event_loop()

    def score(arguments: str) -> object:
        result = reward_fn(**unpack(arguments))
        return loop.run_until_complete(result) if inspect.isawaitable(result) else result

    return score


def comet_handler(model: str, batch_size: int, device: str) -> Handler:
    """Returns a handler that gives each segment's COMET score."""
    import comet

    path = Path(model)
    if path.is_file():
        checkpoint = path
    elif path.is_dir():
        checkpoint = path / "checkpoints/model.ckpt"
    else:
        checkpoint = comet.download_model(model)
    scorer = comet.load_from_checkpoint(str(checkpoint))

    def score(segments: list[Segment]) -> list[float]:
        if scorer.requires_references() and "ref" not in segments[0]:
            raise ValueError(
                f"{model} needs references. Give an answer column, or use a model that does not."
            )
        prediction = scorer.predict(
            segments,
            batch_size=batch_size,
            gpus=1 if device == "cuda" else 0,
            accelerator=device,
            progress_bar=False,
            num_workers=0,
        )
        return [float(value) for value in prediction.scores]

    return score


def metricx_input(segment: Segment) -> str:
    text = f"source: {segment['src']} candidate: {segment['mt']}"
    if "ref" in segment:
        text += f" reference: {segment['ref']}"
    return text


def metricx_handler(model: str, tokenizer: str, batch_size: int, device: str) -> Handler:
    """Returns a handler that gives each segment's MetricX-24 error score.

    MetricX-24 is an mT5. Its score is one token's logit at the first step of decoding, clipped to
    between 0 and 25.
    """
    import torch
    import transformers

    mt5_tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)
    mt5 = transformers.MT5ForConditionalGeneration.from_pretrained(model).to(device).eval()

    def score_batch(token_ids: list[list[int]]) -> list[float]:
        batch = mt5_tokenizer.pad({"input_ids": token_ids}, return_tensors="pt").to(device)
        with torch.inference_mode():
            start_tokens = torch.zeros_like(batch["input_ids"][:, :1])
            logits = mt5(**batch, decoder_input_ids=start_tokens).logits  # [B, 1, V]
        return logits[:, 0, METRICX_SCORE_TOKEN].float().clamp(0, METRICX_WORST_SCORE).tolist()

    def score(segments: list[Segment]) -> list[float]:
        texts = [metricx_input(segment) for segment in segments]
        encoded = mt5_tokenizer(texts, max_length=METRICX_MAX_TOKENS, truncation=True)
        token_ids = [ids[:-1] for ids in encoded["input_ids"]]  # it was trained without EOS
        scores: list[float] = []
        for start in range(0, len(token_ids), batch_size):
            scores += score_batch(token_ids[start : start + batch_size])
        return scores

    return score


# By the set-up's "kind". Each takes the set-up's other entries as its keyword arguments.
HANDLER_FACTORIES: dict[str, Callable[..., Handler]] = {
    "function": function_handler,
    "comet": comet_handler,
    "metricx": metricx_handler,
}


class Connection:
    """The socket to the training process, kept out of the reach of the scoring code."""

    def __init__(self) -> None:
        self._requests = os.fdopen(os.dup(STDIN))
        self._replies = os.fdopen(os.dup(STDIN), "w")
        self._pid = os.getpid()
        # Scoring code that reads its standard input must not take the lines of the protocol.
        os.dup2(os.open(os.devnull, os.O_RDONLY), STDIN)
        os.register_at_fork(after_in_child=self._disconnect)

    def _disconnect(self) -> None:
        """Keeps a fork of the worker from holding the socket open after the worker has died."""
        os.dup2(STDIN, self._requests.fileno())  # the standard input is /dev/null by now
        os.dup2(STDIN, self._replies.fileno())

    def lines(self) -> Iterator[str]:
        return iter(self._requests)

    def send(self, line: str) -> None:
        if os.getpid() == self._pid:  # a fork must not answer as well
            print(line, file=self._replies, flush=True)


class ImportReporter:
    """An import hook that reports each new module, so that slow imports aren't taken for a hang."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._seen: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Finds nothing, so that Python goes on to its usual finders."""
        if name not in self._seen and threading.current_thread() is threading.main_thread():
            self._seen.add(name)
            self._connection.send("")


def as_json(value: Any) -> object:
    """Converts a value that JSON has no form for. The other end refuses what is not a number."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return float(value) if hasattr(value, "__float__") else repr(value)


def serve() -> None:
    """Answers the set-up, and then each request, until the socket is closed."""
    connection = Connection()
    sys.meta_path.insert(0, ImportReporter(connection))
    handler: Handler | None = None
    for line in connection.lines():
        message = json.loads(line)
        try:
            if handler is None:
                make_handler = HANDLER_FACTORIES[message.pop("kind")]
                handler = make_handler(**message)
                result = None
            else:
                result = handler(message)
            reply = json.dumps({"result": result}, default=as_json)
        except Exception as error:
            reply = json.dumps({"error": f"{type(error).__name__}: {error}"})
        connection.send(reply)


def main() -> None:
    try:
        serve()
    except BaseException:
        traceback.print_exc(limit=0)
    finally:
        os._exit(1)  # this does not wait for threads that the scoring code has started


if __name__ == "__main__":
    main()
