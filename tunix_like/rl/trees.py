"""Rollout trees in which a tester probes a frozen target."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from tunix_like import background
from tunix_like.config.rollout import RolloutConfig
from tunix_like.config.training import TrainingConfig
from tunix_like.data.chat import ChatCodec, Prompt
from tunix_like.data.columns import prompt_of
from tunix_like.data.examples import Example
from tunix_like.data.rows import Located, Row, blaming
from tunix_like.devices import hosts
from tunix_like.errors import require
from tunix_like.generate.engine import Engine
from tunix_like.generate.protocol import Request, check_samples, derive_seed
from tunix_like.generate.sampler import Prompter, PromptTooLong
from tunix_like.models.decoder import Decoder
from tunix_like.models.folder import Tokenizer
from tunix_like.models.snapshot import Binding, Snapshot
from tunix_like.rewards.functions import as_reward
from tunix_like.rl.graph import Graph, Node
from tunix_like.rl.rollouts import SUPPLIED_COLUMNS, Draw, RolloutSource
from tunix_like.training import scoring
from tunix_like.training.planner import Planner
from tunix_like.training.readouts import LogProbs
from tunix_like.training.trie import Sequences

Scorer = Literal["actor", "reference", "target"]
PROBE, RESPONSE = range(2)


class Problem(abc.ABC):
    """What is rewarded, and how the context advances. By default the context is a chat, as the tester sees it."""

    uses_reference = False  # set it if `log_probs` is to be asked for the reference's
    # log_probs(model, prompts, texts): each text's token log-probs after its prompt. The sampler sets it.
    log_probs: Callable[[Scorer, Sequence[Prompt], Sequence[str]], list[np.ndarray]]

    @abc.abstractmethod
    def reward(self, context: Any, probe: str, response: str) -> float | None: ...

    def rewards(self, nodes: Sequence[Node]) -> Sequence[float | None]:
        """Replace this to score a whole level of the trees at once."""
        return [self.reward(node.context, node.probe, node.response) for node in nodes]

    def start(self, row: Row) -> Any:
        prompt = prompt_of(row)
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt

    def advance(self, context: Any, probe: str, response: str) -> Any:
        return [*context, {"role": "assistant", "content": probe}, {"role": "user", "content": response}]

    def tester_prompt(self, context: Any) -> Prompt:
        return context

    def target_prompt(self, context: Any, probe: str) -> Prompt:
        """The chat from the other side, without the tester's instructions. A text context is simply continued."""
        if isinstance(context, str):
            return context + probe
        roles = [message["role"] for message in context]
        said = [message["content"] for message in context[[*roles, "assistant"].index("assistant") :]]
        return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate([*said, probe])]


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
        self.problem, self.tree_width, self.tree_depth, self.discount = problem, tree_width, tree_depth, discount
        self.target = target if callable(target) else _ModelTarget(*target, target_config or RolloutConfig())
        self.uses_reference, problem.log_probs = problem.uses_reference, self._log_probs
        self._planners = {name: Planner(TrainingConfig()) for name in ("actor", "reference", "target")}

    def samples_per_state(self, num_generations: int) -> int:
        return self.tree_width

    def check(self, rows: Sequence[Located]) -> None:
        frozen = not isinstance(self.target, _ModelTarget) or self.target.model is not self.cluster.actor
        require(frozen, "The target is the very model being trained. Load it a second time.")
        for row in rows:
            with blaming(row.where):
                self.prompter.encode(self.problem.tester_prompt(self.problem.start(row)))
        super().check(rows)

    def _columns(self, step: Node) -> dict[str, Any]:
        return super()._columns(step) | {"response": step.response}

    def collect(self, draw: Draw) -> list[Graph]:
        self.check(draw.rows)
        graphs = super().collect(draw)
        for node in reversed([node for graph in graphs for node in graph.walk()]):
            if worths := [child.total_reward for child in node.children if child.total_reward is not None]:
                node.future = self.discount * float(np.mean(worths))
        return graphs

    def _sample(self, draw: Draw, config: RolloutConfig) -> list[Graph]:
        self._actor = draw.weights
        graphs = [Graph(row=row, children=[]) for row in draw.rows]
        # A state is the list to put its nodes in, its context, its own seed, and that of its tree.
        states = [
            (graph.children, self.problem.start(graph.row), seed, seed)
            for graph, seed in zip(graphs, draw.seeds, strict=True)
        ]
        for depth in range(1, self.tree_depth + 1):
            level = self._probe(states, draw, config)
            if not (nodes := [node for node, _ in level]):
                break
            prompts = [self.problem.target_prompt(node.context, node.probe) for node in nodes]
            for node, response in zip(
                nodes, self._ask(prompts, [derive_seed(seed, RESPONSE) for _, seed in level]), strict=True
            ):
                node.response = response
            rewards = self.problem.rewards(nodes)
            require(len(rewards) == len(nodes), f"The problem gave {len(rewards)} rewards for {len(nodes)} nodes.")
            for node, reward in zip(nodes, rewards, strict=True):
                node.reward = as_reward(reward, f"{type(self.problem).__name__}.reward")
            growing = level if depth < self.tree_depth else []
            states = [
                (n.children, self.problem.advance(n.context, n.probe, n.response), seed, n.tree) for n, seed in growing
            ]
        return graphs

    def _probe(self, states: list[Any], draw: Draw, config: RolloutConfig) -> list[tuple[Node, int]]:
        asked = []
        for state in states:
            try:
                ids = self.prompter.encode(self.problem.tester_prompt(state[1]))
            except PromptTooLong:
                continue
            asked.append((state, Request(ids, [derive_seed(state[2], PROBE, i) for i in range(draw.count)])))
        level: list[tuple[Node, int]] = []
        requests = [request for _, request in asked]
        samples = check_samples(requests, self.cluster.rollout_engine.generate(requests, config)) if asked else []
        for ((siblings, context, group, tree), request), drawn in zip(asked, samples, strict=True):
            shared = {
                "context": context,
                "context_ids": request.prompt,
                "version": draw.version,
                "group": group,
                "tree": tree,
            }
            siblings += [Node(completion=self.prompter.complete(sample), **shared) for sample in drawn]
            level += zip(siblings, request.seeds, strict=True)
        return level

    def _ask(self, prompts: list[Prompt], seeds: list[int]) -> list[str]:
        if isinstance(self.target, _ModelTarget):
            return self.target.answer(prompts, seeds)
        answers = background.start(background.call(self.target, prompts)).result()
        require(
            isinstance(answers, list | tuple)
            and len(answers) == len(prompts)
            and all(isinstance(a, str) for a in answers),
            f"The target must return a list with a string for each of {len(prompts)} prompts.",
        )
        return list(answers)

    def _log_probs(self, model: Scorer, prompts: Sequence[Prompt], texts: Sequence[str]) -> list[np.ndarray]:
        """Plain numbers. Gradients flow only through the trained model's `new_log_probs` in `compute_loss`."""
        known: dict[str, tuple[Snapshot, ChatCodec]] = {"actor": (self._actor, self.prompter.codec)}
        if self.reference:
            known["reference"] = self.reference, self.prompter.codec
        if isinstance(self.target, _ModelTarget):
            known["target"] = self.target.weights, self.target.prompter.codec
        require(
            model in known,
            f"Log-probs can be had of {', '.join(known)}: the reference needs uses_reference, and the target a model.",
        )
        weights, codec = known[model]
        sequences = Sequences.of(
            [[Example.after(codec.encode_prompt(p), codec.encode_text(t))] for p, t in zip(prompts, texts, strict=True)]
        )
        found = scoring.score(weights, self._planners[model], sequences, LogProbs())["log_probs"]
        return [row[mask] for row, mask in zip(found, sequences.mask, strict=True)]


class _ModelTarget:
    def __init__(self, model: Decoder, tokenizer: Tokenizer, config: RolloutConfig) -> None:
        codec = ChatCodec(tokenizer).using(config.chat_template_kwargs)
        self.model, self.weights = model, Binding(model).for_inference()
        self.prompter, self._engine = Prompter(model, codec, config), Engine(codec)
        self._engine.update_weights(self.weights)

    def answer(self, prompts: list[Prompt], seeds: list[int]) -> list[str]:
        with blaming("The target"):
            requests = [
                Request(self.prompter.encode(prompt), [seed]) for prompt, seed in zip(prompts, seeds, strict=True)
            ]
        return [
            self.prompter.complete(drawn[0]).text for drawn in self._engine.generate(requests, self.prompter.config)
        ]
