import json
import shutil

import pytest

import tunix_like as tl
from tunix_like.cli.main import main
from tunix_like.report.logs import Logs

HOSTILE = (
    "</pre><script>document.title = 'ran'</script><img src=x onerror=alert(1)> "
    "{{ 7 * 7 }} &amp; $x^$ 日本語"
)


def write_run(folder, steps=20, rate=1e-6):
    def write(name, records):
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))

    folder.mkdir(parents=True)
    (folder / "settings.json").write_text(
        json.dumps({"learner": "GRPOLearner", "learning_rate": rate, "model": HOSTILE})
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
    }
    write(
        "samples.jsonl",
        [sample | {"step": i, "reward": 10 * i + j} for i in range(1, steps + 1) for j in range(3)],
    )
    return folder


def test_the_best_and_worst_samples_come_from_the_first_and_last_tenth(tmp_path):
    groups = Logs.read(write_run(tmp_path / "a")).samples()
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
        assert page.locator("script").count() == 0
        images_loaded = page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")
        assert images_loaded == [True, True]
        first_phase = page.locator("#phases tr").nth(1).inner_text()
        assert first_phase.split() == ["rollout", "1.000", "1.000"]
        assert page.locator(".differs th").all_text_contents() == ["learning_rate"]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
