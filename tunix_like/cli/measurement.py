"""Decides from the flags of `eval` how a model is measured, and measures one model at a time."""

import dataclasses
from typing import Any

import tunix_like as tl
from tunix_like.cli import loading
from tunix_like.cli.job import Job
from tunix_like.cli.training_flags import algo_config_class, flags_of
from tunix_like.config import checks, inputs
from tunix_like.config.supervised import SupervisedConfig
from tunix_like.data.chat import default_template
from tunix_like.data.contents import trained_columns
from tunix_like.data.order import row_at
from tunix_like.data.rows import Rows
from tunix_like.errors import require
from tunix_like.models.decoder import Decoder
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.rl import results
from tunix_like.rl.evaluation import with_gold_answer
from tunix_like.rl.results import Evaluation
from tunix_like.runs.loading import needs_base

WITHOUT_REWARD = "without a reward, where nothing is sampled"
# The settings of the training loop that also act when a loss is only measured.
LOOP_SETTINGS = ("batch_size", "micro_batch_tokens")


class Measurement:
    """Scores a model's answers, measures a training method's loss, or for SFT does both.

    Given the flags that trained, it measures what that run's own evaluations did.

    Attributes:
        method: The training command whose loss is measured, or None if only answers are scored.
    """

    def __init__(self, job: Job, rows: Rows) -> None:
        self._job = job
        self._rows = rows
        self._arguments = job[inputs.EvalArguments]
        self._training = job.training_flags
        self._training_values = self._training.values if self._training else {}
        self._reward_fns = loading.load_reward_fns(job)
        reward_model = job[inputs.RewardArguments].reward_model
        self._scores_answers = bool(self._reward_fns or reward_model)
        self.method = self._choose_method()
        self._rollout_config = self._choose_sampling()
        self._refuse_unread_flags()
        if reward_model:
            self._reward_fns.append(tl.RewardModel(*loading.load_model(job, reward_model)))

    def of(self, model_name: str) -> Evaluation:
        """Loads a model and measures it. Nothing of the model is kept."""
        model, tokenizer = self._load(model_name)
        default_template.set_if_needed(tokenizer, self._rows)
        if self.method is None:
            return self._answers(model, tokenizer, self._rows)
        if model.has_scalar_head and not self._arguments.method:
            self.method = "reward"
        learner = self._learner(self.method, model, tokenizer, model_name)
        if not (self._scores_answers or self._arguments.output or self._arguments.compare_to):
            return Evaluation(learner.evaluate(self._rows), [], {}, rows_digest=0)

        losses = tl.evaluate_loss(learner, self._rows)
        if not self._scores_answers:
            return losses
        kept = [with_gold_answer(row_at(self._rows, i)) for i in results.kept_rows(losses)]
        return results.with_losses(self._answers(model, tokenizer, kept), losses)

    def description(self) -> str:
        """Returns what is measured, as in "the dpo loss against MODEL"."""
        parts = []
        if self.method:
            other_model = self._training_values.get("teacher") or self._reference
            against = f" against {other_model}" if other_model else ""
            parts.append(f"the {self.method} loss{against}")
        if self._scores_answers:
            temperature = self._rollout_config.temperature
            kind = f"samples at temperature {temperature:g}" if temperature else "greedy answers"
            parts.append(f"the reward of {kind}")
        return " and ".join(parts)

    def unused_flags(self) -> list[str]:
        """Returns the flags that were set for training, and have no effect here."""
        if not self._training:
            return []
        used = set()
        if self.method:
            used = {field.name for field in dataclasses.fields(algo_config_class(self.method))}
            used |= {"reference", "teacher"} & flags_of(self.method).keys()
            used |= set(LOOP_SETTINGS)
        unused = [name for name in self._training.that_were_set() if name not in used]
        for field in dataclasses.fields(tl.RolloutConfig):
            given = getattr(self._job[tl.RolloutConfig], field.name)
            if given not in (checks.default_of(field), getattr(self._rollout_config, field.name)):
                unused.append(field.name)
        return unused

    # What the flags ask for.

    def _choose_method(self) -> str | None:
        if self._arguments.method:
            require(
                self._arguments.method == "sft" or not self._scores_answers,
                f"--method {self._arguments.method} measures a loss. Leave out the reward.",
            )
            return self._arguments.method
        commands = self._training.commands if self._training else []
        if self._scores_answers:
            is_sft = commands == ["sft"] or ("sft" in commands and self._arguments.max_length)
            return "sft" if is_sft else None

        methods = [c for c in commands if issubclass(algo_config_class(c), SupervisedConfig)]
        row = row_at(self._rows, 0)
        fitting = [m for m in methods if trained_columns(row, algo_config_class(m).data_format)]
        # SFT can read such rows too, but a whole command that trains on them is hardly SFT's.
        is_judged = str(row.get("label")).lower() in ("true", "false")
        likely = "kto" if is_judged else "dpo"
        if likely in fitting and "output_dir" in self._training_values:
            return likely
        return next(iter(fitting or methods), "sft")

    def _choose_sampling(self) -> tl.RolloutConfig:
        config = self._job[tl.RolloutConfig]
        if not self._training:
            return config
        if self._scores_answers:
            # A run's temperature is for exploring. Its own evaluations are greedy.
            wants_samples = "temperature" in self._training.overrides
            wants_samples |= (
                self._arguments.num_samples > 1 or "num_samples" in self._training.typed
            )
            return config if wants_samples else dataclasses.replace(config, temperature=0.0)
        if self._training_values.get("on_policy_share"):  # The student of a teacher samples.
            return config
        return tl.RolloutConfig(chat_template_kwargs=config.chat_template_kwargs)

    def _refuse_unread_flags(self) -> None:
        arguments = self._arguments
        if self.method is None and not self._training:
            reason = "with a reward. max_prompt_length limits prompts"
            checks.unread(arguments, ["max_length"], reason)
        if not self._scores_answers:
            checks.unread(arguments, ["num_samples", "pass_at"], WITHOUT_REWARD)
            checks.unread(arguments, ["reward_weights", "reward_manager"], "without a reward")
            if not self._training:
                checks.unread(arguments, ["seed"], WITHOUT_REWARD)
                self._rollout_config.refuse_sampling_settings(WITHOUT_REWARD)
        require(
            self.method != "distill" or self._training_values.get("teacher"),
            "The distill loss compares the model with its teacher. Give --teacher.",
        )
        # A whole training command may ask for the figures of the model that it starts from.
        has_other_model = self._reference not in (None, self._job[inputs.ModelArguments].model)
        is_meant = self._training_values.keys() & {"output_dir", "reference"}
        require(
            has_other_model or is_meant or not self._reads_reference,
            f"The {self.method} loss compares the model with a reference. "
            "Give --reference, the model that training started from.",
        )

    @property
    def _reads_reference(self) -> bool:
        if self.method is None or "reference" not in flags_of(self.method):
            return False
        config = self._config(algo_config_class(self.method))
        return not isinstance(config, tl.PreferenceConfig) or tl.PairLoss(config).needs_reference

    @property
    def _reference(self) -> str | None:
        """The name of the model that the loss compares with. By default, training began with it."""
        if not (self._training and self._reads_reference):
            return None
        return self._training.values.get("reference") or self._training.starting_model

    def _config(self, config_class: Any) -> Any:
        """Returns an algorithm's config, with those of its fields that the flags gave."""
        values = self._training_values | dataclasses.asdict(self._arguments)
        values["chat_template_kwargs"] = self._job[tl.RolloutConfig].chat_template_kwargs
        names = [field.name for field in dataclasses.fields(config_class)]
        return config_class(**{name: values[name] for name in names if name in values})

    # Loading and measuring.

    def _load(self, name: str, lora: tl.LoRAConfig | None = None) -> tuple[Decoder, Tokenizer]:
        """Loads a model, with those of the flags for `--model` that were meant for it."""
        given = self._job[inputs.ModelArguments]
        arguments = dataclasses.replace(given, model=name, lora=lora)
        training = self._training
        started_from = training.starting_model if training else given.model
        overrides = training.overrides if training and name == given.model else ()
        if training and name != started_from:
            # Any other model has its own template and tokens, as the run's exports do too.
            if "chat_template" not in overrides:
                arguments.chat_template = None
            if "added_tokens" not in overrides:
                arguments.added_tokens = []
        # A base that was typed for this evaluation is for whichever of the models needs one.
        is_base_for_eval = training and "base_model" in training.overrides
        if not (needs_base(name) if is_base_for_eval else name == started_from):
            arguments.base_model = None
        return loading.load_model(self._job.replacing(arguments))

    def _answers(self, model: Decoder, tokenizer: Tokenizer, rows: Rows) -> Evaluation:
        return tl.evaluate_answers(
            model,
            tokenizer,
            rows,
            self._reward_fns,
            self._rollout_config,
            num_samples=self._arguments.num_samples,
            pass_at=self._arguments.pass_at,
            seed=self._arguments.seed,
            algo_config=self._config(tl.AlgorithmConfig),
        )

    def _learner(self, method: str, model: Decoder, tokenizer: Tokenizer, model_name: str) -> Any:
        config = self._config(algo_config_class(method))
        keywords: dict[str, Any] = {}
        if method == "distill":
            keywords["teacher"], _ = loading.load_model(self._job, self._training_values["teacher"])
            keywords["rollout_config"] = self._rollout_config
        if self._reference not in (None, model_name):
            keywords["reference"] = self._load_reference()
        learner_class = getattr(tl, config.learner)
        return learner_class(model, tokenizer, config, self._loop_config(), **keywords)

    def _load_reference(self) -> Decoder:
        assert self._training and self._reference
        if self._training.values.get("reference"):
            return loading.load_model(self._job, self._reference)[0]
        # Under QLoRA, the reference was the quantised model. New adapters change nothing else.
        lora = self._training.values.get("lora")
        return self._load(self._reference, lora if lora and lora.base_bits else None)[0]

    def _loop_config(self) -> tl.TrainingConfig:
        values = self._training_values
        settings = {name: values[name] for name in LOOP_SETTINGS if values.get(name)}
        return tl.TrainingConfig(seed=self._arguments.seed, **settings)
