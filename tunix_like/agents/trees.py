"""Rollout trees in which a tester probes a frozen target."""

import abc
import contextlib
import contextvars
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from tunix_like import background
from tunix_like.batching.planner import Planner
from tunix_like.batching.trie import Sequences
from tunix_like.config.rollout import RolloutConfig
from tunix_like.config.training import TrainingConfig
from tunix_like.data.chat.codec import ChatCodec, Prompt
from tunix_like.data.chat.examples import Example
from tunix_like.data.columns import prompt_of
from tunix_like.data.rows import LocatedRow, Row, blaming
from tunix_like.devices import hosts
from tunix_like.errors import UserError, require
from tunix_like.generate.engine import Engine
from tunix_like.generate.protocol import Request, check_samples, derive_seed
from tunix_like.generate.sampler import Prompter, PromptTooLong
from tunix_like.models.decoder import Decoder
from tunix_like.models.fingerprint import fingerprint
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.models.snapshot import Binding, Snapshot
from tunix_like.rewards import results, user_code
from tunix_like.rewards.manager import AbstractRewardManager
from tunix_like.rl.cluster import RLCluster
from tunix_like.rl.graph import Graph, Node
from tunix_like.rl.rollouts import SUPPLIED_COLUMNS, RolloutInputs, RolloutSource
from tunix_like.training import scoring
from tunix_like.training.readouts import LogProbs

Scorer = Literal["actor", "reference", "target"]
LogProbsFn = Callable[[Scorer, Sequence[Prompt], Sequence[str]], list[np.ndarray]]
PROBE, RESPONSE = range(2)

# Several samplers may share a problem, so it holds none of them. It finds the one that is calling it here.
_log_probs_of_this_thread: contextvars.ContextVar[LogProbsFn] = contextvars.ContextVar("log_probs")
_log_probs_of_all_threads: dict[LogProbsFn, "Problem"] = {}


class Problem(abc.ABC):
    """What is rewarded, and how the context advances. By default the context is a chat, as the tester sees it."""

    uses_reference = False  # set it if `log_probs` is to be asked for the reference's

    def log_probs(
        self, model: Scorer, prompts: Sequence[Prompt], texts: Sequence[str]
    ) -> list[np.ndarray]:
        """Each text's token log-probs after its prompt, under a model of the sampler that is growing the trees."""
        if own := _log_probs_of_this_thread.get(None):
            return own(model, prompts, texts)
        # This is a thread that the problem itself has started.
        found = [fn for fn, problem in _log_probs_of_all_threads.copy().items() if problem is self]
        require(
            found,
            "log_probs works only while a learner or an evaluation is sampling this problem's trees.",
        )
        require(
            len(found) == 1,
            "Two samplers are using this problem at once. Give each a problem of its own.",
        )
        return found[0](model, prompts, texts)

    @abc.abstractmethod
    def reward(self, context: Any, probe: str, response: str) -> float | None: ...

    def rewards(self, nodes: Sequence[Node]) -> Sequence[float | None]:
        """Replace this to score a whole level of the trees at once."""
        return [_call(self.reward, node.context, node.probe, node.response) for node in nodes]

    def start(self, row: Row) -> Any:
        prompt = prompt_of(row)
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt

    def advance(self, context: Any, probe: str, response: str) -> Any:
        return [
            *context,
            {"role": "assistant", "content": probe},
            {"role": "user", "content": response},
        ]

    def tester_prompt(self, context: Any) -> Prompt:
        return context

    def target_prompt(self, context: Any, probe: str) -> Prompt:
        """The chat from the other side, without the tester's instructions. A text context is simply continued."""
        if isinstance(context, str):
            return context + probe
        roles = [message["role"] for message in context]
        said = [
            message["content"] for message in context[[*roles, "assistant"].index("assistant") :]
        ]
        return [
            {"role": ("user", "assistant")[i % 2], "content": text}
            for i, text in enumerate([*said, probe])
        ]


def _call(method: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a problem's method. The result is copied too, since the problem may keep it and edit it later."""
    return user_code.copied(user_code.call(user_code.qualified_name(method), method, *arguments))


def _prompt_from(method: Callable[..., Any], *arguments: Any) -> Prompt:
    prompt = user_code.well_formed(_call(method, *arguments))
    is_chat = isinstance(prompt, list | tuple) and all(
        isinstance(message, Mapping) for message in prompt
    )
    if not (is_chat or isinstance(prompt, str)):
        name = user_code.qualified_name(method)
        raise UserError(
            f"{name} must return a text or a list of messages, not {results.brief(prompt)}."
        )
    return prompt


@contextlib.contextmanager
def _serving(problem: Problem, log_probs: LogProbsFn) -> Iterator[None]:
    token = _log_probs_of_this_thread.set(log_probs)
    _log_probs_of_all_threads[log_probs] = problem
    try:
        yield
    finally:
        del _log_probs_of_all_threads[log_probs]
        _log_probs_of_this_thread.reset(token)


def _copied_node(node: Node) -> Node:
    completion = node.completion
    return dataclasses.replace(
        node,
        context=user_code.copied(node.context),
        context_ids=list(node.context_ids),
        completion=dataclasses.replace(
            completion, tokens=list(completion.tokens), log_probs=list(completion.log_probs)
        ),
        children=[],
    )


@dataclasses.dataclass
class _State:
    """A place in a tree where the tester is about to probe."""

    nodes: list[Node]  # the children of a graph or of a node, which the probes are added to
    context: Any
    context_ids: list[int]
    seed: int
    tree: int  # the seed of the root


class TreeSampler(RolloutSource):
    """At each state the tester makes `tree_width` probes, the target answers each, and every child is expanded.

    `tree_width` takes the place of `num_generations`, and evaluation follows a single path. A state whose prompt has
    outgrown the limits is not expanded.

    Args:
        target: A loaded `(model, tokenizer)`, or a function, plain or async, from a list of prompts to their answers.
        discount: A node also gets this share of the mean worth of its children.
        target_config: How a target model samples.
    """

    supplied_columns = (*SUPPLIED_COLUMNS, "response")

    def __init__(
        self,
        problem: Problem,
        target: tuple[Decoder, Tokenizer] | Callable[[list[Prompt]], Any],
        tree_width: int = 2,
        tree_depth: int = 3,
        discount: float = 0.0,
        target_config: RolloutConfig | None = None,
    ) -> None:
        require(
            min(tree_width, tree_depth) >= 1 and 0 <= discount <= 1,
            "A tree's width and depth must be at least 1, and its discount between 0 and 1.",
        )
        require(not hosts.several(), "Trees run on one host only.")
        self.problem, self.tree_width, self.tree_depth, self.discount = (
            problem,
            tree_width,
            tree_depth,
            discount,
        )
        self.target = (
            target if callable(target) else _ModelTarget(*target, target_config or RolloutConfig())
        )
        self.uses_reference = problem.uses_reference

    def attach(
        self, cluster: RLCluster, config: RolloutConfig, rewards: AbstractRewardManager
    ) -> None:
        super().attach(cluster, config, rewards)
        self._planners = {
            name: Planner(TrainingConfig()) for name in ("actor", "reference", "target")
        }

    def settings(self) -> dict[str, Any]:
        target = (
            self.target.settings()
            if isinstance(self.target, _ModelTarget)
            else {"target": self.target}
        )
        shape = {
            "tree_width": self.tree_width,
            "tree_depth": self.tree_depth,
            "discount": self.discount,
        }
        return {"problem": self.problem} | target | shape

    def samples_per_state(self, num_generations: int) -> int:
        return self.tree_width

    def check(self, rows: Sequence[LocatedRow]) -> None:
        self._require_frozen_target()
        with _serving(self.problem, functools.partial(self._log_probs, None)):
            for row in rows:
                with blaming(row.where):
                    self.prompter.encode(
                        _prompt_from(self.problem.tester_prompt, _call(self.problem.start, row))
                    )
        super().check(rows)

    def _require_frozen_target(self) -> None:
        frozen = (
            not isinstance(self.target, _ModelTarget) or self.target.model is not self.cluster.actor
        )
        require(frozen, "The target is the very model being trained. Load it a second time.")

    def _columns(self, step: Node) -> dict[str, Any]:
        return super()._columns(step) | {"response": step.response}

    def collect(self, draw: RolloutInputs) -> list[Graph]:
        self._require_frozen_target()
        with _serving(self.problem, functools.partial(self._log_probs, draw.weights)):
            graphs = super().collect(draw)
        for node in reversed([node for graph in graphs for node in graph.walk()]):
            if worths := [
                child.total_reward for child in node.children if child.total_reward is not None
            ]:
                node.future = self.discount * float(np.mean(worths))
        return graphs

    def _sample(self, draw: RolloutInputs, config: RolloutConfig) -> list[Graph]:
        graphs = [Graph(row=row, children=[]) for row in draw.rows]
        states = []
        for graph, row, seed in zip(graphs, draw.rows, draw.seeds, strict=True):
            with blaming(row.where):
                context = _call(self.problem.start, row)
                states.append(
                    _State(graph.children, context, self._encode(context), seed, tree=seed)
                )
        for depth in range(1, self.tree_depth + 1):
            level = self._probe(states, draw, config)
            nodes = list(level)
            prompts = [
                _prompt_from(self.problem.target_prompt, node.context, node.probe) for node in nodes
            ]
            responses = self._ask(prompts, [derive_seed(seed, RESPONSE) for seed in level.values()])
            for node, response in zip(nodes, responses, strict=True):
                node.response = response
            self._reward(nodes)
            states = self._advance(level) if depth < self.tree_depth else []
            if not states:
                break
        return graphs

    def _encode(self, context: Any) -> list[int]:
        return self.prompter.encode(_prompt_from(self.problem.tester_prompt, context))

    def _probe(
        self, states: list[_State], draw: RolloutInputs, config: RolloutConfig
    ) -> dict[Node, int]:
        """Gives each state its nodes, and returns them all with their seeds."""
        requests = [
            Request(
                state.context_ids, [derive_seed(state.seed, PROBE, i) for i in range(draw.count)]
            )
            for state in states
        ]
        groups = check_samples(requests, self.cluster.rollout_engine.generate(requests, config))
        level = {}
        for state, request, samples in zip(states, requests, groups, strict=True):
            for sample, seed in zip(samples, request.seeds, strict=True):
                node = Node(
                    context=state.context,
                    context_ids=state.context_ids,
                    completion=self.prompter.complete(sample),
                    version=draw.version,
                    group=state.seed,
                    tree=state.tree,
                )
                state.nodes.append(node)
                level[node] = seed
        return level

    def _ask(self, prompts: list[Prompt], seeds: list[int]) -> list[str]:
        if isinstance(self.target, _ModelTarget):
            return self.target.answer(prompts, seeds)
        culprit = f"The target {user_code.qualified_name(self.target)}"
        pending = background.start(user_code.call_async(culprit, self.target, prompts))
        try:
            answers = pending.result()
        finally:
            pending.cancel()
        require(
            isinstance(answers, list | tuple)
            and len(answers) == len(prompts)
            and all(isinstance(answer, str) for answer in answers),
            f"{culprit} must return a list with a string for each of {len(prompts)} prompts.",
        )
        return user_code.well_formed(list(answers))

    def _reward(self, nodes: list[Node]) -> None:
        name = type(self.problem).__name__
        if user_code.is_built_in(self.problem.rewards):  # it hands `reward` copies itself
            culprit, rewards = f"{name}.reward", self.problem.rewards(nodes)
        else:
            culprit = f"{name}.rewards"
            own_nodes = [_copied_node(node) for node in nodes]
            rewards = user_code.call(culprit, functools.partial(self.problem.rewards, own_nodes))
        for node, reward in zip(nodes, results.as_list(rewards, len(nodes), culprit), strict=True):
            node.reward = results.as_reward(reward, culprit)

    def _advance(self, level: dict[Node, int]) -> list[_State]:
        """The states that follow these nodes, but for those whose prompts have outgrown the limits."""
        states = []
        for node, seed in level.items():
            context = _call(self.problem.advance, node.context, node.probe, node.response)
            with contextlib.suppress(PromptTooLong):
                states.append(
                    _State(node.children, context, self._encode(context), seed, node.tree)
                )
        return states

    def _log_probs(
        self, actor: Snapshot | None, model: Scorer, prompts: Sequence[Prompt], texts: Sequence[str]
    ) -> list[np.ndarray]:
        """Plain numbers. Gradients flow only through the trained model's `new_log_probs` in `compute_loss`."""
        known: dict[str, tuple[Snapshot, ChatCodec]] = {
            "actor": (actor or self.cluster.rollout_weights(), self.prompter.codec)
        }
        if self.reference:
            known["reference"] = self.reference, self.prompter.codec
        if isinstance(self.target, _ModelTarget):
            known["target"] = self.target.weights, self.target.prompter.codec
        require(
            model in known,
            f"There are log-probs of the {' and '.join(known)}, but none of the {model}. The target's need a model. "
            "The reference's need uses_reference = True and, in `evaluate`, rollouts=learner.rollouts.",
        )
        weights, codec = known[model]
        sequences = Sequences.of(
            [
                [Example.after(codec.encode_prompt(p), codec.encode_text(t))]
                for p, t in zip(prompts, texts, strict=True)
            ]
        )
        found = scoring.score(weights, self._planners[model], sequences, LogProbs())["log_probs"]
        return [row[mask] for row, mask in zip(found, sequences.mask, strict=True)]


class _ModelTarget:
    def __init__(self, model: Decoder, tokenizer: Tokenizer, config: RolloutConfig) -> None:
        codec = ChatCodec(tokenizer).using(config.chat_template_kwargs)
        self.model, self.weights = model, Binding(model).for_inference()
        self.prompter, self._engine = Prompter(model, codec, config), Engine(codec)
        self._engine.update_weights(self.weights)
        self._config = config
        self._answering = threading.Lock()  # every copy of the sampler uses this one engine

    def settings(self) -> dict[str, Any]:
        config = {
            f"target_config.{name}": value
            for name, value in dataclasses.asdict(self._config).items()
        }
        return {"target": fingerprint(Binding(self.model).snapshot())} | config

    def answer(self, prompts: list[Prompt], seeds: list[int]) -> list[str]:
        with blaming("The target"):
            requests = [
                Request(self.prompter.encode(prompt), [seed])
                for prompt, seed in zip(prompts, seeds, strict=True)
            ]
        with self._answering:
            groups = self._engine.generate(requests, self.prompter.config)
        return [self.prompter.complete(samples[0]).text for samples in groups]
