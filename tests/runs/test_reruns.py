"""A rerun goes on if, and only if, the checkpoint holds what the command describes.

Each remedy that an error names works.
"""

import collections
import json
import shutil

import optax
import pytest

import tunix_like as tl
from tests import jobs, tiny
from tests.runs.test_resume import contents, saved_steps
from tunix_like.devices import memory
from tunix_like.rewards.functions import import_file

ROWS = [{"prompt": f"{i:02} + 1 =", "completion": f" {i + 1:02}"} for i in range(12)]


def sft(output, rows=ROWS, held_out=None, template=None, config=None, callbacks=(), **options):
    model, tokenizer = tiny.load()
    tokenizer.chat_template = template or tokenizer.chat_template
    defaults = {"output_dir": output, "batch_size": 4, "max_steps": 2}
    learner = tl.SFTLearner(model, tokenizer, config, tiny.training(**defaults | options))
    return learner.train(rows, held_out, callbacks=callbacks)


def grpo(
    output, reward=tiny.share_of_letters, config=None, kind=tl.GRPOLearner, rollouts=None, **options
):
    engine = tiny.Scripted(([100, 101, tiny.END], "stop"), ([40, 41, tiny.END], "stop"))
    training = tiny.training(**{"output_dir": output, "batch_size": 2, "max_steps": 1} | options)
    cluster = tl.RLCluster(*tiny.load(), rollout_engine=None if rollouts else engine)
    config = config or tl.GRPOConfig(num_generations=2, beta=0)
    return kind(
        cluster,
        config,
        reward,
        training,
        tl.RolloutConfig(max_tokens_to_generate=8),
        rollouts=rollouts,
    ).train(ROWS)


@pytest.fixture(scope="module")
def finished_once(tmp_path_factory):
    sft(output := tmp_path_factory.mktemp("finished"))
    return output


@pytest.fixture
def finished(finished_once, tmp_path):
    return shutil.copytree(finished_once, tmp_path / "run")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"rows": [row | {"completion": "0"} for row in ROWS]},
            "8 of the 8 rows that were trained on",
        ),
        ({"optimizer": optax.sgd(0.1)}, "the optimizer has changed"),
        ({"template": tiny.TEMPLATE + " "}, "the chat template has changed"),
        ({"batch_size": 2}, "batch_size was 4 and is 2"),
        ({"config": tl.SFTConfig(max_length=11)}, "max_length was None and is 11"),
    ],
)
def test_a_change_to_what_was_learned_is_refused_until_it_is_allowed(
    finished, caplog, change, message
):
    before = contents(finished)
    with pytest.raises(tl.UserError, match=f"{message}.*another output_dir.*allow_changes"):
        sft(finished, **change)
    assert contents(finished) == before

    assert len(sft(finished, max_steps=3, allow_changes=True, **change)) == 1
    assert message in caplog.text
    assert sft(finished, max_steps=3, **change) == []  # the changed job is now the folder's


def test_a_finished_job_says_that_nothing_was_trained(finished, capsys):
    assert sft(finished, progress=True) == []
    said = capsys.readouterr().err
    assert (
        "Nothing was trained" in said and "The trained model" not in said and "Going on" not in said
    )


def test_a_shorter_run_is_refused_and_changes_that_train_nothing_are_not_recorded(finished, caplog):
    with pytest.raises(tl.UserError, match="it has taken 2 steps, and max_steps is 1"):
        sft(finished, max_steps=1)
    records = [(finished / name).read_text() for name in ("job.json", "settings.json")]
    assert sft(finished, max_steps=1, learning_rate=0.5, allow_changes=True) == []
    assert "had ended at step 2" in caplog.text
    assert [(finished / name).read_text() for name in ("job.json", "settings.json")] == records


def test_a_script_that_trains_in_two_stages_can_be_rerun(tmp_path):
    def script():
        learner = tl.SFTLearner(
            *tiny.load(), None, tiny.training(output_dir=tmp_path, batch_size=4, max_steps=1)
        )
        first = learner.train(ROWS)
        learner.training_config.max_steps = 2
        return len(first), len(learner.train(ROWS))

    assert [script(), script()] == [(1, 1), (0, 0)]


def test_more_rows_do_not_lift_a_decayed_rate_unasked(tmp_path):
    sft(tmp_path, ROWS[:4], schedule="cosine", max_steps=None, batch_size=2)
    with pytest.raises(tl.UserError, match="the cosine schedule ended at step 2, and ends at 6"):
        sft(tmp_path, schedule="cosine", max_steps=None, batch_size=2)


def test_new_ids_do_not_make_other_rows(finished):
    assert sft(finished, [row | {"uid": str(i)} for i, row in enumerate(ROWS)]) == []


def test_the_models_config_and_its_end_token_belong_to_the_job(finished):
    def rerun(model, tokenizer):
        tl.SFTLearner(
            model, tokenizer, None, tiny.training(output_dir=finished, batch_size=4, max_steps=2)
        ).train(ROWS)

    with pytest.raises(tl.UserError, match=r"config\.json has changed"):
        rerun(*tiny.load(tiny.folder(rms_norm_eps=0.1)))
    model, tokenizer = tiny.load()
    tokenizer.eos_token = tiny.CONTROL[0]
    with pytest.raises(tl.UserError, match="the tokenizer has changed"):
        rerun(model, tokenizer)


def test_the_best_folder_is_described_as_it_is(tmp_path, capsys):
    options = {
        "held_out": ROWS,
        "eval_every": 1,
        "checkpoint_every": 1,
        "keep_best": True,
        "learning_rate": 1e-2,
    }
    sft(tmp_path, **options)
    shutil.rmtree(tmp_path / "checkpoints/2")
    sft(tmp_path, max_steps=1, progress=True, **options)
    assert "best holds the model of step 2" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "best")
    sft(tmp_path, max_steps=1, progress=True, **options)
    assert "That model is no longer in" in capsys.readouterr().err


def test_fewer_epochs_than_the_checkpoints_are_refused(tmp_path):
    sft(tmp_path, ROWS[:4], max_steps=None, num_epochs=2)
    with pytest.raises(tl.UserError, match="it has trained for 2 epochs, and num_epochs is 1"):
        sft(tmp_path, ROWS[:4], max_steps=None)


def test_a_longer_schedule_is_another_job_once_the_rate_has_begun_to_fall(tmp_path):
    sft(tmp_path, schedule="cosine", max_steps=1)
    sft(tmp_path, schedule="cosine", max_steps=2)
    with pytest.raises(
        tl.UserError, match="max_steps was 2 and is 4, which changes the rates of the cosine"
    ):
        sft(tmp_path, schedule="cosine", max_steps=4)


def test_another_setting_within_the_users_optimizer_is_noticed_and_keeps_its_state(
    tmp_path, caplog
):
    sft(tmp_path, optimizer=optax.sgd(0.1, momentum=0.9))
    assert sft(tmp_path, optimizer=optax.sgd(0.1, momentum=0.9)) == []
    with pytest.raises(tl.UserError, match="of the optimizer has changed"):
        sft(tmp_path, optimizer=optax.sgd(0.2, momentum=0.9))
    sft(tmp_path, optimizer=optax.sgd(0.2, momentum=0.9), max_steps=3, allow_changes=True)
    assert "starts afresh" not in caplog.text


def test_the_code_of_a_reward_belongs_to_the_job_and_its_comments_do_not(tmp_path):
    def run(body):
        (tmp_path / "reward.py").write_text(f"def size(completions):\n    {body}\n")
        shutil.rmtree(tmp_path / "__pycache__", ignore_errors=True)
        import_file.cache_clear()
        return grpo(tmp_path / "run", f"{tmp_path}/reward.py:size")

    run("return [len(text) for text in completions]")
    assert run("return [len(text) for text in completions]  # in characters") == []
    with pytest.raises(tl.UserError, match="of the reward size has changed"):
        run("return [-len(text) for text in completions]")


def test_what_a_reward_gathers_while_it_runs_does_not_make_another_job(tmp_path):
    def reward(completions):
        seen.append(completions)
        counts["calls"] += 1
        return tiny.share_of_letters(completions)

    seen, counts = [], {"calls": 0}
    for steps in (1, 2, 3):
        assert len(grpo(tmp_path, reward, max_steps=steps)) == 1


def test_the_settings_and_the_code_of_episodes_belong_to_the_job(tmp_path):
    def environment(reward):
        class Environment:
            def reset(self, row):
                return [{"role": "user", "content": row["prompt"]}]

            def step(self, text):
                return tl.Reply(reward=reward * len(text), done=True)

        return Environment

    grpo(tmp_path, rollouts=tl.Episodes(environment(1), max_turns=2))
    assert grpo(tmp_path, rollouts=tl.Episodes(environment(1), max_turns=2)) == []
    with pytest.raises(tl.UserError, match=r"rollouts\.max_turns was 2 and is 3"):
        grpo(tmp_path, rollouts=tl.Episodes(environment(1), max_turns=3))
    with pytest.raises(tl.UserError, match=r"make_environment has changed \(reward\)"):
        grpo(tmp_path, rollouts=tl.Episodes(environment(-1), max_turns=2))


def test_a_new_beta_acts_when_it_is_allowed(tmp_path):
    def run(beta, steps, **options):
        config = tl.PPOConfig(num_generations=2, num_iterations=1, beta=beta)
        return grpo(tmp_path, config=config, kind=tl.PPOLearner, max_steps=steps, **options)

    run(0.05, 1)
    assert run(0.5, 2, allow_changes=True)[0]["beta"] == 0.5


def test_new_held_out_rows_are_not_judged_against_the_old_best(tmp_path):
    options = {"eval_every": 1, "patience": 2, "keep_best": True, "learning_rate": 1e-2}
    sft(tmp_path, held_out=ROWS, **options)
    earlier_best = (tmp_path / "best/model.safetensors").read_bytes()
    harder = [row | {"completion": row["completion"] + "zq" * 4} for row in ROWS]
    history = sft(tmp_path, held_out=harder, max_steps=5, **options)
    assert (
        len(history) == 3
        and min(step["eval/loss"] for step in history) > jobs.logged(tmp_path)[1]["eval/loss"]
    )
    assert (tmp_path / "best-until-2/model.safetensors").read_bytes() == earlier_best


def test_async_dapo_uses_no_row_twice_across_a_resume(tmp_path):
    class Recording(tl.DAPOLearner):
        def _finish_step(self, step, began):
            used.extend(visit.digest for visit in step.visits)
            return super()._finish_step(step, began)

    def reward(
        prompts, completions
    ):  # only every third prompt tells its samples apart, so steps draw more rows
        return [
            score * (int(prompt[:2]) % 3 == 0)
            for prompt, score in zip(prompts, tiny.share_of_letters(completions), strict=True)
        ]

    class StopAtOnce(tl.Callback):
        def on_step(self, learner, metrics):
            return True

    used = []
    for callbacks in ([StopAtOnce()], []):
        engine = tiny.Scripted(([100, 101, tiny.END], "stop"), ([40, 41, tiny.END], "stop"))
        config = tl.DAPOConfig(num_generations=2, max_staleness=1)
        options = {"cluster": {"rollout_engine": engine}, "output_dir": tmp_path, "batch_size": 2}
        tiny.rl_learner(tiny.load(), Recording, config, reward, **options).train(
            ROWS, callbacks=callbacks
        )
    assert sorted(collections.Counter(used).values()) == [1] * len(ROWS)


@pytest.mark.parametrize("mend", [lambda rows: [ROWS[0], *rows[1:]], lambda rows: rows[1:]])
def test_a_bad_row_among_the_first_may_be_mended_or_deleted(tmp_path, monkeypatch, mend):
    monkeypatch.setattr(
        "tunix_like.runs.preflight.SECONDS_TO_CHECK_AHEAD", 0
    )  # as in a file too large to check ahead
    rows = [ROWS[0] | {"completion": {"not": "text"}}, *ROWS[1:]]
    options = {"max_steps": None, "batch_size": 1, "seed": 1}
    with pytest.raises(tl.UserError, match="Row 1"):
        sft(tmp_path, rows, **options)
    assert saved_steps(tmp_path)
    sft(tmp_path, mend(rows), **options)
    assert len(jobs.logged(tmp_path)) == len(mend(rows))


def test_a_row_too_long_for_memory_is_named_after_a_save_and_max_length_goes_on(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(memory, "spare_bytes", lambda mesh: 8 * 2**20)
    rows = [*ROWS[:9], {"prompt": "Long:", "completion": "x" * 30_000}, *ROWS[9:]]
    options = {"max_steps": None, "shuffle": False}
    with pytest.raises(
        tl.UserError, match=r"Row 10: A sequence of 300\d\d tokens.*--max_length (\d+)"
    ) as raised:
        sft(tmp_path, rows, **options)
    assert saved_steps(tmp_path) == [2]
    advised = int(str(raised.value).rpartition("--max_length ")[2].partition(")")[0])
    assert [
        step["dropped_rows"]
        for step in sft(tmp_path, rows, config=tl.SFTConfig(max_length=advised), **options)
    ] == [1, 0]


def test_a_model_whose_checkpoints_are_gone_is_not_replaced(finished, caplog):
    shutil.rmtree(finished / "checkpoints")
    before = contents(finished)
    with pytest.raises(
        tl.UserError, match=r"holds a trained model, but .* has no checkpoint.*move model away"
    ):
        sft(finished)
    assert contents(finished) == before

    (finished / "model").rename(finished / "earlier")
    assert len(sft(finished)) == 2
    assert "starts again from step 0" in caplog.text


def test_a_learner_that_is_given_other_rows_trains_on_all_of_them(loaded):
    learner = tl.SFTLearner(*loaded, training_config=tiny.training(batch_size=4))
    learner.train(ROWS[:4])
    assert len(learner.train(ROWS[4:])) == 2


def test_held_out_rows_that_are_trained_on_are_counted_aloud(tmp_path, caplog):
    sft(None, held_out=ROWS[:3])
    assert "3 of" in caplog.text


@pytest.mark.parametrize("name", ["job.json", "checkpoints/job.json", "settings.json"])
def test_an_empty_record_or_a_blank_line_in_a_log_does_no_harm(finished, name):
    (finished / name).write_text("")
    first, second = (finished / "metrics.jsonl").read_text().splitlines(keepends=True)
    (finished / "metrics.jsonl").write_text(f"{first}\n{second}\n")
    with pytest.raises(tl.UserError, match="batch_size was 4"):
        sft(finished, batch_size=2)
    sft(finished, max_steps=3)
    assert [
        json.loads(line)["step"] for line in (finished / "metrics.jsonl").open() if line.strip()
    ] == [1, 2, 3]
