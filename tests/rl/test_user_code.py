"""User code that edits its arguments, exits or hangs, and rollout sources with several users."""

import asyncio
import contextlib
import copy
import json
import os
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tunix_like as tl
from tests import tiny
from tunix_like.rl.rollouts import SingleTurn

ROWS = [{"prompt": "Ask."}]


@pytest.fixture(scope="module")
def frozen():
    """A model that no test here trains."""
    return tiny.load()


class Says:
    """An engine whose samples for a request are these texts in turn."""

    def __init__(self, tokenizer, *texts):
        self.replies = [[*tokenizer.encode(text), tiny.END] for text in texts]

    def update_weights(self, weights):
        pass

    def generate(self, requests, config):
        def samples(count):
            replies = [self.replies[i % len(self.replies)] for i in range(count)]
            return [tl.Sample(ids, [-1.0] * len(ids), "stop") for ids in replies]

        return [samples(len(request.seeds)) for request in requests]


class Scored(Exception):
    """It carries a step's rollouts out before the update."""


class Sampling(tl.GRPOLearner):
    def collate_fn(self, steps):
        raise Scored(steps)


def learner_of(frozen, source, rewards=(), texts=("a",), training=None, **config):
    cluster = tl.RLCluster(*frozen, rollout_engine=Says(frozen[1], *texts))
    rollout = tl.RolloutConfig(max_tokens_to_generate=256)
    return Sampling(
        cluster, tl.GRPOConfig(beta=0, **config), rewards, training, rollout, rollouts=source
    )


def steps_of(learner, rows=ROWS):
    with pytest.raises(Scored) as scored:
        learner.step(rows)
    return scored.value.args[0]


def replying(reply):
    class World:
        def reset(self, row):
            return "Go."

        def step(self, text):
            return reply()

    return tl.Episodes(World, max_turns=2)


def test_an_environment_that_pops_from_its_row_earns_in_full_and_leaves_the_row_alone(frozen):
    class Grader:
        def reset(self, row):
            self.tests = row["tests"]
            assert row["lock"] is lock
            return row["prompt"]

        def step(self, text):
            passed = bool(self.tests and self.tests.pop())
            return tl.Reply(messages="Next.", reward=float(passed), done=not self.tests)

    lock = threading.Lock()
    rows = [{"prompt": "Go.", "tests": [1, 2, 3], "lock": lock}]
    steps = steps_of(learner_of(frozen, tl.Episodes(Grader), num_generations=8), rows)
    assert [step.total_reward for step in steps] == [3] * 8
    assert rows[0]["tests"] == [1, 2, 3]


def test_a_reward_that_edits_the_transcript_changes_neither_the_rows_nor_the_logged_samples(frozen):
    def vandal(prompts, transcript, notes):
        for messages in (*prompts, *transcript, *notes):
            messages[-1].clear()
        return [0]

    rows = [{"prompt": "Go.", "notes": [{"a": 1}]}]
    learner = learner_of(frozen, replying(lambda: tl.Reply(messages="More.")), vandal)
    learner.evaluate(rows)
    assert learner.samples[0]["prompt"] == [{"role": "user", "content": "Go."}]
    assert learner.samples[0]["turns"][-1]["response"] == [{"role": "user", "content": "More."}]
    assert rows[0]["notes"] == [{"a": 1}]


async def cancelled():
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (sys.exit, r"called exit\(\)"),
        (cancelled, "raised CancelledError"),
        (lambda: next(iter([])), "raised StopIteration"),
        (lambda: None, "must return a Reply"),
        (lambda: tl.Reply(reward="1"), "gave the reward '1'"),
        (lambda: tl.Reply(metrics={"state": "won"}), "gave the metric 'state': 'won'"),
        (lambda: tl.Reply(metrics=[1]), "must give a dict as its metrics"),
    ],
)
def test_a_bad_environment_is_named_with_its_row(frozen, reply, message):
    with pytest.raises(tl.UserError, match=f"^Row 1: World.step {message}"):
        learner_of(frozen, replying(reply)).evaluate(ROWS)


def test_users_metrics_keep_their_names_unless_the_learner_has_those(loaded):
    class Manager(tl.SequenceRewardManager):
        def _prepare_log_metrics(self, prompts, completions, rewards, sum_rewards):
            return {"reward": ([99], max), "best": (sum_rewards, max)}

    given = {"loss": 50, "step": 50, "turns": 50, "tokens": 50, "solved": True, "absent": None}
    source = replying(lambda: tl.Reply(reward=1, done=True, metrics=given))
    cluster = tl.RLCluster(*loaded, rollout_engine=Says(loaded[1], "a"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tl.registry.reward_managers, "mine", Manager)
        config = tl.GRPOConfig(beta=0, num_generations=2, reward_manager="mine")
        metrics = tl.GRPOLearner(cluster, config, ["length"], rollouts=source).step(ROWS)
    assert [metrics[name] for name in ("loss", "step", "turns", "tokens", "reward")] == [
        0,
        1,
        1,
        4,
        -1,
    ]
    assert [metrics[f"environment/{name}"] for name in ("loss", "step", "turns", "tokens")] == [
        50
    ] * 4
    assert (metrics["solved"], metrics["best"], metrics["manager/reward"]) == (1, -2, 99)
    assert "absent" not in metrics


class Plain(tl.Problem):
    def reward(self, context, probe, response):
        return 0


def echo(prompts):
    return ["b"] * len(prompts)


def test_a_lone_surrogate_in_a_reply_is_replaced(frozen):
    text = "a\ud83d b\ud83d\ude00"
    (step, _) = steps_of(
        learner_of(frozen, replying(lambda: tl.Reply(messages=text)), num_generations=2)
    )
    assert "a\ufffd b😀" in frozen[1].decode(step.context_ids)
    trees = tl.TreeSampler(Plain(), lambda prompts: [text] * len(prompts), tree_depth=2)
    assert "a\ufffd b😀" in frozen[1].decode(steps_of(learner_of(frozen, trees))[-1].context_ids)


@pytest.mark.filterwarnings("ignore:.*timed out or died")
def test_a_completion_whose_scoring_failed_does_not_win_through_another_reward(frozen):
    def tests(completions):
        return [os._exit(1) if completions[0] == "c" else 1]

    rewards = [tl.Isolated(tests, 60, workers=1), "length"]
    steps = steps_of(learner_of(frozen, None, rewards, ["aaaa", "bbbbbb", "c"], num_generations=3))
    assert [step.total_reward for step in steps] == [1 - 5, 1 - 7, 1 - 7]


def test_exit_in_a_reward_saves_the_run_and_stops_it_with_an_error(loaded, tmp_path):
    calls = []

    def quitter(completions):
        calls.append(completions)
        return [0] * len(completions) if len(calls) == 1 else sys.exit(0)

    cluster = tl.RLCluster(*loaded, rollout_engine=Says(loaded[1], "a"))
    training = tiny.training(output_dir=str(tmp_path), max_steps=3, batch_size=1)
    learner = tl.GRPOLearner(cluster, tl.GRPOConfig(beta=0, num_generations=2), quitter, training)
    with pytest.raises(tl.UserError, match=r"quitter called exit\(0\)"):
        learner.train(ROWS)
    assert (tmp_path / "checkpoints" / "1").is_dir()


def test_rows_are_checked_before_training_and_evaluation_but_not_in_each_step(frozen):
    def picky(completions):
        return [0] * len(completions)

    def check_row(row):
        if row["prompt"] == "?":
            raise tl.UserError("No.")

    picky.check_row = check_row
    rows = [*ROWS, {"prompt": "?"}]
    with pytest.raises(tl.UserError, match=r"^Row 2: .*No\."):
        tl.evaluate(*frozen, rows, picky)
    with pytest.raises(tl.UserError, match=r"^Row 2: .*No\."):
        learner_of(frozen, None, picky, training=tiny.training()).train(rows)
    assert len(steps_of(learner_of(frozen, None, picky, num_generations=2), rows)) == 4


def call_of(name):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': {}})}</tool_call>"


def use_tool(frozen, tool, text, prompt="Go.", **options):
    """Returns the metrics of one turn, and the replies to it."""
    tool.__doc__ = "Does it."
    source = tl.ToolUse([tool], max_turns=1, call_format="hermes", **options)
    learner = learner_of(frozen, source, "length", [text])
    metrics = learner.evaluate([{"prompt": prompt}])
    return metrics, [message["content"] for message in learner.samples[0]["turns"][0]["response"]]


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ("<think>I could CALL", 0),
        ("<think>CALL</think> No.", 0),
        ("<think>a</think> b <think>CALL", 0),
        ("<|channel>thought\nCALL<channel|>No.", 0),
        ("<|channel>thought\nCALL", 0),
        ("<think>CALL</think>CALL", 1),
        ("<|channel>thought\nCALL<channel|>CALL", 1),
    ],
)
def test_a_call_inside_reasoning_is_not_run(frozen, text, calls):
    made = []

    def launch():
        made.append(1)

    metrics, _ = use_tool(frozen, launch, text.replace("CALL", call_of("launch")))
    assert len(made) == metrics["tools/calls"] == calls


@pytest.mark.parametrize(("closing", "replies"), [("", []), ("</think>", ["done"])])
def test_a_call_inside_a_thought_that_the_prompt_opened_is_not_run(loaded, closing, replies):
    def launch():
        return "done"

    loaded[1].chat_template = tiny.TEMPLATE.replace(
        "assistant\n{% endif", "assistant\n<think>\n{% endif"
    )
    assert use_tool(loaded, launch, closing + call_of("launch"))[1] == replies


def test_a_tool_that_exits_or_is_cancelled_fails_like_any_other(frozen):
    async def quitter():
        sys.exit(3)

    def impatient():
        raise TimeoutError("no answer")

    for tool, error in (
        (cancelled, "CancelledError: "),
        (quitter, "SystemExit: 3"),
        (impatient, "TimeoutError: no answer"),
    ):
        metrics, replies = use_tool(frozen, tool, call_of(tool.__name__))
        assert replies == [f"Error: {error}"] and metrics["tools/failed"] == 1


def test_an_async_tool_times_out_even_if_it_ignores_cancellation_or_blocks_the_loop(
    frozen, monkeypatch
):
    released = threading.Event()

    async def stubborn():
        while not released.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0.01)

    async def blocking():
        released.wait(60)

    try:
        for tool in (stubborn, blocking):
            assert (
                use_tool(frozen, tool, call_of(tool.__name__), timeout=0.5)[0]["tools/timed_out"]
                == 1
            )
        monkeypatch.setattr("tunix_like.rewards.user_code.LEAST_SECONDS_BLOCKED", 0)
        with pytest.raises(
            tl.UserError, match="blocking can't start, because an async function has blocked"
        ):
            use_tool(frozen, blocking, call_of("blocking"), timeout=0.2)
    finally:
        released.set()


def test_a_problem_that_edits_its_arguments_grows_the_same_tree(frozen):
    class Editing(tl.Problem):
        def start(self, row):
            return [{"role": "user", "content": row["topics"].pop()}]

        def tester_prompt(self, context):
            context.insert(0, {"role": "system", "content": "Probe."})
            return context

        def target_prompt(self, context, probe):
            context.clear()
            return probe

        def advance(self, context, probe, response):
            context += [
                {"role": "assistant", "content": probe},
                {"role": "user", "content": response},
            ]
            return context

        def reward(self, context, probe, response):
            context.append(probe)
            return len(context)

    class EditingNodes(Editing):
        def rewards(self, nodes):
            for node in nodes:
                node.context.append(node.probe)
                node.context_ids.clear()
                node.completion.tokens.clear()
            return [len(node.context) for node in nodes]

    rows = [{"prompt": "?", "topics": ["rain"]}]
    before = copy.deepcopy(rows)
    for problem in (Editing(), EditingNodes()):
        steps = steps_of(
            learner_of(frozen, tl.TreeSampler(problem, echo, tree_depth=2), texts="xy"), rows
        )
        assert [step.reward for step in steps] == [2, 4, 4, 2, 4, 4]
        assert [message["content"] for message in steps[-1].context] == ["rain", "y", "b"]
        assert (
            frozen[1].decode(steps[-1].context_ids).count("Probe.") == 1 and steps[-1].length == 2
        )
        assert rows == before


@pytest.mark.parametrize(
    "method", ["start", "tester_prompt", "target_prompt", "advance", "reward", "rewards"]
)
def test_exit_in_a_problem_names_the_method(frozen, method):
    def leave(self, *arguments):
        sys.exit()

    leave.__name__ = method
    problem = type("Quitter", (Plain,), {method: leave})()
    with pytest.raises(tl.UserError, match=rf"Quitter\.{method} called exit"):
        learner_of(frozen, tl.TreeSampler(problem, echo, tree_depth=2)).evaluate(ROWS)


def test_a_problem_that_gives_no_prompt_is_named(frozen):
    class Forgetful(Plain):
        def target_prompt(self, context, probe):
            pass

    with pytest.raises(
        tl.UserError, match=r"Forgetful\.target_prompt must return a text or a list of messages"
    ):
        learner_of(frozen, tl.TreeSampler(Forgetful(), echo)).evaluate(ROWS)


def test_exit_in_a_target_names_it(frozen):
    with pytest.raises(tl.UserError, match="The target <lambda> called exit"):
        learner_of(frozen, tl.TreeSampler(Plain(), lambda prompts: sys.exit())).evaluate(ROWS)


SOURCES = {
    "single turn": SingleTurn,
    "episodes": lambda: replying(lambda: tl.Reply(done=True)),
    "tools": lambda: tl.ToolUse([tl.calculator], call_format="hermes"),
    "trees": lambda: tl.TreeSampler(Plain(), echo, tree_depth=1),
}


@pytest.mark.parametrize("name", SOURCES)
def test_an_evaluation_does_not_take_over_a_learners_source(frozen, name, monkeypatch):
    monkeypatch.setattr("tunix_like.rl.cluster.Engine", lambda codec: Says(frozen[1], "other"))
    source = SOURCES[name]()
    learner = learner_of(frozen, source, lambda completions: [1])
    for given in (source, learner.rollouts):
        config = tl.RolloutConfig(temperature=0.1, max_tokens_to_generate=8)
        assert (
            tl.evaluate(*frozen, ROWS, lambda completions: [5], config, rollouts=given)["reward"]
            == 5
        )
    assert learner.evaluate(ROWS)["reward"] == 1 and learner.samples[0]["completion"] == "a"
    assert learner.rollouts.prompter.config.temperature == learner.rollout_config.temperature


@pytest.mark.parametrize("name", SOURCES)
def test_two_learners_can_share_a_source(frozen, name):
    source = SOURCES[name]()
    learners = [learner_of(frozen, source, "length", [text]) for text in ("a", "bbb")]
    assert [learner.evaluate(ROWS)["reward"] for learner in learners] == [-2, -4]


def test_a_problem_in_two_samplers_gets_the_log_probs_of_the_one_that_calls_it(frozen, monkeypatch):
    monkeypatch.setattr(tl.TreeSampler, "_log_probs", lambda self, *arguments: self.tree_width)
    both_inside = threading.Barrier(2)

    class Meeting(tl.Problem):
        def reward(self, context, probe, response):
            both_inside.wait(60)
            return self.log_probs("actor", [], [])

    class Threaded(tl.Problem):
        def reward(self, context, probe, response):
            with ThreadPoolExecutor() as pool:
                return pool.submit(self.log_probs, "actor", [], []).result()

    for problem, threads in ((Meeting(), 2), (Threaded(), 1)):
        learners = [learner_of(frozen, tl.TreeSampler(problem, echo, width, 1)) for width in (2, 3)]
        with ThreadPoolExecutor(threads) as pool:
            assert list(pool.map(lambda learner: learner.evaluate(ROWS)["reward"], learners)) == [
                2,
                3,
            ]


def test_each_argument_of_a_source_shows_in_its_settings(frozen):
    other_model = tiny.load(tiny.folder(seed=1))

    def other_tool():
        """Does nothing."""

    limits = {"max_turns": 2, "max_total_tokens": 99}
    cases = [
        (tl.Episodes, {"make_environment": dict}, {"make_environment": list, **limits}),
        (
            tl.ToolUse,
            {"tools": [tl.calculator]},
            {
                "tools": [other_tool],
                "timeout": 1,
                "max_result_length": 9,
                "call_format": "llama3",
                **limits,
            },
        ),
        (
            tl.TreeSampler,
            {"problem": Plain(), "target": frozen},
            {
                "problem": Plain(),
                "target": other_model,
                "tree_width": 5,
                "tree_depth": 5,
                "discount": 0.5,
                "target_config": tl.RolloutConfig(temperature=0.3),
            },
        ),
    ]
    for kind, arguments, changes in cases:
        settings = kind(**arguments).settings()
        assert kind(**arguments).settings() == settings
        for name, value in changes.items():
            assert kind(**arguments | {name: value}).settings() != settings, name


def test_an_environment_may_keep_a_connection_that_belongs_to_its_thread(loaded):
    class Database:
        def __init__(self):
            self.connection = sqlite3.connect(":memory:")

        def reset(self, row):
            self.connection.execute("create table answers as select 3 as reward")
            return "Ask."

        def step(self, text):
            return tl.Reply(
                reward=self.connection.execute("select reward from answers").fetchone()[0],
                done=True,
            )

    short = tl.RolloutConfig(max_tokens_to_generate=4)
    assert (
        tl.evaluate(*loaded, [{"id": 1}] * 8, (), short, rollouts=tl.Episodes(Database))["reward"]
        == 3
    )
