import json
import shutil

import pytest

import tunix_like as tl
from tunix_like.cli.main import main
from tunix_like.report import plots, samples
from tunix_like.report.logs import Logs

HOSTILE = (
    "</pre><script>document.title = 'ran'</script><img src=x onerror=alert(1)> "
    "{{ 7 * 7 }} &amp; $x^$ 日本語"
)
LINE_COUNT = """cell => {
    const range = document.createRange();
    range.selectNodeContents(cell);
    return range.getClientRects().length;
}"""


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_run(folder, steps=20, rate=1e-6):
    def write(name, records):
        write_lines(folder / name, records)

    folder.mkdir(parents=True)
    (folder / "settings.json").write_text(
        json.dumps(
            {"learner": "GRPOLearner", "learning_rate": rate, "model": HOSTILE + "/models" * 20}
        )
    )
    times = {"seconds/rollout": 1.0, "seconds/step": 4.0}
    write(
        "metrics.jsonl",
        [{"step": i, "reward": i / steps, "loss": None, **times} for i in range(1, steps + 1)],
    )
    write("eval.jsonl", [{"step": 0, "eval/reward": 0.1}])
    sample = {
        "prompt": [{"role": "user", "content": HOSTILE}],
        "completion": HOSTILE,
        "finish_reason": "stop",
        "gold": HOSTILE,
        "scores": {HOSTILE: 0.25},
    }
    write(
        "samples.jsonl",
        [sample | {"step": i, "reward": 10 * i + j} for i in range(1, steps + 1) for j in range(3)],
    )
    return folder


def test_the_best_and_worst_samples_come_from_the_first_and_last_tenth(tmp_path):
    groups = samples.select(Logs.read(write_run(tmp_path / "a"))).training
    rewards = {title: [sample["reward"] for sample in group] for title, group in groups.items()}
    assert rewards == {
        "Best, early": [22, 21],
        "Worst, early": [10, 11],
        "Best, late": [202, 201],
        "Worst, late": [190, 191],
    }


def test_a_killed_runs_half_written_line_is_passed_over_and_a_long_run_is_averaged(tmp_path):
    run = write_run(tmp_path / "a", steps=2000)
    with (run / "metrics.jsonl").open("a") as lines:
        lines.write('{"step": 2001, "rew')
    steps, rewards = tl.plot(run, metrics=["reward"]).axes[0].lines[0].get_data()
    assert (len(steps), steps[0], steps[-1]) == (500, 4, 2000)
    assert rewards[0] == pytest.approx(2.5 / 2000)


@pytest.mark.parametrize(
    ("state", "shown"), [(41, "<pre>41</pre>"), ({"a": 1}, ": 1}</pre>"), ([], "<pre>[]</pre>")]
)
def test_a_problems_own_state_is_shown_as_it_is(tmp_path, state, shown):
    run = write_run(tmp_path / "a", steps=1)
    (run / "samples.jsonl").write_text(
        json.dumps({"step": 1, "reward": 1, "prompt": state, "completion": ""}) + "\n"
    )
    assert shown in tl.write_report(run, tmp_path / "a.html").read_text()


def test_each_reward_has_a_curve_even_if_it_is_only_held_out(tmp_path):
    run = write_run(tmp_path / "a")
    write_lines(run / "metrics.jsonl", [{"step": 1, "loss": 2e-7, "token_accuracy": 0.5}])
    scores = {"eval/reward": 0.75, "eval/rewards/a": 0.5, f"eval/rewards/{'b' * 70}": 0.25}
    write_lines(run / "eval.jsonl", [{"step": 0, **scores}])
    figure = tl.plot(run)
    titles = [axes.get_title("left").replace("\n", "") for axes in figure.axes]
    assert titles == ["reward", "rewards/a", f"rewards/{'b' * 70}", "loss", "token_accuracy"]
    assert figure.axes[2].lines[1].get_ydata() == [0.25]
    figure.draw_without_rendering()
    drawn = figure.get_tightbbox()
    assert drawn.x1 <= figure.get_figwidth() and drawn.y1 <= figure.get_figheight()

    write_lines(run / "eval.jsonl", [{"step": 0, "eval/reward": 0.5, "eval/rewards/a": 0.5}])
    assert plots.default_metrics([Logs.read(run)]) == ["reward", "loss", "token_accuracy"]


def test_a_held_out_answer_stands_beside_the_first_one_to_its_prompt(tmp_path):
    run = write_run(tmp_path / "a")
    logged = [(0, "a", 0), (0, "b", 0.5), (5, "a", 9), (9, "b", 0.25), (9, "a", 1), (9, "c", 0)]
    records = [
        {"step": step, "prompt": prompt, "completion": "", "reward": reward, "held_out": True}
        for step, prompt, reward in logged
    ]
    write_lines(run / "samples.jsonl", records)
    assert samples.select(Logs.read(run)).held_out == {
        "Best": [records[4] | {"before": records[0]}, records[3] | {"before": records[1]}],
        "Worst": [records[5] | {"before": None}],
    }


@pytest.mark.parametrize("rates", [[1e-5, 2e-5], [1e-5, 2e-5, 3e-5, 4e-5, 4e-5, 2e-5]])
def test_an_earlier_releases_rate_and_adapter_are_found(tmp_path, rates):
    run = write_run(tmp_path / "a")
    settings = {"model": "/models/base", "learning_rate": None, "warmup_steps": 4}
    (run / "settings.json").write_text(json.dumps(settings))
    steps = [{"step": i, "learning_rate": rate} for i, rate in enumerate(rates, start=1)]
    write_lines(run / "metrics.jsonl", steps)
    assert "<td>4e-05</td>" in tl.write_report(run, tmp_path / "a.html").read_text()
    for typed, shown in [("../base/", "/models/base"), ("sft/adapter", "sft/adapter")]:
        (run / "config.yaml").write_text(f"model: {typed}\n")
        assert Logs.read(run).settings["model"] == shown


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_log_that_an_editor_has_saved_again_is_read_whole(tmp_path, encoding):
    path = write_run(tmp_path / "a") / "metrics.jsonl"
    steps = Logs.read(path.parent).steps
    path.write_bytes(path.read_text().strip().replace("\n", "\r\n\r\n").encode(encoding))
    assert Logs.read(path.parent).steps == steps


@pytest.mark.parametrize("line", ["{", "[1]", '{"loss": 1}', '{"step": 2, "loss": "1,5"}'])
def test_a_damaged_line_is_named(tmp_path, line):
    run = write_run(tmp_path / "a")
    (run / "metrics.jsonl").write_text(f'{{"step": 1}}\n{line}\n')
    with pytest.raises(tl.UserError, match=r"metrics.jsonl, line 2.* Delete that line"):
        Logs.read(run)


def test_a_report_replaces_only_a_report(tmp_path, capsys):
    run = write_run(tmp_path / "a")
    mine = tmp_path / "notes.html"
    mine.write_text("mine")
    for _ in range(2):
        main(["report", str(run)])
        assert capsys.readouterr().out == f"{run / 'report.html'}\n"
    with pytest.raises(tl.UserError, match="is not a report"):
        tl.write_report([run], mine)
    with pytest.raises(tl.UserError, match="not a run's folder"):
        tl.write_report([tmp_path], tmp_path / "new.html")
    assert mine.read_text() == "mine"


@pytest.mark.interfaces
@pytest.mark.parametrize("width", [1280, 375])
def test_in_a_browser_markup_stays_text_and_nothing_is_fetched(tmp_path, width):
    from playwright.sync_api import sync_playwright

    runs = [write_run(tmp_path / "<b>$a^$"), write_run(tmp_path / "b", steps=7, rate=1e-5)]
    path = tmp_path / "both.html"
    main(["report", *map(str, runs), "--output", str(path)])
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": width, "height": 800})
        fetched = []
        messages = []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("console", lambda message: messages.append(message.text))
        page.goto(path.as_uri())
        assert fetched == [path.as_uri()] and messages == [] and page.title() == "<b>$a^$, b"
        assert page.locator("pre.model").all_text_contents() == [HOSTILE] * 16
        assert page.locator("pre.gold").all_text_contents() == [HOSTILE] * 16
        assert page.locator("#settings th div", has_text="learning_rate").evaluate(LINE_COUNT) == 1
        assert page.locator("script").count() == 0
        images_loaded = page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")
        assert images_loaded == [True, True]
        first_phase = page.locator("#phases tr").nth(1).inner_text()
        assert first_phase.split() == ["rollout", "1.000", "1.000"]
        assert page.locator(".differs th").all_text_contents() == ["learning_rate"]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
