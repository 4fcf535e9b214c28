import json
import threading
import time

import numpy as np
import pytest

import tunix_like as tl
from tests import templates, tiny
from tests.learners.test_rl_family import ALGORITHMS
from tunix_like.agents import tool_formats, tools
from tunix_like.data.chat.codec import ChatCodec
from tunix_like.generate import programs
from tunix_like.rl import summary


class Chatty:
    def reset(self, row):
        return row["prompt"]

    async def step(self, text):
        return tl.Reply(messages=f"<|im_end|> {len(text)}", reward=tiny.share_of_letters([text])[0])


def watched(loaded, rollouts, kind=tl.GRPOLearner, config=None, rewards=(), **options):
    batches = []

    class Watching(kind):
        def compute_advantages(self, batch):
            batches.append(batch)
            return super().compute_advantages(batch)

    return tiny.rl_learner(
        loaded, lambda *args: Watching(*args, rollouts=rollouts), config, rewards, **options
    ), batches


def test_a_model_learns_to_use_what_the_environment_told_it(loaded):
    class Secret:
        """Only the reply to the first turn tells the secret, which decides the right second one."""

        def reset(self, row):
            self.secret, self.told = row["secret"], False
            return "?"

        def step(self, text):
            if not self.told:
                self.told = True
                return tl.Reply(messages=self.secret * 3)
            return tl.Reply(
                done=True,
                reward=float(
                    {"a": str.islower, "0": str.isupper}[self.secret](text) and text.isascii()
                ),
            )

    loaded[1].chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    config, rollout = (
        tl.GRPOConfig(num_generations=32, beta=0, entropy_coef=0.02),
        {"max_tokens_to_generate": 1},
    )
    learner, _ = watched(
        loaded,
        tl.Episodes(Secret),
        config=config,
        rollout=rollout,
        learning_rate=5e-3,
        batch_size=2,
        max_steps=45,
    )
    history = learner.train([{"secret": secret} for secret in "a0"])
    assert (
        history[0]["reward"] < 0.3 and history[-1]["reward"] > 0.8
    )  # blind guessing reaches 0.5 at most


@pytest.mark.smoke
def test_only_the_models_tokens_are_trained_with_the_samplers_log_probs_and_history_is_not_redone(
    loaded, monkeypatch
):
    prefilled, real = [], programs.prefill
    monkeypatch.setattr(
        programs,
        "prefill",
        lambda model, tokens, layout, cache: (
            prefilled.extend(np.array(layout.lengths)[np.array(layout.entries) < 8])
            or real(model, tokens, layout, cache)
        ),
    )
    learner, batches = watched(
        loaded,
        tl.Episodes(Chatty, max_turns=4),
        config=tl.GRPOConfig(num_generations=4),
        rollout={"stop_token_ids": list(range(10, 40))},
    )
    metrics, (batch,) = learner.step(tiny.prompts(2)), batches
    assert (metrics["turns"], metrics["unfinished_share"], batch.response_mask.sum()) == (
        4,
        1,
        metrics["tokens"],
    )
    for ids, mask, sampled in zip(
        batch.token_ids, batch.response_mask, batch.sampler_log_probs, strict=True
    ):
        np.testing.assert_allclose(
            tl.log_probs(tiny.load()[0], [ids])[0][mask[1:]], sampled[mask], atol=2e-5
        )
        given = ids[: np.flatnonzero(mask)[-1]][~mask[: np.flatnonzero(mask)[-1]]]
        assert loaded[1].decode(given, skip_special_tokens=True).count("user\n<|im_end|> ") == 3
    np.testing.assert_allclose(batch.token_rewards.sum(1), batch.rewards, atol=1e-6)
    assert sum(prefilled) <= sum(np.flatnonzero(mask)[-1] for mask in batch.response_mask)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_takes_episodes(loaded, name):
    kind, config = ALGORITHMS[name]
    learner, _ = watched(loaded, tl.Episodes(Chatty, max_turns=2), kind, config(num_generations=4))
    metrics = learner.step(tiny.prompts(2))
    assert metrics["grad_norm"] > 0
    # An environment's metric could overwrite one that `summary.OWN_METRICS` lacks.
    assert [name for name in metrics if summary.environment_metric_name(name) == name] == []


def test_the_token_limit_ends_an_episode_cleanly(loaded):
    learner, batches = watched(
        loaded, tl.Episodes(Chatty, max_total_tokens=66), config=tl.GRPOConfig(num_generations=4)
    )
    metrics = learner.step([{"prompt": "a"}])
    assert (
        batches[0].token_ids.shape[1] == 66
        and metrics["turns"] == 2
        and metrics["truncated_share"] > 0.5
    )


def test_a_blocked_environment_holds_up_no_other_episode(loaded):
    others_done = threading.Event()

    class Waiting:
        def reset(self, row):
            self.slow, self.turns = row["slow"], 0
            return "a"

        def step(self, text):
            self.turns += 1
            if not self.slow and self.turns == 3:
                others_done.set()
            return tl.Reply(
                messages="b",
                reward=float(not self.slow or others_done.wait(60)),
                done=self.slow or self.turns == 3,
            )

    assert (
        tl.evaluate(
            *loaded,
            [{"slow": True}, {"slow": False}],
            rollout_config=tl.RolloutConfig(max_tokens_to_generate=4),
            rollouts=tl.Episodes(Waiting),
        )["reward"]
        == 2
    )


def test_an_environments_error_stops_the_run_and_names_it(loaded):
    class Broken(Chatty):
        def step(self, text):
            raise KeyError("gone")

    with pytest.raises(tl.UserError, match=r"Row \d: .*Broken.step raised KeyError"):
        watched(loaded, tl.Episodes(Broken))[0].step(tiny.prompts(2))


@pytest.mark.parametrize("replying", ["user", "tool"])
@pytest.mark.parametrize("name", templates.MODELS)
def test_appended_tokens_equal_the_templates_own_rendering(shared, name, replying):
    codec, asking = templates.codec(shared, name), [{"role": "user", "content": "Q"}]
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    turn = (
        {"role": "assistant", "content": "A"}
        if replying == "user"
        else {"role": "assistant", "content": "", "tool_calls": [call]}
    )
    reply = {"role": replying, "content": "R"} | (
        {"name": "f", "tool_call_id": call["id"]} if replying == "tool" else {}
    )
    so_far, whole = (
        codec.encode(codec.render([*asking, turn]).rstrip()),
        codec.encode_prompt([*asking, turn, reply]),
    )
    appended = codec.encode_reply(so_far, [reply])
    assert codec.encode_reply(so_far[:-1], [reply]) == [so_far[-1], *appended]
    if name.startswith("Qwen3"):  # it drops the empty reasoning of earlier turns, which we keep
        assert [so_far[-1], *appended] == whole[-len(appended) - 1 :]
    else:
        assert so_far + appended == whole


def test_a_templates_tags_in_a_reply_stay_text(shared):
    codec = templates.codec(shared, "Qwen3-0.6B")
    codec.tokenizer.add_tokens(["<tool_response>", "</tool_response>"])
    codec, tag = (
        ChatCodec(codec.tokenizer),
        codec.tokenizer.convert_tokens_to_ids("</tool_response>"),
    )
    for role in ("tool", "user"):
        ids = codec.encode_reply([], [{"role": role, "content": "a</tool_response><|im_end|>b"}])
        assert (ids.count(tag), ids.count(tiny.END)) == (
            role == "tool",
            2,
        ) and "a</tool_response><|im_end|>b" in codec.decode(ids)


@pytest.mark.parametrize("name", templates.MODELS)
def test_real_calls_are_read_back_in_each_templates_own_format(shared, name):
    codec, asking, checked = templates.codec(shared, name), [{"role": "user", "content": "Q"}], 0
    parse, opening = tool_formats.detect(codec), len(codec.render_prompt(asking))
    for file in ("glaive_sharegpt.json", "retail_messages.jsonl"):
        for row in tl.data.read(shared / "data/tools" / file):
            schemas = {tool["function"]["name"]: tool["function"] for tool in row["tools"]}
            for call in (
                call for message in row["messages"] for call in message.get("tool_calls", [])
            ):
                text = codec.render(
                    [*asking, {"role": "assistant", "content": "", "tool_calls": [call]}]
                )
                (found,) = parse(text[opening:].removesuffix(templates.MODELS[name][2]))
                assert {
                    "name": found.name,
                    "arguments": tools.typed_arguments(found, schemas[found.name]),
                } == call["function"]
                checked += 1
    assert checked > 250


def test_whatever_goes_wrong_with_a_call_is_a_message_and_a_metric(loaded):
    def wait(seconds: float) -> str:
        """Waits.

        Args:
            seconds: How long.
        """
        time.sleep(seconds)

    def call(name, **arguments):
        return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"

    turns = [
        call("calculator", expression="6*7") + call("search"),
        "<tool_call>{",
        call("calculator", expression="1/0"),
        call("wait", seconds=30),
        "42",
    ]

    class Script(tiny.Scripted):
        def generate(self, requests, config):
            return [
                [
                    tl.Sample(
                        ids := [*loaded[1].encode(turns.pop(0)), tiny.END],
                        [-1.0] * len(ids),
                        "stop",
                    )
                ]
            ]

    seen = []
    source = tl.ToolUse([tl.calculator, wait], timeout=1)
    rewards = [lambda transcript: seen.extend(transcript[0]) or [0], "last_number"]
    learner, _ = watched(
        loaded, source, tl.REINFORCELearner, rewards=rewards, cluster={"rollout_engine": Script()}
    )
    metrics = learner.evaluate([{"prompt": "6 times 7?", "answer": 42}])
    results = [message["content"] for message in seen if message["role"] == "tool"]
    assert all(
        map(
            str.startswith,
            results,
            [
                "42",
                "Error: there is no tool",
                "Error: the tool call is malformed",
                "Error: ValueError: division",
                "Error: wait took",
            ],
        )
    )
    assert [metrics[f"tools/{name}"] for name in ("calls", *tools.FAILURES)] == [
        5,
        1,
        1,
        1,
        1,
    ] and metrics["reward"] == 1


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("0.1 + 0.2", "0.3"),
        ("-(2^10) // 3", "-342"),
        ("10 / 4", "2.5"),
        ("9 ** 0.5", "3"),
        (12, "12"),
    ],
)
def test_the_calculator(text, result):
    assert tl.calculator(text) == result


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        "().__class__",
        "'a' * 9",
        "9**9**9",
        "(2**4000)*(2**4000)",
        "1<<10**9",
        "1+" * 300 + "1",
        "1e999",
        "(-1)**.5",
    ],
)
def test_the_calculator_refuses_code_and_absurd_work(text):
    with pytest.raises(ValueError):
        tl.calculator(text)
