import pytest

import tunix_like as tl
from tests import tiny
from tunix_like.models import score_head

QUESTION = [{"role": "user", "content": "1+1"}]


def classifier(folder=None, **options):
    """A model whose scalar head is random, with its tokenizer."""
    model, tokenizer = tiny.load(folder, **options)
    score_head.attach(model, tokenizer.pad_token_id)
    head = model.score.weight
    head.set_value(head.get_value() + model.embed_tokens.weight.get_value()[5:6])
    return model, tokenizer


def test_a_thought_that_the_prompt_opened_is_shown_as_a_thought():
    judge = tl.RewardModel(*classifier())
    texts = ["so 2</think>2", "<think>so 2</think>2", "so 2", "<think>so 2", "so 2"]
    scores = judge([QUESTION] * 5, texts, prefill=["<think>", "", "<think>", "", ""])
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)
    assert scores[2] == pytest.approx(scores[3], abs=1e-5)
    assert scores[2] != pytest.approx(scores[4], abs=1e-5)


def test_a_turn_beyond_the_reward_models_context_is_unscored():
    judge = tl.RewardModel(*classifier(tiny.folder(max_position_embeddings=48)))
    short = judge([QUESTION] * 2, ["2", "two"])
    scores = judge([QUESTION] * 3, ["2", "2" * 100, "two"])
    assert scores == pytest.approx([short[0], None, short[1]], abs=1e-5)
    assert judge([QUESTION], ["2" * 100]) == [None]


def test_a_lora_reward_model_scores_with_its_own_template(loaded, tmp_path):
    model, tokenizer = classifier(lora=tl.LoRAConfig(rank=2))
    with_base_template = tl.RewardModel(model, loaded[1])([QUESTION], ["2"])
    tokenizer.chat_template = "Judge this.\n" + tiny.TEMPLATE
    expected = tl.RewardModel(model, tokenizer)([QUESTION], ["2"])
    assert expected != pytest.approx(with_base_template, abs=1e-4)
    reloaded = tiny.load(tl.export(model, tokenizer, tmp_path, merge=False))[0]
    for reward in (model, reloaded):
        (judge,) = tl.RLCluster(*loaded, reward=reward).reward_fns
        assert judge([QUESTION], ["2"]) == pytest.approx(expected, abs=1e-5)
