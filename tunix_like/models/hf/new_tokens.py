"""Applies the `chat_template` and the `added_tokens` that a model is loaded with."""

from collections.abc import Sequence

from tunix_like.models import notices, vocabulary
from tunix_like.models.decoder import Decoder
from tunix_like.models.hf import template_choice
from tunix_like.models.hf.chat_template import turn_end_ids
from tunix_like.models.hf.folder import Tokenizer


class NewTokens:
    """Making one changes the tokenizer, so that a mistake shows before any weight is read."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        chat_template: template_choice.TemplateName | None,
        added_tokens: Sequence[str],
    ) -> None:
        self._tokenizer = tokenizer
        self._known_ends = turn_end_ids(tokenizer) if chat_template else None
        self._wanted = template_choice.customize(tokenizer, chat_template, added_tokens)

    def embed(self, model: Decoder, is_tuned: bool) -> None:
        """Makes sure that the wanted tokens and any others just added have rows, and names the new.

        Args:
            is_tuned: Whether the model may have learned any token that it knows, in ways that no
                row shows, as an adapter may.
        """
        tokenizer = self._tokenizer
        ids = tokenizer.convert_tokens_to_ids(self._wanted)
        vocabulary.grow(model, tokenizer, max(ids, default=-1) + 1)
        vocabulary.fit(model, tokenizer)
        if new_ids := range(model.source.token_count, len(tokenizer)):
            notices.say(f"New tokens: {' '.join(tokenizer.convert_ids_to_tokens(list(new_ids)))}")
        if self._known_ends is not None:
            new_ends = [i for i in turn_end_ids(tokenizer) if i not in self._known_ends]
            if is_tuned:
                new_ends = [i for i in new_ends if i >= model.source.token_count]
            vocabulary.start_as_end_of_text(model, tokenizer, new_ends)
