"""The program that a reward worker runs. It may run in another environment, so it imports nothing of this package.

It reads a line of JSON and answers with one: first the set-up, and then each request.
"""

import base64
import json
import os
import pickle
import sys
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
    return lambda arguments: call(unpack(arguments))


def comet(model: str, batch_size: int, device: str) -> Handler:
    import comet as library

    path = Path(model)
    checkpoint = (
        path if path.is_file() else path / "checkpoints/model.ckpt" if path.is_dir() else library.download_model(model)
    )
    scorer = library.load_from_checkpoint(str(checkpoint))

    def score(segments: Segments) -> list[float]:
        if scorer.requires_references() and "ref" not in segments[0]:
            raise ValueError(f"{model} needs references. Give an answer column, or use a model that does not.")
        options = {"gpus": int(device == "cuda"), "accelerator": device, "progress_bar": False, "num_workers": 0}
        return [float(value) for value in scorer.predict(segments, batch_size=batch_size, **options).scores]

    return score


def metricx(model: str, tokenizer: str, batch_size: int, device: str) -> Handler:
    """MetricX-24 is an mT5 whose first decoded logit of one token, kept within 0 to 25, is the error score."""
    import torch
    import transformers

    codec = transformers.AutoTokenizer.from_pretrained(tokenizer)
    network = transformers.MT5ForConditionalGeneration.from_pretrained(model).to(device).eval()

    def score(segments: Segments) -> list[float]:
        texts = [
            f"source: {s['src']} candidate: {s['mt']}" + (f" reference: {s['ref']}" if "ref" in s else "")
            for s in segments
        ]
        ids = [row[:-1] for row in codec(texts, max_length=1536, truncation=True)["input_ids"]]  # trained without EOS
        errors: list[float] = []
        for start in range(0, len(ids), batch_size):
            batch = codec.pad({"input_ids": ids[start : start + batch_size]}, return_tensors="pt").to(device)
            with torch.inference_mode():
                logits = network(**batch, decoder_input_ids=torch.zeros_like(batch["input_ids"][:, :1])).logits
            errors += logits[:, 0, METRICX_SCORE_TOKEN].float().clamp(0, 25).tolist()
        return errors

    return score


def main() -> None:
    # Whatever the scoring code prints or reads must not touch the lines of the protocol.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    kinds: dict[str, Callable[..., Handler]] = {"function": function, "comet": comet, "metricx": metricx}
    handler: Handler | None = None
    for line in requests:
        message = json.loads(line)
        try:
            if handler is None:
                handler = kinds[message.pop("kind")](**message)
                reply = json.dumps({"result": None})
            else:
                reply = json.dumps({"result": handler(message)}, default=lambda value: value.tolist())
        except Exception as error:
            reply = json.dumps({"error": f"{type(error).__name__}: {error}"})
        print(reply, file=replies, flush=True)


if __name__ == "__main__":
    main()
