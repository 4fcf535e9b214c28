"""Builds a fast tokenizer from a SentencePiece model.

transformers' own conversion ranks merges by id instead of by score, and so splits runs of spaces differently.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2 as schema
from tokenizers import decoders

from tunix_like.errors import UserError, require

SPACE = "▁"


def convert(path: Path, settings: Mapping[str, Any]) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The tokenizer, and its BOS, EOS and unknown tokens by transformers' names for them.

    `settings` is the content of the folder's tokenizer_config.json.
    """
    try:
        model = schema.ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise UserError(f"{path} is not a SentencePiece model: {error}") from error
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    require(
        trainer.model_type == trainer.BPE
        and not normalizer.precompiled_charsmap
        and not normalizer.remove_extra_whitespaces,
        f"{path} is not a BPE model that leaves text as it is. Convert it to a tokenizer.json.",
    )
    ids = {piece.piece: i for i, piece in enumerate(model.pieces)}
    roles = {"bos_token": trainer.bos_id, "eos_token": trainer.eos_id, "unk_token": trainer.unk_id}
    named = {role: model.pieces[i].piece for role, i in roles.items() if i >= 0}
    ranked = sorted(
        (p for p in model.pieces if p.type == p.NORMAL), key=lambda p: (-p.score, -len(p.piece))
    )
    splits = (
        (piece.piece[:i], piece.piece[i:])
        for piece in ranked
        for i in range(len(piece.piece) - 1, 0, -1)
    )
    merges = [(left, right) for left, right in splits if left in ids and right in ids]

    core = tokenizers.Tokenizer(
        tokenizers.models.BPE(
            ids,
            merges,
            unk_token=named["unk_token"],
            fuse_unk=True,
            byte_fallback=trainer.byte_fallback,
        )
    )
    prefix = normalizer.add_dummy_prefix and settings.get("add_prefix_space") is not False
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(
        SPACE, "first" if prefix else "never", split=False
    )
    steps = [
        decoders.Replace(SPACE, " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", left=int(prefix)),
    ]
    core.decoder = decoders.Sequence(steps)
    core.add_special_tokens(
        [piece.piece for piece in model.pieces if piece.type in (piece.CONTROL, piece.UNKNOWN)]
    )
    core.add_tokens([piece.piece for piece in model.pieces if piece.type == piece.USER_DEFINED])
    if (bos := named.get("bos_token")) and settings.get("add_bos_token", True):
        core.post_processor = tokenizers.processors.TemplateProcessing(
            f"{bos} $A", None, [(bos, ids[bos])]
        )
    return core, named


def describes(content: bytes, tokenizer: tokenizers.Tokenizer) -> bool:
    """Whether `content` is a SentencePiece model whose pieces have the ids that they have in `tokenizer`."""
    try:
        model = schema.ModelProto.FromString(content)
    except DecodeError:  # Llama 3's file of this name is in another format
        return False
    added = tokenizer.get_added_tokens_decoder()  # which may give a spare piece another text
    ordinary = {
        i: piece.piece
        for i, piece in enumerate(model.pieces)
        if piece.type == piece.NORMAL and i not in added
    }
    return bool(ordinary) and all(tokenizer.id_to_token(i) == text for i, text in ordinary.items())
