"""One workload on TRL, through its trainers."""

import tempfile

import datasets
import torch
import transformers
import trl

from benchmarks import workloads

work, folder = workloads.from_command_line()
clock, micro = workloads.Clock(), work.micro["trl"]


class Marks(transformers.TrainerCallback):
    def on_train_begin(self, *_, **__):
        clock.start()

    def on_step_end(self, *_, **__):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        clock.mark()


with tempfile.TemporaryDirectory() as output:
    settings = {
        "output_dir": output,
        "max_steps": work.steps,
        "learning_rate": work.learning_rate,
        "lr_scheduler_type": "constant",
        "gradient_accumulation_steps": work.rows // micro,
        "gradient_checkpointing": False,
        "bf16": work.accelerated,
        "use_cpu": not work.accelerated,
        "model_init_kwargs": {"dtype": torch.float32},
        "report_to": "none",
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
    }
    common = {
        "model": folder,
        "processing_class": transformers.PreTrainedTokenizerFast.from_pretrained(folder),
        "callbacks": [Marks()],
    }
    common["train_dataset"] = datasets.Dataset.from_list(work.data())
    if work.task == "grpo":
        config = trl.GRPOConfig(
            per_device_train_batch_size=micro * work.group,
            num_generations=work.group,
            beta=work.beta,
            max_completion_length=work.completion,
            **settings,
        )
        trainer = trl.GRPOTrainer(args=config, reward_funcs=workloads.reward, **common)
    else:
        kind, settings_kind = {"sft": (trl.SFTTrainer, trl.SFTConfig), "dpo": (trl.DPOTrainer, trl.DPOConfig)}[
            work.task
        ]
        config = settings_kind(
            per_device_train_batch_size=micro, max_length=None, torch_compile=work.accelerated, **settings
        )
        trainer = kind(args=config, **common)
    trainer.train()
clock.report(f"trl {trl.__version__}")
