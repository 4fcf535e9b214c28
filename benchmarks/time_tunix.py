"""One workload on Tunix, through its trainers."""

import importlib.metadata

import jax
import jax.numpy as jnp
import numpy as np
import optax
import qwix
import transformers
import tunix
from flax import nnx
from tunix.generate import sampler
from tunix.models.qwen3 import model as qwen3
from tunix.models.qwen3 import params
from tunix.rl import utils as rl_utils
from tunix.rl.ppo import ppo_learner
from tunix.sft import peft_trainer, utils
from tunix.sft.dpo import dpo_trainer

from benchmarks import workloads

work, folder, _ = workloads.from_command_line()
clock, micro, sizes = workloads.Clock(), work.micro["tunix"], workloads.CONFIGS[work.model]
mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
compute_dtype = jnp.bfloat16 if work.accelerated else jnp.float32
adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(work.learning_rate))
NEVER = 10**9


def load_tokenizer():
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def load(weight_dtype=compute_dtype):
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
        use_tied_embedding=sizes["tie_word_embeddings"],
        dtype=compute_dtype,
        param_dtype=weight_dtype,
        use_flash_attention=work.accelerated and work.task in ("grpo", "ppo"),
    )
    return params.create_model_from_safe_tensors(folder, config, mesh, weight_dtype)


def trainable():
    if not work.lora_rank:
        return load(jnp.float32)
    provider, base = (
        qwix.LoraProvider(module_path=".*_proj", rank=work.lora_rank, alpha=work.lora_rank),
        load(),
    )
    return qwix.apply_lora_to_model(base, provider, rngs=nnx.Rngs(0), **base.get_model_input())


def rl(kind, algorithm, **models):
    def reward(prompts, completions, **_):
        clock.mark()  # called once a step, so the marks are a whole step apart
        return workloads.reward(prompts, completions)

    longest = max(len(prompt) for prompt, *_ in work.ids())
    roles = (tunix.Role.ACTOR, tunix.Role.REFERENCE, tunix.Role.ROLLOUT, tunix.Role.CRITIC)
    config = tunix.ClusterConfig(
        role_to_mesh=dict.fromkeys(roles, mesh),
        rollout_engine="vanilla",
        gc_collect_after_weight_sync=False,
        training_config=tunix.RLTrainingConfig(
            actor_optimizer=adamw,
            critic_optimizer=adamw,
            max_steps=work.steps,
            eval_every_n_steps=NEVER,
            mini_batch_size=work.rows,
            rollout_micro_batch_size=work.rows,
            train_micro_batch_size=micro,
            compute_logps_micro_batch_size=micro,
        ),
        rollout_config=tunix.RolloutConfig(
            max_prompt_length=longest,
            max_tokens_to_generate=work.completion,
            kv_cache_size=longest + work.completion,
            temperature=1.0,
            top_p=1.0,
            eos_tokens=[workloads.EOS],
            data_type=compute_dtype,
        ),
    )
    cluster = tunix.RLCluster(
        actor=trainable(),
        reference=load(),
        tokenizer=load_tokenizer(),
        cluster_config=config,
        **models,
    )
    learner = kind(cluster, algorithm, reward)
    batches = [{"prompts": np.array([row["prompt"] for row in rows])} for rows in work.batches()]
    clock.start()
    learner.train(batches)


def ppo():
    algorithm = ppo_learner.PPOConfig(num_iterations=work.epochs, beta=work.beta)
    rl(ppo_learner.PPOLearner, algorithm, critic=rl_utils.create_critic_model(trainable()))


def padded(rows, left=False):
    """Ragged rows get one of a few widths, each of which compiles once."""
    longest = max(map(len, rows))
    width = longest if isinstance(work.prompt, int) else max(1 << (longest - 1).bit_length(), 64)
    return np.stack(
        [np.pad(row, (width - len(row), 0) if left else (0, width - len(row))) for row in rows]
    )


def fed(make_input):
    """Tunix takes ids, a micro-batch at a time.

    Its trainer bounds the work in flight, so the marks keep its pace.
    """
    rows = work.ids()
    inputs = [
        make_input(*zip(*rows[start : start + micro], strict=True))
        for start in range(0, len(rows), micro)
    ]
    clock.start()
    for count, one in enumerate(inputs, 1):
        yield one
        if count * micro % work.rows == 0:
            clock.mark()


def sft():
    def make_input(prompts, answers, _):
        pairs = list(zip(prompts, answers, strict=True))
        mask = (
            padded(
                [
                    np.concatenate([prompt * work.trains_on_prompts, answer])
                    for prompt, answer in pairs
                ]
            )
            > 0
        )
        return peft_trainer.TrainingInput(
            input_tokens=padded(list(map(np.concatenate, pairs))), input_mask=mask
        )

    def model_input(batch):
        real = batch.input_tokens != workloads.PAD
        return {
            "input_tokens": batch.input_tokens,
            "input_mask": batch.input_mask,
            "positions": utils.build_positions_from_mask(real),
            "attention_mask": utils.make_causal_attn_mask(real),
        }

    config = tunix.TrainingConfig(
        eval_every_n_steps=NEVER, gradient_accumulation_steps=work.rows // micro
    )
    tunix.PeftTrainer(trainable(), adamw, config).with_gen_model_input_fn(model_input).train(
        fed(make_input), None
    )


def dpo():
    def make_input(prompts, chosen, rejected):
        answers = np.split(padded(chosen + rejected), 2)
        named = {"prompt": padded(prompts, left=True), "chosen": answers[0], "rejected": answers[1]}
        masks = {f"{name}_mask": np.int32(ids != workloads.PAD) for name, ids in named.items()}
        return dpo_trainer.TrainingInput(
            **{f"{name}_ids": ids for name, ids in named.items()}, **masks
        )

    config = tunix.DPOTrainingConfig(
        eval_every_n_steps=NEVER, gradient_accumulation_steps=work.rows // micro
    )
    tunix.DPOTrainer(trainable(), load(), adamw, config).train(fed(make_input), None)


def sample():
    layers, heads = sizes["num_hidden_layers"], sizes["num_key_value_heads"]
    cache = sampler.CacheConfig(work.prompt + work.completion, layers, heads, sizes["head_dim"])
    draw = sampler.Sampler(load(), load_tokenizer(), cache)
    clock.time(
        lambda rows: draw(
            [row["prompt"] for row in rows],
            work.completion,
            work.prompt,
            temperature=1.0,
            top_p=1.0,
        ),
        work.batches(),
    )


with mesh:
    {
        "grpo": lambda: rl(
            tunix.GRPOLearner, tunix.GRPOConfig(num_generations=work.group, beta=work.beta)
        ),
        "ppo": ppo,
        "sft": sft,
        "dpo": dpo,
        "sample": sample,
        "load": lambda: clock.time(
            lambda _: (jax.block_until_ready(nnx.state(load())), load_tokenizer()),
            range(work.steps),
        ),
    }[work.task]()
clock.report(f"tunix {importlib.metadata.version('google-tunix')}")
