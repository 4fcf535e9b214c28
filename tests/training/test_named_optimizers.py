"""An optimizer that is named moves the weights as Optax's own does."""

import jax
import numpy as np
import optax
import pytest

import tunix_like as tl
from tests import tiny
from tunix_like.cli.main import parse
from tunix_like.training.named_optimizers import FACTORIES, NamedOptimizer

ROWS = [row | {"completion": "yes"} for row in tiny.prompts(4)]
RATES = optax.linear_schedule(1e-2, 0, 3)
# These need a loss's value or a random key at each update, or keep two sets of weights.
REFUSED = {"dpsgd", "lbfgs", "momo", "momo_adam", "sophia"}


def trained_weights(mesh=tiny.ONE_DEVICE, **options):
    model, tokenizer = tiny.load(mesh=mesh)
    learner = tl.SFTLearner(model, tokenizer, None, tiny.training(max_steps=3, **options))
    for _ in range(3):
        learner.step(ROWS)
    return tiny.weights(model)


def muon_in_the_layers(weights):
    def axes(group):
        return lambda weight: (
            optax.contrib.MuonDimensionNumbers() if weight.ndim == 2 and group != "ends" else None
        )

    return {group: jax.tree.map(axes(group), members) for group, members in weights.items()}


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("rmsprop", {"momentum": 0.5}, optax.rmsprop(RATES, momentum=0.5)),
        (
            "Muon",
            {"beta": 0.5},
            optax.contrib.muon(
                RATES,
                beta=0.5,
                consistent_rms=0.2,
                muon_weight_dimension_numbers=muon_in_the_layers,
            ),
        ),
    ],
)
def test_it_follows_the_schedule_and_the_clipping(name, options, expected):
    named = trained_weights(
        optimizer=name,
        optimizer_options=options,
        learning_rate=1e-2,
        schedule="linear",
        max_grad_norm=0.1,
    )
    own = trained_weights(optimizer=optax.chain(optax.clip_by_global_norm(0.1), expected))
    tiny.assert_close(named, own, 1e-4)


@pytest.mark.parametrize("name", sorted(FACTORIES))
def test_every_optimizer_of_optax_is_taken_or_refused_before_training(name):
    config = tiny.training(optimizer=name, learning_rate=0.1)
    if name in REFUSED or name.startswith("schedule_free"):
        with pytest.raises(tl.UserError, match=name):
            NamedOptimizer.of(config)
    else:
        assert isinstance(NamedOptimizer.of(config)(0.1), optax.GradientTransformation)


def test_there_is_no_weight_decay_that_was_not_asked_for():
    """Optax's Lion decays by 1e-3 unless it is told otherwise."""
    lion = NamedOptimizer.of(tiny.training(optimizer="lion", learning_rate=0.1))(0.1)
    weights = {"w": np.ones((2, 2), np.float32)}
    updates, _ = lion.update({"w": 0 * weights["w"]}, lion.init(weights), weights)
    assert not updates["w"].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "moun"}, "no optimizer 'moun'.*muon"),
        ({"optimizer": "sgd"}, "does not suit sgd. Give a learning_rate"),
        ({"optimizer_options": {"beta2": 0.9}}, "adamw has no option 'beta2'. It has b1, b2"),
        ({"optimizer_options": {"b2": "high"}}, "can't make an update"),
        ({"optimizer_options": {"weight_decay": 0.1}}, "a setting of its own"),
        ({"optimizer": "adam", "weight_decay": 0.1}, "weight_decay would have no effect"),
        ({"optimizer": optax.sgd(0.1), "optimizer_options": {"b2": 0.9}}, "no effect"),
        ({"optimizer": optax.sgd(0.1), "warmup_ratio": 0.1, "warmup_steps": None}, "no effect"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(tl.UserError, match=message):
        NamedOptimizer.of(tiny.training(**options))


def test_the_flags_name_an_optimizer_and_its_options():
    flags = "sft --model m --data d --optimizer muon --optimizer_options.eps 1e-7"
    config = parse(flags.split())[tl.TrainingConfig]
    assert (config.optimizer, config.optimizer_options) == ("muon", {"eps": 1e-7})
