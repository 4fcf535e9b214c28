"""Scorers for translation and transcription, in percent, and for a completion's form and length.

Higher is always better, so error rates are negated.
"""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

from tunix_like.data.reasoning import REASONING_MARKERS, split_reasoning
from tunix_like.errors import UserError, require
from tunix_like.registry import register_scorer
from tunix_like.rewards.golds import (
    checks_gold,
    final_answers,
    gold_texts,
    prefills_or_blanks,
    score_answers,
)

# Scripts that are written without spaces: Chinese characters, and kana, Thai, Lao, Burmese, Khmer.
HAN = re.compile("[\u3400-\u9fff\uf900-\ufaff]")
OTHER_UNSPACED = re.compile("[\u3040-\u30ff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")
# All of those, with their punctuation and the full-width forms.
UNSPACED = re.compile(f"{HAN.pattern}|{OTHER_UNSPACED.pattern}|[\u3000-\u303f\uff00-\uffef]")


@functools.cache
def _sacrebleu_metric(class_name: str, **options: object) -> Any:
    import sacrebleu

    return getattr(sacrebleu, class_name)(**options)


def _bleu_metric(reference: str, *, sentence_level: bool) -> Any:
    """Returns sacrebleu's BLEU, with the tokenizer that the script of `reference` needs."""
    if OTHER_UNSPACED.search(reference):
        tokenize = "char"
    elif HAN.search(reference):
        tokenize = "zh"
    else:
        tokenize = "13a"
    return _sacrebleu_metric("BLEU", tokenize=tokenize, effective_order=sentence_level)


def _spaced(text: str) -> str:
    """Returns `text` with one space between words. In an unspaced script, a character is a word."""
    return " ".join(UNSPACED.sub(r" \g<0> ", text).split())


def _all_spaced(texts: Sequence[str]) -> list[str]:
    return [_spaced(text) for text in texts]


def _word_error_rate(text: str, reference: str) -> float:
    import jiwer

    return jiwer.wer(_spaced(reference), _spaced(text))


@register_scorer("bleu")
@checks_gold(gold_texts)
def bleu(
    completions: Sequence[str], answer: Sequence[object], prefill: Sequence[str] | None = None
) -> list[float | None]:
    """Gives the sentence BLEU, with the tokenizer that the references' script needs."""

    def score(text: str, references: list[str]) -> float:
        metric = _bleu_metric(" ".join(references), sentence_level=True)
        return metric.sentence_score(text, references).score

    return score_answers(score, gold_texts, completions, answer, prefill)


@register_scorer("chrf")
@checks_gold(gold_texts)
def chrf(
    completions: Sequence[str], answer: Sequence[object], prefill: Sequence[str] | None = None
) -> list[float | None]:
    """Gives the sentence chrF."""

    def score(text: str, references: list[str]) -> float:
        return _sacrebleu_metric("CHRF").sentence_score(text, references).score

    return score_answers(score, gold_texts, completions, answer, prefill)


@register_scorer("ter")
@checks_gold(gold_texts)
def ter(
    completions: Sequence[str], answer: Sequence[object], prefill: Sequence[str] | None = None
) -> list[float | None]:
    """Gives minus the translation edit rate."""

    def score(text: str, references: list[str]) -> float:
        metric = _sacrebleu_metric("TER")
        return -metric.sentence_score(_spaced(text), _all_spaced(references)).score

    return score_answers(score, gold_texts, completions, answer, prefill)


@register_scorer("wer")
@checks_gold(gold_texts)
def wer(
    completions: Sequence[str], answer: Sequence[object], prefill: Sequence[str] | None = None
) -> list[float | None]:
    """Gives minus the word error rate against the nearest reference."""

    def score(text: str, references: list[str]) -> float:
        return -100 * min(_word_error_rate(text, reference) for reference in references)

    return score_answers(score, gold_texts, completions, answer, prefill)


def corpus_score(name: str, completions: Sequence[str], references: Sequence[object]) -> float:
    """Returns the score of a whole test set, as papers report it, and signed as the scorers are.

    Args:
        name: One of "bleu", "chrf", "ter" and "wer".
        completions: The texts to score.
        references: For each completion, one reference or a list of them. As in sacrebleu, a blank
            reference is an empty sentence.
    """
    require(name in ("bleu", "chrf", "ter", "wer"), f"There is no corpus score for {name!r}.")
    require(
        len(completions) == len(references) and len(completions) > 0,
        "Each completion needs its references, "
        f"but there are {len(completions)} and {len(references)}.",
    )
    texts = final_answers(completions, prefill=None)
    reference_lists = [gold_texts(reference) or [""] for reference in references]

    if name == "wer":
        return -100 * _corpus_word_error_rate(texts, reference_lists)
    if name == "ter":
        streams = _reference_streams([_all_spaced(accepted) for accepted in reference_lists])
        return -_sacrebleu_metric("TER").corpus_score(_all_spaced(texts), streams).score

    streams = _reference_streams(reference_lists)
    if name == "bleu":
        longest_reference = max(streams[0], key=len)
        metric = _bleu_metric(longest_reference, sentence_level=False)
    else:
        metric = _sacrebleu_metric("CHRF")
    return metric.corpus_score(texts, streams).score


def _reference_streams(reference_lists: list[list[str]]) -> list[tuple[str, ...]]:
    """Returns all first references, then all second ones and so on, as sacrebleu takes them."""
    return list(itertools.zip_longest(*reference_lists))


def _corpus_word_error_rate(texts: list[str], reference_lists: list[list[str]]) -> float:
    """Returns the word error rate of all texts together, each against its nearest reference."""
    import jiwer

    nearest_references = [
        min(references, key=functools.partial(_word_error_rate, text))
        for text, references in zip(texts, reference_lists, strict=True)
    ]
    return jiwer.wer(_all_spaced(nearest_references), _all_spaced(texts))


@register_scorer("format")
def matches_format(
    completions: Sequence[str], prefill: Sequence[str] | None = None, *, pattern: str | None = None
) -> list[float]:
    """Gives 1 if all of the completion matches `pattern`, or by default reasons and then answers.

    A thought that the prompt already opened counts as written.
    """
    openings = prefills_or_blanks(prefill, len(completions))
    regex = None if pattern is None else _compile_pattern(pattern)
    scores = []
    for opening, text in zip(openings, completions, strict=True):
        if regex is None:
            matches = _reasons_then_answers(opening + text)
        else:
            # The pattern may be written with or without the prompt's opening.
            matches = any(regex.fullmatch(version.strip()) for version in {opening + text, text})
        scores.append(float(matches))
    return scores


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise UserError(
            f"The pattern {pattern!r:.80} is not a regular expression: {error}."
        ) from error


def _reasons_then_answers(text: str) -> bool:
    openings = tuple(opening for opening, _ in REASONING_MARKERS)
    return text.lstrip().startswith(openings) and bool(split_reasoning(text).answer)


@register_scorer("length")
def length(completion_ids: Sequence[Sequence[int]], *, target: int = 0) -> list[float]:
    """Gives minus the distance, in tokens, between the completion's length and `target`."""
    require(target >= 0, f"target must be at least 0, but is {target}.")
    return [-float(abs(len(ids) - target)) for ids in completion_ids]
