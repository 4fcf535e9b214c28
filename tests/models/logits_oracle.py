"""transformers' logits for each family's tiny checkpoint, so that `make test` needs no torch.

`python -m tests.models.logits_oracle` writes the file, in the environment of `make parity`.
"""

from pathlib import Path

import numpy as np

from tests import tiny
from tests.models import families

FILE = Path(__file__).parents[1] / "data/oracle/family_logits.npz"
# They are longer than the sliding windows, and than Llama's original context.
TOKEN_IDS = np.random.default_rng(0).integers(3, tiny.TOKENS, (2, 41))
POSITIONS = slice(None, None, 10)


def from_transformers(family):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        families.folder(family), dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        return model(torch.tensor(TOKEN_IDS)).logits[:, POSITIONS].numpy()


if __name__ == "__main__":
    np.savez_compressed(FILE, **{name: from_transformers(name) for name in families.CONFIGS})
