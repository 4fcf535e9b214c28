"""Scorers for translation and transcription, from 0 to 100, and for a completion's form. Higher is always better."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

from tunix_like.data.reasoning import REASONING_MARKERS, split_reasoning
from tunix_like.errors import UserError, require
from tunix_like.registry import register_scorer
from tunix_like.rewards.golds import checks_gold, final_answers, gold_texts, score_answers

# Scripts that are written without spaces.
HAN = re.compile("[\u3400-\u9fff\uf900-\ufaff]")
OTHER_UNSPACED = re.compile("[\u3040-\u30ff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")
UNSPACED = re.compile(f"{HAN.pattern}|{OTHER_UNSPACED.pattern}|[\u3000-\u303f\uff00-\uffef]")


@functools.cache
def _metric(name: str, **options: Any) -> Any:
    import sacrebleu

    return getattr(sacrebleu, name)(**options)


def _words(text: str) -> str:
    """Where a script has no spaces, each character counts as a word."""
    return " ".join(UNSPACED.sub(r" \g<0> ", text).split())


def _bleu(reference: str, one_sentence: bool) -> Any:
    """Returns sacrebleu's metric, with the tokenizer that the script of `reference` needs."""
    if OTHER_UNSPACED.search(reference):
        tokenize = "char"
    elif HAN.search(reference):
        tokenize = "zh"
    else:
        tokenize = "13a"
    return _metric("BLEU", tokenize=tokenize, effective_order=one_sentence)


@register_scorer("bleu")
@checks_gold(gold_texts)
def bleu(
    completions: Sequence[str], answer: Sequence[Any], prefill: Sequence[str] | None = None
) -> list[float | None]:
    """Sentence BLEU, with the tokenizer that the references' script needs."""

    def score(text: str, references: list[str]) -> float:
        return _bleu(" ".join(references), one_sentence=True).sentence_score(text, references).score

    return score_answers(score, gold_texts, completions, answer, prefill)


@register_scorer("chrf")
@checks_gold(gold_texts)
def chrf(
    completions: Sequence[str], answer: Sequence[Any], prefill: Sequence[str] | None = None
) -> list[float | None]:
    """Sentence chrF."""

    def score(text: str, references: list[str]) -> float:
        return _metric("CHRF").sentence_score(text, references).score

    return score_answers(score, gold_texts, completions, answer, prefill)


@register_scorer("ter")
@checks_gold(gold_texts)
def ter(
    completions: Sequence[str], answer: Sequence[Any], prefill: Sequence[str] | None = None
) -> list[float | None]:
    """Minus the translation edit rate."""

    def score(text: str, references: list[str]) -> float:
        return (
            -_metric("TER").sentence_score(_words(text), [_words(one) for one in references]).score
        )

    return score_answers(score, gold_texts, completions, answer, prefill)


@register_scorer("wer")
@checks_gold(gold_texts)
def wer(
    completions: Sequence[str], answer: Sequence[Any], prefill: Sequence[str] | None = None
) -> list[float | None]:
    """Minus the word error rate against the nearest reference."""

    def score(text: str, references: list[str]) -> float:
        return -100 * min(_word_error_rate(text, reference) for reference in references)

    return score_answers(score, gold_texts, completions, answer, prefill)


def _word_error_rate(text: str, reference: str) -> float:
    import jiwer

    return jiwer.wer(_words(reference), _words(text))


def corpus_score(name: str, completions: Sequence[str], references: Sequence[Any]) -> float:
    """The "bleu", "chrf", "ter" or "wer" of a whole test set, as papers report it, and signed as the scorers are.

    Each completion has one reference or a list of them. As in sacrebleu, a blank reference is an empty sentence.
    """
    import jiwer

    require(name in ("bleu", "chrf", "ter", "wer"), f"There is no corpus score for {name!r}.")
    require(
        len(completions) == len(references) > 0,
        f"Each completion needs its references, but there are {len(completions)} and {len(references)}.",
    )
    texts = [text or "" for text in final_answers(completions, None)]
    golds = [gold_texts(reference) or [""] for reference in references]
    if name == "wer":
        nearest = [
            min(accepted, key=functools.partial(_word_error_rate, text))
            for text, accepted in zip(texts, golds, strict=True)
        ]
        return -100 * jiwer.wer(
            [_words(gold) for gold in nearest], [_words(text) for text in texts]
        )
    if name == "ter":
        texts = [_words(text) for text in texts]
        golds = [[_words(gold) for gold in accepted] for accepted in golds]
    streams = list(
        itertools.zip_longest(*golds)
    )  # sacrebleu takes all first references, then all second ones
    if name == "bleu":
        return (
            _bleu(max(streams[0], key=len), one_sentence=False).corpus_score(texts, streams).score
        )
    if name == "chrf":
        return _metric("CHRF").corpus_score(texts, streams).score
    return -_metric("TER").corpus_score(texts, streams).score


@register_scorer("format")
def matches_format(
    completions: Sequence[str], prefill: Sequence[str] | None = None, *, pattern: str | None = None
) -> list[float]:
    """1 if the whole completion matches `pattern` or, without one, if it is reasoning and then an answer.

    A thought that the prompt already opened counts as written.
    """
    pairs = zip([""] * len(completions) if prefill is None else prefill, completions, strict=True)
    if pattern is None:
        return [float(_reasons_then_answers(opened + text)) for opened, text in pairs]
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise UserError(
            f"The pattern {pattern!r:.80} is not a regular expression: {error}."
        ) from error
    return [
        float(any(compiled.fullmatch(one.strip()) for one in {opened + text, text}))
        for opened, text in pairs
    ]


def _reasons_then_answers(text: str) -> bool:
    openings = tuple(opening for opening, _ in REASONING_MARKERS)
    return text.lstrip().startswith(openings) and bool(split_reasoning(text).answer)


@register_scorer("length")
def length(completion_ids: Sequence[Sequence[int]], *, target: int = 0) -> list[float]:
    """Minus the distance in tokens from `target`."""
    require(target >= 0, f"target must be at least 0, but is {target}.")
    return [-float(abs(len(ids) - target)) for ids in completion_ids]
