"""One workload on Tunix, through its trainers."""

import importlib.metadata

import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformers
import tunix
from tunix.models import dummy_model_creator
from tunix.models.qwen3 import model as qwen3

from benchmarks import workloads

work, folder = workloads.from_command_line()
clock, micro = workloads.Clock(), work.micro["tunix"]
mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
compute_dtype = jnp.bfloat16 if work.accelerated else jnp.float32
adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(work.learning_rate))
NEVER = 10**9


def make_model(weight_dtype):
    sizes = workloads.CONFIGS[work.model]
    config = qwen3.ModelConfig(
        num_layers=sizes["num_hidden_layers"],
        vocab_size=sizes["vocab_size"],
        embed_dim=sizes["hidden_size"],
        hidden_dim=sizes["intermediate_size"],
        num_heads=sizes["num_attention_heads"],
        num_kv_heads=sizes["num_key_value_heads"],
        head_dim=sizes["head_dim"],
        rope_theta=int(sizes["rope_theta"]),
        norm_eps=1e-6,
        use_tied_embedding=True,
        dtype=compute_dtype,
        param_dtype=weight_dtype,
        use_flash_attention=work.accelerated and work.task == "grpo",
    )
    return dummy_model_creator.create_dummy_model(qwen3.Qwen3, config, mesh, weight_dtype)


def grpo():
    def reward(prompts, completions, **_):
        clock.mark()  # called once a step, so the marks are a whole step apart
        return workloads.reward(prompts, completions)

    config = tunix.ClusterConfig(
        role_to_mesh=dict.fromkeys((tunix.Role.ACTOR, tunix.Role.REFERENCE, tunix.Role.ROLLOUT), mesh),
        rollout_engine="vanilla",
        gc_collect_after_weight_sync=False,
        training_config=tunix.RLTrainingConfig(
            actor_optimizer=adamw,
            max_steps=work.steps,
            eval_every_n_steps=NEVER,
            mini_batch_size=work.rows,
            rollout_micro_batch_size=work.rows,
            train_micro_batch_size=micro,
            compute_logps_micro_batch_size=micro,
        ),
        rollout_config=tunix.RolloutConfig(
            max_prompt_length=work.prompt,
            max_tokens_to_generate=work.completion,
            kv_cache_size=work.prompt + work.completion,
            temperature=1.0,
            top_p=1.0,
            eos_tokens=[workloads.EOS],
            data_type=compute_dtype,
        ),
    )
    cluster = tunix.RLCluster(
        actor=make_model(jnp.float32),
        reference=make_model(compute_dtype),
        tokenizer=transformers.PreTrainedTokenizerFast.from_pretrained(folder),
        cluster_config=config,
    )
    learner = tunix.GRPOLearner(cluster, tunix.GRPOConfig(num_generations=work.group, beta=work.beta), reward)
    batches = np.array([row["prompt"] for row in work.prompts()]).reshape(work.steps, work.rows)
    clock.start()
    learner.train([{"prompts": prompts} for prompts in batches])


with mesh:
    {"grpo": grpo}[work.task]()
clock.report(f"tunix {importlib.metadata.version('google-tunix')}")
