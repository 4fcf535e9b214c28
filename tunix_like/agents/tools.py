"""Episodes in which the model calls Python functions."""

import asyncio
import contextlib
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

from tunix_like import registry
from tunix_like.agents import tool_formats
from tunix_like.agents.episodes import Episodes, Reply
from tunix_like.agents.tool_formats import Call, Unquoted
from tunix_like.config.rollout import RolloutConfig
from tunix_like.data.columns import prompt_of
from tunix_like.data.reasoning import split_reasoning
from tunix_like.data.rows import LocatedRow, Row, blaming
from tunix_like.errors import UserError, require
from tunix_like.rewards import user_code
from tunix_like.rewards.manager import AbstractRewardManager
from tunix_like.rl.cluster import RLCluster

FAILURES = ("malformed", "unknown", "failed", "timed_out")
MOST_CALLS_IN_A_TURN = 16


class ToolUse(Episodes):
    """The model answers each row's `prompt`, and may call tools first. A turn without a call ends the episode.

    Whatever goes wrong with a call becomes a message that the model sees, and is counted under `tools/`.

    Args:
        tools: Functions, plain or async, with typed arguments and a docstring that describes each under `Args:`.
        timeout: Seconds for a call. A plain function that passes it is left to finish on its thread.
        max_result_length: The characters of a result that the model is shown.
        call_format: A registered tool format. The default is the one that the chat template writes.
    """

    def __init__(
        self,
        tools: Sequence[Callable[..., Any]],
        max_turns: int = 8,
        max_total_tokens: int = 4096,
        timeout: float = 30.0,
        max_result_length: int = 8192,
        call_format: str | None = None,
    ) -> None:
        super().__init__(lambda: self, max_turns, max_total_tokens)
        require(timeout > 0, f"The timeout must be above 0, but is {timeout}.")
        require(
            max_result_length >= 1,
            f"max_result_length must be at least 1, but is {max_result_length}.",
        )
        self.tools = [_schema(tool) for tool in tools]
        self._functions = {
            schema["function"]["name"]: (tool, schema["function"])
            for tool, schema in zip(tools, self.tools, strict=True)
        }
        require(
            len(self._functions) == len(tools) > 0,
            "Give at least one tool, and no two of one name.",
        )
        self._timeout, self._max_result_length, self._call_format = (
            timeout,
            max_result_length,
            call_format,
        )

    def attach(
        self, cluster: RLCluster, config: RolloutConfig, rewards: AbstractRewardManager
    ) -> None:
        require(rewards.can_score, "Give at least one reward.")
        super().attach(cluster, config, rewards)
        self.make_environment = lambda: self  # it keeps no state, so all episodes share it
        named = self._call_format
        self._parse = (
            registry.tool_formats[named] if named else tool_formats.detect(self.prompter.codec)
        )

    def settings(self) -> dict[str, Any]:
        return {
            "tools": [tool for tool, _ in self._functions.values()],
            "tool_schemas": self.tools,
            "max_turns": self.max_turns,
            "max_total_tokens": self.max_total_tokens,
            "timeout": self._timeout,
            "max_result_length": self._max_result_length,
            "call_format": self._call_format,
        }

    def check(self, rows: Sequence[LocatedRow]) -> None:
        for row in rows:
            with blaming(row.where):
                prompt_of(row)
        super().check(rows)

    def reset(self, row: Row) -> Any:
        return prompt_of(row)

    def _text_for_environment(self, context_ids: Sequence[int], tokens: list[int]) -> str:
        """A thought that the prompt opened is a part of the turn."""
        return self._prefill(context_ids) + super()._text_for_environment(context_ids, tokens)

    async def step(self, text: str) -> Reply:
        answer = split_reasoning(text).answer or ""  # a call that is only thought of is not made
        calls, complaint = self._read_calls(answer)
        if complaint is None:
            outcomes = await asyncio.gather(*map(self._run, calls))
        else:
            outcomes = [("malformed", f"Error: the tool call is malformed: {complaint}")]
        messages = [
            {
                "role": "tool",
                "name": call.name,
                "tool_call_id": call.id or f"call{i:05d}",
                "content": self._shortened(result),
            }
            for i, (call, (_, result)) in enumerate(zip(calls, outcomes, strict=True))
        ]
        counts = {
            f"tools/{failure}": sum(outcome == failure for outcome, _ in outcomes)
            for failure in FAILURES
        }
        return Reply(
            messages=messages, done=not calls, metrics={"tools/calls": len(calls), **counts}
        )

    def _read_calls(self, answer: str) -> tuple[list[Call], str | None]:
        """Returns the calls and None, or else one placeholder and what is wrong with the calls."""
        with user_code.blaming(f"The tool format {user_code.qualified_name(self._parse)}"):
            try:
                calls = [Call(*call) for call in self._parse(answer)]
                require(
                    len(calls) <= MOST_CALLS_IN_A_TURN,
                    f"a turn may make {MOST_CALLS_IN_A_TURN} calls at most",
                )
            except (ValueError, RecursionError) as error:
                return [Call("unknown", {})], str(error)
        return calls, None

    async def _run(self, call: Call) -> tuple[str, str]:
        if call.name not in self._functions:
            return (
                "unknown",
                f"Error: there is no tool {call.name!r}. There are: {', '.join(self._functions)}.",
            )
        tool, schema = self._functions[call.name]
        try:
            bound = functools.partial(tool, **typed_arguments(call, schema))
            result = await user_code.call_async(call.name, bound, timeout=self._timeout)
            with user_code.blaming(call.name):
                return "ok", result if isinstance(result, str) else json.dumps(
                    result, ensure_ascii=False, default=str
                )
        except TimeoutError:
            return "timed_out", f"Error: {call.name} took more than {self._timeout:g} seconds."
        except user_code.UserCodeError as error:
            cause = error.__cause__ or error
            return "failed", f"Error: {type(cause).__name__}: {cause}"

    def _shortened(self, text: str) -> str:
        return (
            text
            if len(text) <= self._max_result_length
            else f"{text[: self._max_result_length]} [cut]"
        )


def typed_arguments(call: Call, schema: dict[str, Any]) -> dict[str, Any]:
    def typed(name: str, value: Any) -> Any:
        if not isinstance(value, Unquoted):
            return value
        if schema.get("parameters", {}).get("properties", {}).get(name, {}).get("type") != "string":
            with contextlib.suppress(ValueError, RecursionError):
                return json.loads(
                    {"True": "true", "False": "false", "None": "null"}.get(value, value)
                )
        return str(value)

    return {name: typed(name, value) for name, value in call.arguments.items()}


def _schema(tool: Callable[..., Any]) -> dict[str, Any]:
    from transformers import utils

    try:
        schema = utils.get_json_schema(tool)
    except (utils.DocstringParsingException, utils.TypeHintParsingException) as error:
        raise UserError(
            f"A tool needs typed arguments, and a docstring that describes each under `Args:`. {error}"
        ) from error
    schema["function"].pop("return", None)
    return schema
