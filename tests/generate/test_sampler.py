import collections

import numpy as np
import pytest
import scipy.stats

import tunix_like as tl
from tests import tiny
from tunix_like.devices import memory
from tunix_like.generate import kv_cache, programs

# With this many stop ids, completions end at very different lengths.
STOPS = list(range(10, 16))
PROMPTS = [row["prompt"] for row in tiny.prompts(12, longest=200) for _ in range(4)]


def generate(loaded, prompts=PROMPTS, seed=0, **options):
    config = tl.RolloutConfig(**{"max_tokens_to_generate": 150, "stop_token_ids": STOPS} | options)
    return tl.Sampler(*loaded, seed=seed).generate(prompts, config)


def tokens(completions):
    return [completion.tokens for completion in completions]


def spy(monkeypatch, module, name):
    calls, real = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or real(*args))
    return calls


@pytest.mark.smoke
def test_log_probs_equal_those_of_a_full_forward_pass(loaded, monkeypatch):
    shrinks = spy(monkeypatch, kv_cache, "take")
    completions = generate(loaded, temperature=0.7, top_k=200)
    assert shrinks and {completion.finish_reason for completion in completions} == {
        "stop",
        "length",
    }
    sequences = [
        loaded[1].encode(prompt) + done.tokens
        for prompt, done in zip(PROMPTS, completions, strict=True)
    ]
    for completion, expected in zip(
        completions, tl.log_probs(loaded[0], sequences, temperature=0.7), strict=True
    ):
        np.testing.assert_allclose(
            completion.log_probs, expected[-len(completion.tokens) :], atol=2e-5
        )


@pytest.mark.parametrize("decode_batch_size", [3, 16])
def test_samples_do_not_depend_on_slots(loaded, decode_batch_size):
    assert tokens(generate(loaded, decode_batch_size=decode_batch_size)) == tokens(generate(loaded))


@pytest.mark.parametrize("mesh", [{"fsdp": 8}, {"fsdp": 3, "tp": 2}])
def test_samples_do_not_depend_on_the_mesh(loaded, mesh):
    assert tokens(generate(tiny.load(mesh=mesh), PROMPTS[:10])) == tokens(
        generate(loaded, PROMPTS[:10])
    )


def test_more_requests_than_fit_in_memory(loaded, monkeypatch):
    expected = tokens(generate(loaded))
    monkeypatch.setattr(memory, "spare_bytes", lambda mesh: 3 * 10**6)
    calls = spy(monkeypatch, programs, "decode")
    assert tokens(generate(loaded)) == expected
    assert max(len(call[3].token) for call in calls) < len(PROMPTS) / 2
    monkeypatch.setattr(memory, "spare_bytes", lambda mesh: 10**4)
    with pytest.raises(tl.UserError, match="Lower max_tokens_to_generate"):
        generate(loaded)


def test_a_prompt_is_prefilled_once_and_many_tokens_are_decoded_in_a_call(loaded, monkeypatch):
    prefills, decodes = (
        spy(monkeypatch, programs, "prefill"),
        spy(monkeypatch, programs, "decode"),
    )
    generate(loaded, ["abc"] * 8, max_tokens_to_generate=60)
    assert [len(layout.lengths) for _, _, layout, _ in prefills] == [1] and len(decodes) == 1


def test_sequences_follow_the_distribution_of_the_model(loaded):
    completions = generate(
        loaded,
        ["abc"] * 4000,
        max_tokens_to_generate=2,
        top_k=3,
        temperature=0.5,
        stop_token_ids=[],
    )
    prompt, candidates = loaded[1].encode("abc"), range(tiny.TOKENS)

    def likeliest(prefix):
        scores = np.exp(
            [
                row[-1]
                for row in tl.log_probs(
                    loaded[0], [[*prefix, i] for i in candidates], temperature=0.5
                )
            ]
        )
        top = np.argsort(-scores)[:3]
        return zip(
            top.tolist(), np.float64(scores[top]) / np.float64(scores[top]).sum(), strict=True
        )

    expected = {
        (a, b): 4000 * p * q for a, p in likeliest(prompt) for b, q in likeliest([*prompt, a])
    }
    seen = collections.Counter(map(tuple, tokens(completions)))
    assert seen.keys() == expected.keys()
    assert (
        scipy.stats.chisquare([seen[pair] for pair in expected], list(expected.values())).pvalue
        > 1e-3
    )


def test_each_call_draws_afresh_and_a_seed_repeats_the_series(loaded):
    def series(seed):
        sampler = tl.Sampler(*loaded, seed=seed)
        return [
            tokens(sampler.generate(["a", "a"], tl.RolloutConfig(max_tokens_to_generate=8)))
            for _ in range(2)
        ]

    assert series(0) == series(0) != series(1)
    assert len({tuple(sample) for call in series(0) for sample in call}) == 4


def test_new_sampling_settings_compile_nothing(loaded):
    generate(loaded, ["abc"], max_tokens_to_generate=8)
    with tiny.Compilations() as compiled:
        generate(loaded, ["abc"], max_tokens_to_generate=9, temperature=0.3, top_k=5, top_p=0.9)
        generate(loaded, ["abc"], max_tokens_to_generate=8, temperature=0)
    assert compiled.count == 0


def test_a_stop_token_is_kept_and_the_models_own_stop_ids_apply(loaded):
    completions = generate(loaded, stop_token_ids=[])
    stops = {tiny.END, tiny.END_OF_TEXT}  # one is the tokenizer's and the other the config's
    assert {done.tokens[-1] for done in completions if done.finish_reason == "stop"} == stops
    assert not any(
        stops & set(done.tokens[:-1]) or "<|im_end|>" in done.text for done in completions
    )
    assert max(max(done.tokens) for done in completions) < tiny.TOKENS


def test_a_stop_string_ends_the_completion_where_it_ends(loaded):
    whole = generate(loaded, stop_token_ids=[])
    pairs = [
        text[i : i + 2] for text in (done.text for done in whole) for i in range(10, len(text) - 1)
    ]
    stop_strings = [pair for pair in pairs if pair.isascii() and pair.isalpha()][::5]
    cut = generate(loaded, stop_token_ids=[], stop_strings=stop_strings)
    for full, short in zip(whole, cut, strict=True):
        end = min(
            (full.text.index(stop) + 2 for stop in stop_strings if stop in full.text), default=None
        )
        assert (
            short.text
            == full.text[:end]
            == loaded[1].decode(short.tokens, skip_special_tokens=True)
        )
        assert short.tokens == full.tokens[: len(short.log_probs)]
    assert sum(len(a.tokens) > len(b.tokens) for a, b in zip(whole, cut, strict=True)) > 5


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("abc", {}, "list of prompts"),
        (["a", ""], {}, "Prompt 2: The prompt is empty"),
        ([None], {}, "string or a list of messages"),
        (["abcde"], {"max_prompt_length": 4}, "5 tokens, but max_prompt_length is 4"),
        (["a"], {"max_tokens_to_generate": 32768}, "context of 32768"),
        (["a"], {"top_p": 2}, "top_p must be between 0 and 1"),
        (["a"], {"stop_strings": "END"}, "list of non-empty strings"),
    ],
)
def test_bad_input_is_refused(loaded, prompts, options, message):
    with pytest.raises(tl.UserError, match=message):
        generate(loaded, prompts, **options)
