"""One of the two CPU processes of a job: `python -m tests.interfaces.host TASK PORT ID [ARGUMENTS]`."""

import functools
import json
import signal
import sys

import jax
import jax.numpy as jnp
from jax._src import cache_key
from jax._src.lib import _jax

import tunix_like as tl
from tests import tiny
from tunix_like.devices import arrays, sharding, startup


def compile_a_program(keys):
    """Prints whether the program came from the cache. Each CPU process has keys of its own, unless they are "alike"."""
    if keys == "alike":
        cache_key._hash_accelerator_config = cache_key._hash_devices
    startup.prepare()
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    x = arrays.put(jnp.arange(8.0), sharding.make_mesh(), "batch")
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    assert float(jax.jit(lambda x: (x * x).sum())(x)) == 140
    print(json.dumps("/jax/compilation_cache/cache_hits" in events))


def train_until_signalled(model, output):
    """The second host gets SIGTERM in the first of an evaluation's batches. Prints how many of them ran."""
    config = tiny.training(output_dir=output, batch_size=2, max_steps=3, eval_every=1)
    learner = tl.SFTLearner(*tl.load(model), training_config=config)
    evaluate, steps = learner.trainer.evaluate, []

    def signalled(*arguments):
        steps.append(learner.steps_done)
        if learner.steps_done == 1 and jax.process_index() == 1:
            signal.raise_signal(signal.SIGTERM)
        return evaluate(*arguments)

    learner.trainer.evaluate = signalled
    rows = [{"prompt": "2 + 2 =", "completion": " 4"}] * 6
    try:
        learner.train(rows, rows)
    finally:
        print(steps.count(1))


if __name__ == "__main__":
    task, port, process_id, *arguments = sys.argv[1:]
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    tl.initialize(f"127.0.0.1:{port}", 2, int(process_id))
    globals()[task](*arguments)
