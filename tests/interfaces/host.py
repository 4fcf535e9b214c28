"""One of the two CPU processes of a job.

Usage: python -m tests.interfaces.host TASK PORT ID [ARGUMENTS]
"""

import functools
import json
import signal
import sys
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
from jax._src import cache_key
from jax._src.lib import _jax

import tunix_like as tl
from tests import tiny
from tunix_like.devices import arrays, sharding, startup
from tunix_like.models import score_head


def compile_a_program(keys):
    """Prints whether the program came from the cache.

    Each CPU process has keys of its own, unless they are "alike".
    """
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
    """Prints how many of an evaluation's batches ran, if host 1 gets SIGTERM in the first."""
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


def score_and_hang(model, output):
    """Prints a step's mean score from a reward model.

    Then the second host hangs in a reward, and gets SIGTERM.
    """

    def hangs(completions):
        if learner.steps_done == 1 and jax.process_index() == 1:
            threading.Timer(
                0.2, signal.pthread_kill, [threading.main_thread().ident, signal.SIGTERM]
            ).start()
            threading.Event().wait()
        return tiny.share_of_letters(completions)

    score = mean_score(model)
    options = {"output_dir": output, "batch_size": 2, "max_steps": 3}
    learner = tiny.rl_learner(
        tl.load(model), config=tl.GRPOConfig(beta=0), rewards=hangs, **options
    )
    try:
        learner.train(tiny.prompts(4))
    finally:
        print(json.dumps(score))


def mean_score(model, **options):
    scorer, tokenizer = tl.load(model, **options)
    score_head.attach(scorer, tokenizer.pad_token_id)
    weight = scorer.score.weight
    weight.set_value(weight.get_value() + 1)
    rollout = tl.RolloutConfig(max_tokens_to_generate=4, temperature=0)
    return tl.evaluate(
        *tl.load(model, **options), tiny.prompts(5), tl.RewardModel(scorer), rollout
    )["reward"]


def fill_the_first_hosts_disk(model, output):
    """Prints the error that the run ends with."""

    class Fills(tl.Callback):
        def on_step(self, learner, metrics):
            if jax.process_index() == 0:
                Path(output, "metrics.jsonl").symlink_to("/dev/full")

    learner = tl.SFTLearner(
        *tl.load(model), training_config=tiny.training(output_dir=output, max_steps=3)
    )
    try:
        learner.train([{"prompt": "2 + 2 =", "completion": " 4"}] * 2, callbacks=[Fills()])
    except tl.UserError as error:
        print(json.dumps(str(error)))


if __name__ == "__main__":
    task, port, process_id, *arguments = sys.argv[1:]
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    tl.configure_process()
    tl.initialize(f"127.0.0.1:{port}", 2, int(process_id))
    globals()[task](*arguments)
