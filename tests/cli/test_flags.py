import pytest

import tunix_like as tl
from tests import jobs
from tunix_like.cli.main import main, parse
from tunix_like.config import inputs

START = ["grpo", "--model", "m", "--data", "a"]


def error_of(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main(list(arguments))
    (line,) = capsys.readouterr().err.splitlines()
    return line.removeprefix("tunix-like: error: ")


def test_repeated_flags_add_up_and_replace_what_a_config_file_gave(tmp_path):
    (tmp_path / "job.yaml").write_text("reward: [old]\nstop_strings: [old]\n")
    flags = ["--config", f"{tmp_path}/job.yaml", "--data=b", "--stop_strings", "s"]
    flags += ["--reward", "x", "--reward", "y"]
    flags += ["--reward_weights", "1", "--reward_weights", "0.5"]
    flags += ["--lora.targets", "q", "--lora.targets", "k"]
    job = parse([*START, *flags])
    assert job[inputs.TrainingData].data == ["a", "b"]
    assert job[inputs.RewardArguments].reward == ["x", "y"]
    assert job[tl.RolloutConfig].stop_strings == ["s"]
    assert job[tl.GRPOConfig].reward_weights == [1, 0.5]
    assert job[inputs.ModelArguments].lora.targets == ["q", "k"]


def test_the_rows_of_each_data_flag_are_trained_on(folder, tmp_path):
    (tmp_path / "a.csv").write_text("text\none\ntwo\n")
    (tmp_path / "b.jsonl").write_text('{"text": "three"}\n')
    data = ["--data", f"{tmp_path}/a.csv", "--data", f"{tmp_path}/b.jsonl", "--batch_size", "1"]
    model = ["--model", str(folder), "--mesh", '{"fsdp": 1}']
    main(["sft", *model, *data, "--num_epochs", "1", "--output_dir", f"{tmp_path}/out"])
    assert len(jobs.logged(tmp_path / "out")) == 3


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--lora.rnk", "3"], "Unknown flag --lora.rnk. Did you mean --lora.rank?"),
        (["--lora.rank", "x"], "--lora.rank: Expected int, but got x."),
        (
            ["--columns", "{}", "--columns", "{}"],
            "--columns is given twice. Put all of its entries in one mapping.",
        ),
        (["--config", "typo.yaml"], "typo.yaml:2: lora: There is no setting 'rnk'."),
        (
            ["--config", "broken.yaml"],
            "broken.yaml: This is not valid YAML: mapping values are not allowed "
            "in this context (line 2, column 7)",
        ),
        (["--reward_timeout", "3"], "reward_timeout would have no effect without a --reward."),
    ],
)
def test_a_wrong_flag_gets_a_short_message(tmp_path, monkeypatch, capsys, flags, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typo.yaml").write_text("lora:\n  rnk: 3\n")
    (tmp_path / "broken.yaml").write_text("model: a\n  data: [b\n")
    assert error_of(capsys, *START, *flags) == expected


def test_a_reference_at_beta_0_is_refused(folder, tmp_path, capsys):
    flags = ["--model", str(folder), "--reference", str(folder), "--beta", "0"]
    flags += ["--data", "sums", "--reward", "last_number", "--output_dir", str(tmp_path)]
    assert "--reference null" in error_of(capsys, "grpo", *flags)


def test_sampling_flags_are_refused_where_nothing_is_sampled(capsys):
    error = error_of(capsys, "eval", "--model", "m", "--data", "sums", "--temperature", "0.5")
    assert error == "temperature would have no effect without a reward, where nothing is sampled."


def test_control_characters_in_the_data_do_not_reach_the_terminal(folder, tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("\x1b[2Jone,\x07two\n1,2\n")
    error = error_of(capsys, "inspect", "--model", str(folder), "--data", f"{tmp_path}/rows.csv")
    assert error.isprintable() and r"\x07two" in error


def test_allow_changes_is_not_kept_in_the_recipe():
    job = parse([*START, "--output_dir", "out", "--allow_changes"])
    assert job[tl.TrainingConfig].allow_changes and "allow_changes: false" in job.yaml


def test_inspect_says_what_would_stop_training(folder, tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("text,category\nIt rains.,weather\nWe won.,sport\n")
    main(["inspect", "--model", str(folder), "--data", f"{tmp_path}/rows.csv"])
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("Training would stop") and "category" in last
