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
from tunix.sft import peft_trainer, utils
from tunix.sft.dpo import dpo_trainer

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
    batches = np.array([row["prompt"] for row in work.data()]).reshape(work.steps, work.rows)
    clock.start()
    learner.train([{"prompts": prompts} for prompts in batches])


def fed(make_input, *arrays):
    """Tunix takes ids, a micro-batch at a time. Its trainer bounds the work in flight, so the marks keep its pace."""
    clock.start()
    for start in range(0, work.steps * work.rows, micro):
        yield make_input(*(ids[start : start + micro] for ids in arrays))
        if (start + micro) % work.rows == 0:
            clock.mark()


def sft():
    def model_input(batch):
        real = batch.input_tokens != workloads.PAD
        return {
            "input_tokens": batch.input_tokens,
            "input_mask": batch.input_mask,
            "positions": utils.build_positions_from_mask(real),
            "attention_mask": utils.make_causal_attn_mask(real),
        }

    config = tunix.TrainingConfig(eval_every_n_steps=NEVER, gradient_accumulation_steps=work.rows // micro)
    trainer = tunix.PeftTrainer(make_model(jnp.float32), adamw, config).with_gen_model_input_fn(model_input)
    ids = work.ids(work.prompt + work.completion, 0)
    trainer.train(fed(lambda x: peft_trainer.TrainingInput(input_tokens=x, input_mask=np.ones_like(x)), ids), None)


def dpo():
    def make_input(*sides):
        named = dict(zip(("prompt", "chosen", "rejected"), sides, strict=True))
        masks = {f"{name}_mask": np.ones_like(ids) for name, ids in named.items()}
        return dpo_trainer.TrainingInput(**{f"{name}_ids": ids for name, ids in named.items()}, **masks)

    config = tunix.DPOTrainingConfig(eval_every_n_steps=NEVER, gradient_accumulation_steps=work.rows // micro)
    trainer = tunix.DPOTrainer(make_model(jnp.float32), make_model(compute_dtype), adamw, config)
    trainer.train(fed(make_input, work.ids(work.prompt, 0), *(work.ids(work.completion, i) for i in (1, 2))), None)


with mesh:
    {"grpo": grpo, "sft": sft, "dpo": dpo}[work.task]()
clock.report(f"tunix {importlib.metadata.version('google-tunix')}")
