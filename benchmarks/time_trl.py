"""One workload on TRL, through its trainers and the libraries that they stand on."""

import datasets
import peft
import torch
import transformers
import trl

from benchmarks import workloads

work, folder, scratch = workloads.from_command_line()
clock, micro = workloads.Clock(), work.micro["trl"]
tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
device, compute_dtype = ("cuda", torch.bfloat16) if work.accelerated else ("cpu", torch.float32)


class Marks(transformers.TrainerCallback):
    def on_train_begin(self, *_, **__):
        clock.start()

    def on_step_end(self, *_, **__):
        if work.accelerated:
            torch.cuda.synchronize()
        clock.mark()


def trainer(kind, config_kind, rows, extra=None, **settings):
    config = config_kind(
        output_dir=scratch,
        max_steps=work.steps,
        learning_rate=work.learning_rate,
        lr_scheduler_type="constant",
        gradient_accumulation_steps=work.rows // micro,
        gradient_checkpointing=False,
        bf16=work.accelerated,
        use_cpu=not work.accelerated,
        model_init_kwargs={"dtype": compute_dtype if work.lora_rank else torch.float32},
        report_to="none",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        **settings,
    )
    return kind(
        model=folder,
        args=config,
        train_dataset=datasets.Dataset.from_list(rows) if isinstance(rows, list) else rows,
        processing_class=tokenizer,
        callbacks=[Marks()],
        peft_config=peft.LoraConfig(r=work.lora_rank, target_modules="all-linear")
        if work.lora_rank
        else None,
        **extra or {},
    )


def supervised(kind, config_kind, rows):
    return trainer(
        kind,
        config_kind,
        rows,
        per_device_train_batch_size=micro,
        train_sampling_strategy="sequential",
        max_length=None,
        torch_compile=work.accelerated,
    )


def grpo():
    trainer(
        trl.GRPOTrainer,
        trl.GRPOConfig,
        work.data(),
        {"reward_funcs": workloads.reward},
        per_device_train_batch_size=micro * work.group,
        num_generations=work.group,
        beta=work.beta,
        max_completion_length=work.completion,
        shuffle_dataset=False,
    ).train()


def load(_=None):
    """The weights are mapped lazily, so they are copied to the device, as a first step would."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=compute_dtype)
    transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return model._apply(lambda weight: weight.to(device, copy=True))


def sample():
    def generate(rows):
        inputs = tokenizer([row["prompt"] for row in rows], return_tensors="pt").to(device)
        ids = model.generate(**inputs, max_new_tokens=work.completion, do_sample=True, top_k=0)
        tokenizer.batch_decode(ids[:, work.prompt :])

    model = load()
    clock.time(generate, work.batches())


def export():
    model = load().float()
    clock.time(
        lambda path: (model.save_pretrained(path), tokenizer.save_pretrained(path)),
        [scratch] * work.steps,
    )


def checkpoint():
    model = load().float()
    optimizer = torch.optim.AdamW(model.parameters())
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    optimizer.step()
    optimizer.zero_grad()

    def save(path):
        model.save_pretrained(path)
        torch.save(optimizer.state_dict(), f"{path}/optimizer.pt")

    clock.time(save, [scratch] * work.steps)


def read():
    def tokenize(path):
        rows = datasets.load_dataset("json", data_files=path, cache_dir=scratch, split="train")
        supervised(trl.SFTTrainer, trl.SFTConfig, rows)

    clock.time(tokenize, [workloads.write_rows(work, scratch)])


{
    "grpo": grpo,
    "sft": lambda: supervised(trl.SFTTrainer, trl.SFTConfig, work.data()).train(),
    "dpo": lambda: supervised(trl.DPOTrainer, trl.DPOConfig, work.data()).train(),
    "sample": sample,
    "load": lambda: clock.time(load, range(work.steps)),
    "export": export,
    "checkpoint": checkpoint,
    "read": read,
}[work.task]()
clock.report(f"trl {trl.__version__}")
