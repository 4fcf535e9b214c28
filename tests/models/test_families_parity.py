"""Every family against transformers, on small random checkpoints."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import tunix_like as tl
from tests import templates, tiny
from tests.models import families
from tests.models.test_load_export import stored
from tests.models.test_parity import (
    SEQUENCES,
    assert_same_greedy_text,
    assert_same_log_probs,
    reference,
    reference_log_probs,
    torch,
    transformers,
)
from tunix_like.batching.sequences import Sequences
from tunix_like.data.chat.examples import Example
from tunix_like.devices import sharding
from tunix_like.models.hf.load import build
from tunix_like.models.variables import Constant, ungroup
from tunix_like.training.objective import LossBatch, Objective
from tunix_like.training.readouts import LogProbs
from tunix_like.training.trainer import Trainer

pytestmark = pytest.mark.parity
EAGER = {"attn_implementation": "eager"}  # the others leave out Gemma 2's soft cap
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TOWERS = {
    "gemma3": {
        "vision_config": TOWER | {"image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
    },
    "gemma4": {
        "vision_config": TOWER
        | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}
    },
    "qwen3_5": {
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 32,
        }
    },
}


@pytest.fixture(params=families.CONFIGS)
def family(request):
    return families.folder(request.param)


def our_gradients(model, sequences, **options):
    """Returns the gradient of the summed log-probs by the checkpoint's names, and the metrics."""
    trainer = Trainer(model, tiny.training(**options), 0.0)
    objective = Objective(
        LogProbs(),
        loss=lambda outputs, _: (outputs["log_probs"].sum(), {}),
        weights=lambda shape, _: np.ones(shape),
    )
    batch = Sequences.of([[Example.from_prompt_and_answer([], ids)] for ids in sequences])
    compute_copy = trainer.compute_copy()
    plan = trainer.planner.plan(compute_copy, batch)
    grads, metrics = trainer.gradients(compute_copy, plan, LossBatch(batch, None), objective)
    by_name = {model.source.stored_name(name): np.array(g) for name, g in ungroup(grads).items()}
    return by_name, metrics


def test_log_probs_and_gradients(family):
    loaded, theirs = tiny.load(family), reference(family, **EAGER)
    assert_same_log_probs(loaded[0], theirs, SEQUENCES, 1e-4)
    theirs.get_input_embeddings().padding_idx = (
        None  # torch would leave that row without a gradient
    )
    getattr(
        theirs.model, "embed_tokens_per_layer", theirs.get_input_embeddings()
    ).padding_idx = None
    sum(reference_log_probs(theirs, ids).sum() for ids in SEQUENCES).backward()
    ours = our_gradients(loaded[0], SEQUENCES)[0]
    for name in [name for name in ours if name.endswith("experts.gate_proj")]:
        ours[name.replace("gate_", "gate_up_")] = np.concatenate(
            [ours.pop(name), ours.pop(name.replace("gate_", "up_"))], 1
        )
    tiny.assert_close(
        ours, {name: weight.grad.numpy() for name, weight in theirs.named_parameters()}, 1e-4
    )


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3"])
def test_greedy_text(name):
    assert_same_greedy_text(
        tiny.load(families.folder(name)),
        reference(families.folder(name)),
        ["Hello", "What is 2 + 2?"],
    )


def test_after_lora_training_the_merged_export_gives_our_log_probs(family, tmp_path):
    loaded = tiny.load(family, lora=tl.LoRAConfig(rank=2))
    tl.SFTLearner(*loaded, training_config=tiny.training(learning_rate=1e-2)).step(
        [{"text": "Hello there."}]
    )
    assert_same_log_probs(
        loaded[0], reference(tl.export(*loaded, tmp_path), **EAGER), SEQUENCES, 1e-4
    )


def test_the_balancing_loss():
    path, ids = families.folder("qwen3_moe"), SEQUENCES[1]
    theirs = reference(path)
    balance = theirs(torch.tensor([ids[:-1]]), output_router_logits=True).aux_loss
    (reference_log_probs(theirs, ids).sum() + 50 * balance).backward()
    grads, metrics = our_gradients(tiny.load(path)[0], [ids], expert_balance=50)
    assert metrics["expert_balance"] == pytest.approx(50 * balance.item(), rel=1e-5)
    tiny.assert_close(
        {"gate": grads["model.layers.0.mlp.gate.weight"]},
        {"gate": theirs.model.layers[0].mlp.gate.weight.grad.numpy()},
        1e-4,
    )


@pytest.mark.parametrize("name", TOWERS)
def test_a_checkpoint_with_a_vision_tower_keeps_it_and_its_class(name, tmp_path):
    text = tiny.CONFIG | families.CONFIGS[f"{name}_text"] | {"model_type": f"{name}_text"}
    config = transformers.AutoConfig.for_model(name, text_config=text, **TOWERS[name])
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "a")
    tiny.write_tokenizer(tmp_path / "a", eos_token=tiny.CONTROL[tiny.END])
    loaded = tiny.load(tmp_path / "a")
    tl.SFTLearner(*loaded, training_config=tiny.training(learning_rate=1e-2)).step(
        [{"text": "Hello there."}]
    )
    before, after = stored(tmp_path / "a"), stored(tl.export(*loaded, tmp_path / "b"))
    towers = [key for key in before if "language_model" not in key and "lm_head" not in key]
    assert (
        before.keys() == after.keys()
        and towers
        and all(np.array_equal(before[key], after[key]) for key in towers)
    )
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "b", **EAGER)
    assert_same_log_probs(loaded[0], theirs, SEQUENCES[1:], 1e-4)


@pytest.mark.parametrize("name", templates.MODELS)
def test_every_real_config_has_the_parameter_count_that_transformers_gives(shared, name):
    config = transformers.AutoConfig.for_model(
        **json.loads((shared / "hf" / name / "config.json").read_text())
    )
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config.get_text_config())
    ours = build(shared / "hf" / name, sharding.make_mesh()).variables().values()
    assert (
        sum(v.get_value().size for v in ours if not isinstance(v, Constant))
        == theirs.num_parameters()
    )


def test_the_family_that_the_docs_register():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    exec(
        next(
            code
            for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL)
            if "register_family" in code
        ),
        {"__name__": __name__},
    )
    path = tiny.folder(model_type="smollm3", no_rope_layers=[1, 0], pad_token_id=0, bos_token_id=1)
    assert_same_log_probs(tiny.load(path)[0], reference(path), SEQUENCES, 1e-4)
    del tl.registry.families["smollm3"]
