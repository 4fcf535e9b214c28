"""The time estimate, against programs that were timed on an H100.

They are another implementation's, in plain JAX.
"""

import argparse
import functools
import sys
import types

import jax
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from tunix_like.devices import costs, hlo
from tunix_like.devices.simulation import QUICK_CODE
from tunix_like.devices.targets import Target

pytestmark = pytest.mark.dry_run

H100, ROWS, LAYERS = Target("h100", 1), 32, 28
OPTIONS = {
    "grpo": {"prompt": 256, "completion": 256, "micro": 8},
    "sft": {"prompt": 512, "completion": 512, "micro": 16},
    "dpo": {"prompt": 512, "completion": 256, "micro": 16},
}
MEASURED_SECONDS = {
    ("grpo", "generate"): 1.08,
    ("grpo", "update"): 1.05,
    ("sft", "update"): 0.336,
    ("dpo", "update"): 0.433,
}


def define_sketch(path, task, layers, monkeypatch):
    """The script's functions, for a GPU, without the lines that run them."""
    parser = argparse.ArgumentParser()
    parser.set_defaults(task=task, shape="qwen3", group=8, fp32=False, **OPTIONS[task])
    shape = dict(enumerate([layers, 151936, 1024, 3072, 16, 8, 128]))
    monkeypatch.setitem(
        sys.modules,
        "workloads",
        types.SimpleNamespace(parser=lambda: parser, SHAPES={"qwen3": shape}),
    )
    monkeypatch.setattr(sys, "argv", ["sketch", f"--unroll={layers}"])
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 92400)
    sketch = types.ModuleType("sketch")
    exec(path.read_text().partition("\nparams = ")[0], vars(sketch))
    sketch.GPU, sketch.attend = (
        True,
        functools.partial(jax.nn.dot_product_attention, implementation="cudnn"),
    )
    return sketch


def estimate(sketch, name):
    params = jax.eval_shape(sketch.init)
    half, usage = jax.eval_shape(sketch.cast, params), costs.Usage()
    if name == "update":
        batch = np.zeros(
            (ROWS // sketch.args.micro, sketch.args.micro, sketch.S + sketch.G * sketch.C), np.int32
        )
        arguments = (params, jax.eval_shape(sketch.optimizer.init, params)), half, batch
    else:
        layer = jax.eval_shape(lambda layers: jax.tree.map(lambda x: x[0], layers), half["layers"])
        arguments = (
            half,
            [layer] * sketch.L,
            np.zeros((ROWS, sketch.S), np.int32),
            jax.random.key(0),
        )
        usage = costs.Usage(filled=(((ROWS * sketch.G, sketch.C, sketch.K, sketch.H), 0.5),))
    placement = jax.NamedSharding(jax.sharding.Mesh(np.array(H100.devices()), "device"), jax.P())
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placement), arguments
    )
    compiled = (
        getattr(sketch, name).trace(*shapes).lower(lowering_platforms=("cuda",)).compile(QUICK_CODE)
    )
    return costs.estimate(hlo.parse(compiled.as_text()), H100.chip, usage).seconds


@pytest.mark.parametrize(("task", "name"), MEASURED_SECONDS)
def test_the_estimate_is_within_30_percent(shared, monkeypatch, task, name):
    two, four = (
        estimate(define_sketch(shared / "speed/sketch.py", task, n, monkeypatch), name)
        for n in (2, 4)
    )
    seconds = two + (LAYERS - 2) * (four - two) / 2
    print(f"{task} {name}: {seconds:.3f} s estimated, {MEASURED_SECONDS[task, name]} s measured")
    assert seconds == pytest.approx(MEASURED_SECONDS[task, name], rel=0.3)
