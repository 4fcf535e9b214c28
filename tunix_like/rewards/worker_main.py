"""The program that a reward worker runs. It may run in another environment, so it imports nothing of this package.

Its standard input is a socket, on which it reads a line of JSON and answers with one: first the set-up, and then each
request. Before an answer it may send empty lines, each of which says that it has begun to import a module.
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
from collections.abc import Callable
from pathlib import Path
from typing import Any

Handler = Callable[[Any], Any]
Segments = list[dict[str, str]]  # each has "src", "mt" and perhaps "ref"

METRICX_SCORE_TOKEN = 250089  # <extra_id_10>


def unpack(text: str) -> Any:
    return pickle.loads(base64.b64decode(text))


def function(fn: str, paths: list[str]) -> Handler:
    sys.path[:] = paths
    call = unpack(fn)
    loop = (
        asyncio.new_event_loop()
    )  # one for all calls, since clients stay bound to the loop that first used them

    def score(arguments: str) -> Any:
        result = call(**unpack(arguments))
        return loop.run_until_complete(result) if inspect.isawaitable(result) else result

    return score


def comet(model: str, batch_size: int, device: str) -> Handler:
    import comet as library

    path = Path(model)
    checkpoint = (
        path
        if path.is_file()
        else path / "checkpoints/model.ckpt"
        if path.is_dir()
        else library.download_model(model)
    )
    scorer = library.load_from_checkpoint(str(checkpoint))

    def score(segments: Segments) -> list[float]:
        if scorer.requires_references() and "ref" not in segments[0]:
            raise ValueError(
                f"{model} needs references. Give an answer column, or use a model that does not."
            )
        options = {
            "gpus": int(device == "cuda"),
            "accelerator": device,
            "progress_bar": False,
            "num_workers": 0,
        }
        return [
            float(value)
            for value in scorer.predict(segments, batch_size=batch_size, **options).scores
        ]

    return score


def metricx(model: str, tokenizer: str, batch_size: int, device: str) -> Handler:
    """MetricX-24 is an mT5 whose first decoded logit of one token, kept within 0 to 25, is the error score."""
    import torch
    import transformers

    codec = transformers.AutoTokenizer.from_pretrained(tokenizer)
    network = transformers.MT5ForConditionalGeneration.from_pretrained(model).to(device).eval()

    def score(segments: Segments) -> list[float]:
        texts = [
            f"source: {s['src']} candidate: {s['mt']}"
            + (f" reference: {s['ref']}" if "ref" in s else "")
            for s in segments
        ]
        ids = [
            row[:-1] for row in codec(texts, max_length=1536, truncation=True)["input_ids"]
        ]  # trained without EOS
        errors: list[float] = []
        for start in range(0, len(ids), batch_size):
            batch = codec.pad(
                {"input_ids": ids[start : start + batch_size]}, return_tensors="pt"
            ).to(device)
            with torch.inference_mode():
                logits = network(
                    **batch, decoder_input_ids=torch.zeros_like(batch["input_ids"][:, :1])
                ).logits
            errors += logits[:, 0, METRICX_SCORE_TOKEN].float().clamp(0, 25).tolist()
        return errors

    return score


class ImportReporter:
    """An import hook that finds nothing, but reports each new module, so that a slow import is not taken for a hang."""

    def __init__(self, report: Callable[[], None]) -> None:
        self._report = report
        self._seen: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name not in self._seen and threading.current_thread() is threading.main_thread():
            self._seen.add(name)
            self._report()


def as_json(value: Any) -> Any:
    """What JSON has no spelling for. The other end refuses whatever is no number."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return float(value) if hasattr(value, "__float__") else repr(value)


def serve() -> None:
    # Whatever the scoring code prints or reads must not touch the lines of the protocol.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(0), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # Nor may a process that it forks answer, or keep the socket open after this one has died.
    os.register_at_fork(
        after_in_child=lambda: [os.dup2(0, file.fileno()) for file in (requests, replies)]
    )
    own_id = os.getpid()

    def send(line: str) -> None:
        if os.getpid() == own_id:
            print(line, file=replies, flush=True)

    sys.meta_path.insert(0, ImportReporter(lambda: send("")))
    kinds: dict[str, Callable[..., Handler]] = {
        "function": function,
        "comet": comet,
        "metricx": metricx,
    }
    handler: Handler | None = None
    for line in requests:
        message = json.loads(line)
        try:
            if handler is None:
                handler = kinds[message.pop("kind")](**message)
                reply = json.dumps({"result": None})
            else:
                reply = json.dumps({"result": handler(message)}, default=as_json)
        except Exception as error:
            reply = json.dumps({"error": f"{type(error).__name__}: {error}"})
        send(reply)


def main() -> None:
    try:
        serve()
    except BaseException:
        traceback.print_exc(limit=0)
    finally:
        os._exit(1)  # without waiting for threads that the scoring code has started


if __name__ == "__main__":
    main()
