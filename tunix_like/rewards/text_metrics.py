"""Scorers for translation and transcription, from 0 to 100, and for a completion's form. Higher is always better."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from tunix_like.errors import require
from tunix_like.registry import register_scorer

# Scripts that are written without spaces.
HAN = re.compile("[\u3400-\u9fff\uf900-\ufaff]")
OTHER_UNSPACED = re.compile("[\u3040-\u30ff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")
UNSPACED = re.compile(f"{HAN.pattern}|{OTHER_UNSPACED.pattern}|[\u3000-\u303f\uff00-\uffef]")


def _each(
    score: Callable[[str, list[str]], float], completions: Sequence[str], answer: Sequence[Any]
) -> list[float | None]:
    """An answer is one reference or a list of them. A row without any is not scored."""
    references = [
        [str(one) for one in (gold if isinstance(gold, list) else [gold]) if one not in (None, "")] for gold in answer
    ]
    return [score(text.strip(), golds) if golds else None for text, golds in zip(completions, references, strict=True)]


@functools.cache
def _metric(name: str, **options: Any) -> Any:
    import sacrebleu

    return getattr(sacrebleu, name)(**options)


def _words(text: str) -> str:
    """Where a script has no spaces, each character counts as a word."""
    return " ".join(UNSPACED.sub(r" \g<0> ", text).split())


@register_scorer("bleu")
def bleu(completions: Sequence[str], answer: Sequence[Any]) -> list[float | None]:
    """Sentence BLEU, with the tokenizer that the reference's script needs."""
    return _each(lambda text, golds: _bleu(golds[0], True).sentence_score(text, golds).score, completions, answer)


def _bleu(reference: str, one_sentence: bool) -> Any:
    tokenize = "char" if OTHER_UNSPACED.search(reference) else "zh" if HAN.search(reference) else "13a"
    return _metric("BLEU", tokenize=tokenize, effective_order=one_sentence)


@register_scorer("chrf")
def chrf(completions: Sequence[str], answer: Sequence[Any]) -> list[float | None]:
    return _each(lambda text, golds: _metric("CHRF").sentence_score(text, golds).score, completions, answer)


@register_scorer("ter")
def ter(completions: Sequence[str], answer: Sequence[Any]) -> list[float | None]:
    """Minus the translation edit rate."""

    def score(text: str, golds: list[str]) -> float:
        return -_metric("TER").sentence_score(_words(text), list(map(_words, golds))).score

    return _each(score, completions, answer)


@register_scorer("wer")
def wer(completions: Sequence[str], answer: Sequence[Any]) -> list[float | None]:
    """Minus the word error rate against the nearest reference."""
    import jiwer

    return _each(
        lambda text, golds: -100 * min(jiwer.wer(_words(gold), _words(text)) for gold in golds), completions, answer
    )


def corpus_score(name: str, completions: Sequence[str], references: Sequence[str]) -> float:
    """The "bleu", "chrf", "ter" or "wer" of a whole test set, as papers report it, and signed as the scorers are."""
    import jiwer

    if name in ("bleu", "chrf"):
        metric = _bleu(max(references, key=len), False) if name == "bleu" else _metric("CHRF")
        return metric.corpus_score(completions, [references]).score
    require(name in ("ter", "wer"), f"There is no corpus score for {name!r}.")
    texts, golds = list(map(_words, completions)), list(map(_words, references))
    return -_metric("TER").corpus_score(texts, [golds]).score if name == "ter" else -100 * jiwer.wer(golds, texts)


@register_scorer("format")
def matches_format(
    completions: Sequence[str], prefill: Sequence[str] | None = None, *, pattern: str = r"<think>.*?</think>.*\S.*"
) -> list[float]:
    """1 if the whole completion matches `pattern`. A `<think>` that the prompt already opened counts as written."""
    compiled = re.compile(pattern, re.DOTALL)
    pairs = zip(prefill or [""] * len(completions), completions, strict=True)
    return [float(any(compiled.fullmatch(one.strip()) for one in (opened + text, text))) for opened, text in pairs]


@register_scorer("length")
def length(completion_ids: Sequence[Sequence[int]], *, target: int = 0) -> list[float]:
    """Minus the distance in tokens from `target`."""
    require(target >= 0, f"target must be at least 0, but is {target}.")
    return [-float(abs(len(ids) - target)) for ids in completion_ids]
