"""Episodes in which the model calls Python functions."""

import asyncio
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tunix_like import registry
from tunix_like.agents import tool_formats
from tunix_like.agents.episodes import Episodes, Reply
from tunix_like.agents.tool_formats import Call, Unquoted
from tunix_like.config.rollout import RolloutConfig
from tunix_like.data.chat.codec import Message, Prompt
from tunix_like.data.columns import prompt_of
from tunix_like.data.reasoning import split_reasoning
from tunix_like.data.rows import LocatedRow, Row, blaming
from tunix_like.errors import UserError, require
from tunix_like.rewards import user_code
from tunix_like.rewards.manager import AbstractRewardManager
from tunix_like.rl.cluster import RLCluster

# The ways in which a call can go wrong. Each is counted in the metric `tools/NAME`.
FAILURES = ("malformed", "unknown", "failed", "timed_out")
MAX_CALLS_PER_TURN = 16
# A chat template may write these constants as Python does.
JSON_SPELLINGS = {"True": "true", "False": "false", "None": "null"}


class _Tool(NamedTuple):
    function: Callable[..., object]
    schema: Mapping[str, Any]  # its name, description and parameters


class _Outcome(NamedTuple):
    """What became of a call."""

    status: str  # "ok", or one of `FAILURES`
    text: str  # the result or the error, as the model is shown it


class ToolUse(Episodes):
    """Lets the model call tools before it answers each row's `prompt`.

    A turn without a call ends the episode. Whatever goes wrong with a call becomes a message that
    the model sees, and is counted under `tools/`.

    This object is its own environment, which all episodes share, since it keeps no state of theirs.

    Args:
        tools: Functions, plain or async, with typed arguments and a docstring that describes each
            under `Args:`.
        max_turns: The most turns that the model takes in an episode.
        max_total_tokens: The most tokens of a whole episode. A turn that passes it is cut there.
        timeout: Seconds for a call. A plain function that takes longer is left to finish on its
            thread.
        max_result_length: How many characters of a result the model is shown.
        call_format: A registered tool format. The default is the one that the chat template writes.
    """

    def __init__(
        self,
        tools: Sequence[Callable[..., object]],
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
        self._timeout = timeout
        self._max_result_length = max_result_length
        self._call_format = call_format

        self.tools = [_json_schema(tool) for tool in tools]  # an environment's tools are schemas
        self._tools_by_name: dict[str, _Tool] = {}
        for function, schema in zip(tools, self.tools, strict=True):
            name = schema["function"]["name"]
            self._tools_by_name[name] = _Tool(function, schema["function"])
        require(
            len(tools) > 0 and len(self._tools_by_name) == len(tools),
            "Give at least one tool, and no two of one name.",
        )

    def attach(
        self, cluster: RLCluster, config: RolloutConfig, rewards: AbstractRewardManager
    ) -> None:
        require(rewards.can_score, "Give at least one reward.")
        super().attach(cluster, config, rewards)
        # `self` is a copy, whose `make_environment` would still give the original.
        self.make_environment = lambda: self
        if self._call_format:
            self._parse_calls = registry.tool_formats[self._call_format]
        else:
            self._parse_calls = tool_formats.detect(self.prompter.codec)

    def settings(self) -> dict[str, Any]:
        return {
            "tools": [tool.function for tool in self._tools_by_name.values()],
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
                prompt_of(row)  # it refuses a row without a prompt
        super().check(rows)

    def _text_for_environment(self, context_ids: Sequence[int], tokens: list[int]) -> str:
        """Returns the turn's text, after the opening of a thought that the prompt ended in."""
        return self._prefill(context_ids) + super()._text_for_environment(context_ids, tokens)

    def reset(self, row: Row) -> Prompt:
        """Opens an episode with the row's prompt."""
        return prompt_of(row)

    async def step(self, text: str) -> Reply:
        """Runs the calls of the model's turn side by side, and replies with a message for each."""
        answer = split_reasoning(text).answer or ""  # a call inside the reasoning is not made
        calls, parse_error = self._read_calls(answer)
        if parse_error is None:
            outcomes = await asyncio.gather(*[self._run(call) for call in calls])
        else:
            outcomes = [_Outcome("malformed", f"Error: the tool call is malformed: {parse_error}")]

        messages = []
        for index, (call, outcome) in enumerate(zip(calls, outcomes, strict=True)):
            messages.append(self._tool_message(call, index, outcome.text))
        statuses = [outcome.status for outcome in outcomes]
        metrics = {"tools/calls": len(calls)}
        for failure in FAILURES:
            metrics[f"tools/{failure}"] = statuses.count(failure)
        return Reply(messages=messages, done=not calls, metrics=metrics)

    def _read_calls(self, answer: str) -> tuple[list[Call], str | None]:
        """Returns the calls and None, or else one placeholder call and what is wrong."""
        with user_code.naming_failures(
            f"The tool format {user_code.qualified_name(self._parse_calls)}"
        ):
            try:
                # A user's format may give plain tuples.
                calls = [Call(*call) for call in self._parse_calls(answer)]
                require(
                    len(calls) <= MAX_CALLS_PER_TURN,
                    f"a turn may make {MAX_CALLS_PER_TURN} calls at most",
                )
            except (ValueError, RecursionError) as error:
                return [Call("unknown", {})], str(error)
        return calls, None

    async def _run(self, call: Call) -> _Outcome:
        if call.name not in self._tools_by_name:
            known = ", ".join(self._tools_by_name)
            text = f"Error: there is no tool {call.name!r}. There are: {known}."
            return _Outcome("unknown", text)

        tool = self._tools_by_name[call.name]
        bound_function = functools.partial(tool.function, **typed_arguments(call, tool.schema))
        try:
            result = await user_code.call_async(call.name, bound_function, timeout=self._timeout)
            with user_code.naming_failures(call.name):  # this may run the result's own `__str__`
                return _Outcome("ok", _as_text(result))
        except TimeoutError:
            text = f"Error: {call.name} took more than {self._timeout:g} seconds."
            return _Outcome("timed_out", text)
        except user_code.UserCodeError as error:
            cause = error.__cause__ or error
            return _Outcome("failed", f"Error: {type(cause).__name__}: {cause}")

    def _tool_message(self, call: Call, index: int, text: str) -> Message:
        """Returns the message that shows the model the outcome of a turn's call number `index`."""
        if len(text) > self._max_result_length:
            text = f"{text[: self._max_result_length]} [cut]"
        return {
            "role": "tool",
            "name": call.name,
            # Mistral's template refuses an id that is not nine characters long.
            "tool_call_id": call.id or f"call{index:05d}",
            "content": text,
        }


def _as_text(result: object) -> str:
    if isinstance(result, str):
        return result
    return json.dumps(result, ensure_ascii=False, default=str)


def typed_arguments(call: Call, schema: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the call's arguments, with each `Unquoted` one read as the tool's schema says."""
    parameters = schema.get("parameters", {}).get("properties", {})
    arguments = {}
    for name, value in call.arguments.items():
        if not isinstance(value, Unquoted):
            arguments[name] = value
        elif parameters.get(name, {}).get("type") == "string":
            arguments[name] = str(value)
        else:
            arguments[name] = _json_or_text(value)
    return arguments


def _json_or_text(value: Unquoted) -> Any:
    try:
        return json.loads(JSON_SPELLINGS.get(value, value))
    except (ValueError, RecursionError):
        return str(value)


def _json_schema(tool: Callable[..., object]) -> dict[str, Any]:
    """Returns the schema that describes a function to a chat template, without its return type."""
    from transformers import utils

    try:
        schema = utils.get_json_schema(tool)
    except (utils.DocstringParsingException, utils.TypeHintParsingException) as error:
        raise UserError(
            "A tool needs typed arguments, and a docstring that describes each under `Args:`. "
            f"{error}"
        ) from error
    schema["function"].pop("return", None)
    return schema
