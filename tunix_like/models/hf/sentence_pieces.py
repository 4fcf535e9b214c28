"""Builds a fast tokenizer from a SentencePiece model.

transformers' own conversion ranks merges by id instead of by score, and so splits runs of spaces
differently.
"""

from collections.abc import Container, Mapping
from pathlib import Path

import tokenizers
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2 as schema
from tokenizers import decoders, pre_tokenizers, processors

from tunix_like.errors import UserError, require

# SentencePiece writes a space as this character.
SPACE = "▁"

Piece = schema.ModelProto.SentencePiece


def convert(
    path: Path, tokenizer_config: Mapping[str, object]
) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """Converts a tokenizer.model file, given the content of its folder's tokenizer_config.json.

    Returns:
        The tokenizer, and the texts of those of "bos_token", "eos_token" and "unk_token" that it
        has.
    """
    model = _read_bpe_model(path)
    vocabulary = {piece.piece: token_id for token_id, piece in enumerate(model.pieces)}
    special_tokens = _special_tokens(model)
    bpe = tokenizers.models.BPE(
        vocabulary,
        _merges(model, vocabulary),
        unk_token=special_tokens["unk_token"],
        fuse_unk=True,
        byte_fallback=model.trainer_spec.byte_fallback,
    )
    tokenizer = tokenizers.Tokenizer(bpe)

    prefix_is_turned_off = tokenizer_config.get("add_prefix_space") is False
    adds_prefix_space = model.normalizer_spec.add_dummy_prefix and not prefix_is_turned_off
    prepend_scheme = "first" if adds_prefix_space else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme, split=False)
    decoding_steps = [
        decoders.Replace(SPACE, " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", left=1 if adds_prefix_space else 0),
    ]
    tokenizer.decoder = decoders.Sequence(decoding_steps)

    tokenizer.add_special_tokens(_pieces_of_type(model, Piece.CONTROL, Piece.UNKNOWN))
    tokenizer.add_tokens(_pieces_of_type(model, Piece.USER_DEFINED))
    bos = special_tokens.get("bos_token")
    if bos and tokenizer_config.get("add_bos_token", True):
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", pair=None, special_tokens=[(bos, vocabulary[bos])]
        )
    return tokenizer, special_tokens


def _read_bpe_model(path: Path) -> schema.ModelProto:
    try:
        model = schema.ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise UserError(f"{path} is not a SentencePiece model: {error}") from error
    is_bpe = model.trainer_spec.model_type == model.trainer_spec.BPE
    normalizer = model.normalizer_spec
    changes_text = normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces
    require(
        is_bpe and not changes_text,
        f"{path} is not a BPE model that leaves text as it is. Convert it to a tokenizer.json.",
    )
    return model


def _special_tokens(model: schema.ModelProto) -> dict[str, str]:
    trainer = model.trainer_spec
    ids = {"bos_token": trainer.bos_id, "eos_token": trainer.eos_id, "unk_token": trainer.unk_id}
    return {role: model.pieces[token_id].piece for role, token_id in ids.items() if token_id >= 0}


def _pieces_of_type(model: schema.ModelProto, *types: int) -> list[str]:
    return [piece.piece for piece in model.pieces if piece.type in types]


def _merges(model: schema.ModelProto, vocabulary: Container[str]) -> list[tuple[str, str]]:
    """Lists every way to join two pieces into a third, with the highest-scoring result first."""
    pieces = [piece for piece in model.pieces if piece.type == Piece.NORMAL]
    pieces.sort(key=lambda piece: (-piece.score, -len(piece.piece)))
    merges = []
    for piece in pieces:
        text = piece.piece
        for cut in range(len(text) - 1, 0, -1):
            left = text[:cut]
            right = text[cut:]
            if left in vocabulary and right in vocabulary:
                merges.append((left, right))
    return merges


def describes(content: bytes, tokenizer: tokenizers.Tokenizer) -> bool:
    """Returns whether `content` is a SentencePiece model that gives pieces the tokenizer's ids."""
    try:
        model = schema.ModelProto.FromString(content)
    except DecodeError:  # Llama 3's tokenizer.model is in another format
        return False
    # An added token may have given a spare piece another text, so its id is not compared.
    added_tokens = tokenizer.get_added_tokens_decoder()
    ordinary_pieces = {
        token_id: piece.piece
        for token_id, piece in enumerate(model.pieces)
        if piece.type == Piece.NORMAL and token_id not in added_tokens
    }
    if not ordinary_pieces:
        return False
    return all(
        tokenizer.id_to_token(token_id) == text for token_id, text in ordinary_pieces.items()
    )
