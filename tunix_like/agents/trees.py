"""Rollout trees in which a tester, the trained model, probes a frozen target."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from flax import nnx

from tunix_like import background, registry
from tunix_like.agents.problem import ModelName, Problem, call, prompt_from, serving
from tunix_like.batching.planner import Planner
from tunix_like.batching.sequences import Sequences
from tunix_like.config.rollout import RolloutConfig
from tunix_like.data.chat.codec import ChatCodec, Prompt
from tunix_like.data.chat.examples import Example
from tunix_like.data.rows import LocatedRow, blaming
from tunix_like.devices import hosts
from tunix_like.errors import require
from tunix_like.generate.engine import Engine
from tunix_like.generate.protocol import Request, check_samples, derive_seed
from tunix_like.generate.sampler import Prompter, PromptTooLong
from tunix_like.models import copies
from tunix_like.models.fingerprint import fingerprint
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.models.language_model import LanguageModel
from tunix_like.models.own_model import as_language_model
from tunix_like.rewards import results, user_code
from tunix_like.rewards.manager import AbstractRewardManager
from tunix_like.rl.cluster import RLCluster, Role
from tunix_like.rl.graph import Graph, Node
from tunix_like.rl.rollouts import SUPPLIED_COLUMNS, RolloutInputs, RolloutSource
from tunix_like.training import scoring
from tunix_like.training.readouts import LogProbs

# Seeds for the two sides come from separate series.
PROBE, RESPONSE = range(2)


@dataclasses.dataclass
class _State:
    """A place in a tree where the tester is about to probe."""

    children: list[Node]  # The list of a graph or of a node, to which the probes are added.
    context: Any
    context_ids: list[int]
    seed: int
    tree: int  # The seed of the root.


class TreeSampler(RolloutSource):
    """At each state the tester makes `tree_width` probes, and the target answers each.

    Every child is expanded in turn, down to `tree_depth`, unless its prompt has outgrown the
    limits. `tree_width` takes the place of `num_generations`, and evaluation follows a single path.

    Args:
        target: A `(model, tokenizer)`, or a function, plain or async, from a list of prompts to
            their answers.
        discount: A node also gets this share of the mean total reward of its children.
        target_config: A target model samples with these settings.
    """

    supplied_columns = (*SUPPLIED_COLUMNS, "response")

    def __init__(
        self,
        problem: Problem,
        target: tuple[nnx.Module, Tokenizer] | Callable[[list[Prompt]], Any],
        tree_width: int = 2,
        tree_depth: int = 3,
        discount: float = 0.0,
        target_config: RolloutConfig | None = None,
    ) -> None:
        require(
            min(tree_width, tree_depth) >= 1 and 0 <= discount <= 1,
            "A tree's width and depth must be at least 1, and its discount between 0 and 1.",
        )
        require(not hosts.is_multi_host(), "Trees run on one host only.")
        self.problem = problem
        self.tree_width = tree_width
        self.tree_depth = tree_depth
        self.discount = discount
        self.uses_reference = problem.uses_reference
        self.target: _ModelTarget | Callable[[list[Prompt]], Any]
        if callable(target):
            self.target = target
        else:
            self.target = _ModelTarget(*target, target_config or RolloutConfig())

    def attach(
        self, cluster: RLCluster, config: RolloutConfig, rewards: AbstractRewardManager
    ) -> None:
        super().attach(cluster, config, rewards)
        self._planners = {name: Planner() for name in ("actor", "reference", "target")}

    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"problem": self.problem, "target": self.target}
        if isinstance(self.target, _ModelTarget):
            settings |= self.target.settings()
        return settings | {
            "tree_width": self.tree_width,
            "tree_depth": self.tree_depth,
            "discount": self.discount,
        }

    def samples_per_state(self, num_generations: int) -> int:
        return self.tree_width

    def check(self, rows: Sequence[LocatedRow]) -> None:
        self._require_frozen_target()
        with serving(self.problem, functools.partial(self._log_probs, None)):
            for row in rows:
                with blaming(row.where):
                    self._encode(call(self.problem.start, row))
        super().check(rows)

    def collect(self, inputs: RolloutInputs) -> list[Graph]:
        self._require_frozen_target()
        with serving(self.problem, functools.partial(self._log_probs, inputs.model)):
            graphs = super().collect(inputs)
        nodes = [node for graph in graphs for node in graph.walk()]
        for node in reversed(nodes):  # Children come before their parents.
            totals = [child.total_reward for child in node.children]
            if scored := [total for total in totals if total is not None]:
                node.future = self.discount * float(np.mean(scored))
        return graphs

    def _sample(self, inputs: RolloutInputs, config: RolloutConfig) -> list[Graph]:
        graphs = [Graph(row=row, children=[]) for row in inputs.rows]
        states = []
        for graph, row, seed in zip(graphs, inputs.rows, inputs.seeds, strict=True):
            with blaming(row.where):
                context = call(self.problem.start, row)
                states.append(_State(graph.children, context, self._encode(context), seed, seed))

        depth = 0
        while states:
            depth += 1
            seed_of_node = self._add_probes(states, inputs, config)
            self._add_responses(seed_of_node)
            self._add_rewards(list(seed_of_node))
            states = self._next_states(seed_of_node) if depth < self.tree_depth else []
        return graphs

    def _add_probes(
        self, states: list[_State], inputs: RolloutInputs, config: RolloutConfig
    ) -> dict[Node, int]:
        """Gives each state its children, and returns them all with their seeds."""
        requests = []
        for state in states:
            seeds = [derive_seed(state.seed, PROBE, i) for i in range(inputs.count)]
            requests.append(Request(state.context_ids, seeds))
        groups = check_samples(requests, self.cluster.rollout_engine.generate(requests, config))

        seed_of_node = {}
        for state, request, samples in zip(states, requests, groups, strict=True):
            for sample, seed in zip(samples, request.seeds, strict=True):
                node = Node(
                    context=state.context,
                    context_ids=state.context_ids,
                    completion=self.prompter.complete(sample),
                    version=inputs.version,
                    group=state.seed,
                    tree=state.tree,
                )
                state.children.append(node)
                seed_of_node[node] = seed
        return seed_of_node

    def _add_responses(self, seed_of_node: dict[Node, int]) -> None:
        prompts = [
            prompt_from(self.problem.target_prompt, node.context, node.probe)
            for node in seed_of_node
        ]
        if isinstance(self.target, _ModelTarget):
            seeds = [derive_seed(seed, RESPONSE) for seed in seed_of_node.values()]
            responses = self.target.answer(prompts, seeds)
        else:
            responses = _ask_function(self.target, prompts)
        for node, response in zip(seed_of_node, responses, strict=True):
            node.response = response

    def _add_rewards(self, nodes: list[Node]) -> None:
        class_name = type(self.problem).__name__
        if registry.is_built_in(self.problem.rewards):  # That one hands `reward` copies itself.
            name = f"{class_name}.reward"
            rewards = self.problem.rewards(nodes)
        else:
            name = f"{class_name}.rewards"
            own_nodes = [_copied_node(node) for node in nodes]
            rewards = user_code.call(name, functools.partial(self.problem.rewards, own_nodes))
        for node, reward in zip(nodes, results.as_list(rewards, len(nodes), name), strict=True):
            node.reward = results.as_reward(reward, name)

    def _next_states(self, seed_of_node: dict[Node, int]) -> list[_State]:
        """Returns the states that follow these nodes, but for those whose prompts are too long."""
        states = []
        for node, seed in seed_of_node.items():
            context = call(self.problem.advance, node.context, node.probe, node.response)
            with contextlib.suppress(PromptTooLong):
                ids = self._encode(context)
                states.append(_State(node.children, context, ids, seed, node.tree))
        return states

    def _encode(self, context: Any) -> list[int]:
        return self.prompter.encode(prompt_from(self.problem.tester_prompt, context))

    def _columns(self, step: Node) -> dict[str, Any]:
        return super()._columns(step) | {"response": step.response}

    def _require_frozen_target(self) -> None:
        if isinstance(self.target, _ModelTarget):
            require(
                not self.target.model.shares_variables_with(self.cluster.models[Role.ACTOR]),
                "The target is the very model being trained. Load it a second time.",
            )

    def _log_probs(
        self,
        actor: LanguageModel | None,
        name: ModelName,
        prompts: Sequence[Prompt],
        texts: Sequence[str],
    ) -> list[np.ndarray]:
        """Returns plain numbers. For log-probs with a gradient, a loss names a `SequenceBatch`."""
        known = {"actor": (actor or self.cluster.rollout_model(), self.prompter.codec)}
        if self.reference:
            known["reference"] = (self.reference, self.prompter.codec)
        if isinstance(self.target, _ModelTarget):
            known["target"] = (self.target.compute_copy, self.target.prompter.codec)
        require(
            name in known,
            f"There are log-probs of the {' and '.join(known)}, but none of the {name}. "
            "The target's need a model. The reference's need uses_reference = True and, in "
            "`evaluate`, rollouts=learner.rollouts.",
        )
        model, codec = known[name]
        groups = [
            [Example.from_prompt_and_answer(codec.encode_prompt(prompt), codec.encode_text(text))]
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        sequences = Sequences.of(groups)
        log_probs = scoring.score(model, self._planners[name], sequences, LogProbs())["log_probs"]
        return [values[mask] for values, mask in zip(log_probs, sequences.mask, strict=True)]


class _ModelTarget:
    """A target that is a model. Every copy of the sampler uses its one engine."""

    def __init__(self, model: nnx.Module, tokenizer: Tokenizer, config: RolloutConfig) -> None:
        codec = ChatCodec(tokenizer).with_template_kwargs(config.chat_template_kwargs)
        self.model = as_language_model(model, tokenizer)
        self.compute_copy = copies.in_compute_dtype(self.model)
        self.prompter = Prompter(self.model, codec, config)
        self._config = config
        self._engine = Engine(codec)
        self._engine.update_weights(self.compute_copy)
        self._answering = threading.Lock()

    def settings(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self._config)
        config = {f"target_config.{name}": value for name, value in fields.items()}
        return {"target": fingerprint(self.model)} | config

    def answer(self, prompts: list[Prompt], seeds: list[int]) -> list[str]:
        with blaming("The target"):
            requests = [
                Request(self.prompter.encode(prompt), [seed])
                for prompt, seed in zip(prompts, seeds, strict=True)
            ]
        with self._answering:
            groups = self._engine.generate(requests, self.prompter.config)
        return [self.prompter.complete(samples[0]).text for samples in groups]


def _ask_function(target: Callable[[list[Prompt]], Any], prompts: list[Prompt]) -> list[str]:
    name = f"The target {user_code.qualified_name(target)}"
    pending = background.start(user_code.call_async(name, target, prompts))
    try:
        answers = pending.result()
    finally:
        pending.cancel()
    is_list = isinstance(answers, list | tuple) and len(answers) == len(prompts)
    require(
        is_list and all(isinstance(answer, str) for answer in answers),
        f"{name} must return a list with a string for each of {len(prompts)} prompts.",
    )
    return user_code.without_surrogates(list(answers))


def _copied_node(node: Node) -> Node:
    """Returns a node that the user's code may edit."""
    completion = dataclasses.replace(
        node.completion,
        tokens=list(node.completion.tokens),
        log_probs=list(node.completion.log_probs),
    )
    return dataclasses.replace(
        node,
        context=user_code.copied(node.context),
        context_ids=list(node.context_ids),
        completion=completion,
        children=[],
    )
