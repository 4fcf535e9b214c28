"""Reward functions and managers that edit their arguments, exit, or return odd things."""

import asyncio
import collections
import copy
import dataclasses
import decimal
import functools
import random
import sys
import threading

import jax.numpy as jnp
import numpy as np
import pytest

import tunix_like as tl
from tunix_like import background, registry
from tunix_like.data.rows import LocatedRow
from tunix_like.interrupts import Interrupted
from tunix_like.rewards import functions, user_code
from tunix_like.rewards.manager import call_manager


def manage(*fns, kind=tl.SequenceRewardManager, **columns):
    given = {
        "prompts": ["p"] * 3,
        "completions": ["a", "b", "c"],
        "completion_ids": [[1], [2, 3], [4]],
    }
    return call_manager(kind(fns, tl.GRPOConfig()), given | columns)


def test_a_judge_that_appends_to_its_prompt_sees_two_messages_each_time():
    prompt = [{"role": "user", "content": "Q"}]

    def judge(prompts, completions):
        for messages, text in zip(prompts, completions, strict=True):
            messages.append({"role": "assistant", "content": text})
            messages[0]["content"] += "!"
        return [len(messages) for messages in prompts]

    assert manage(judge, prompts=[prompt] * 3).rewards == [2, 2, 2]
    assert prompt == [{"role": "user", "content": "Q"}]


@pytest.mark.parametrize(
    "disguise", [lambda fn: fn, functools.wraps(registry.scorers["length"], updated=())]
)
def test_a_function_that_edits_its_columns_leaves_the_next_ones_scores_alone(disguise):
    @disguise
    def vandal(completion_ids, **columns):
        for ids in completion_ids:
            ids.clear()
        for column in columns.values():
            column[:] = ["x"]
        return [0, 0, 0]

    assert manage(vandal, "exact_match", "length", answer=["a", "x", "x"]).rewards == [0, -2, -1]


def test_a_manager_that_edits_its_arguments_changes_neither_the_rows_nor_the_rewards():
    class Editing(tl.SequenceRewardManager):
        def __call__(self, prompts, completions, **columns):
            columns["tests"][0].pop()
            return super().__call__(prompts, completions, **columns)

        def _prepare_log_metrics(self, prompts, completions, rewards, sum_rewards):
            sum_rewards -= sum_rewards.mean()
            return {}

    tests = [1, 2]
    assert manage(lambda tests: list(map(len, tests)), kind=Editing, tests=[tests] * 3).rewards == [
        1,
        2,
        2,
    ]
    assert tests == [1, 2]


@dataclasses.dataclass
class Board:
    moves: list


class Client:
    def __init__(self):
        self.lock = threading.Lock()


def test_data_is_copied_while_clients_locks_and_functions_are_passed_as_they_are():
    shared = [Client(), threading.Lock(), len, sys.stdout, object(), (i for i in range(3))]
    row = LocatedRow({"shared": shared, "board": Board([1]), "array": np.zeros(2)}, "Row 1")
    row["itself"] = row
    own = user_code.copied(row)
    own["board"].moves.pop()
    own["array"] += 1
    assert row["board"].moves == [1] and not row["array"].any()
    assert all(a is b for a, b in zip(own["shared"], shared, strict=True))
    assert own["itself"] is own and own.where == "Row 1"


def test_a_column_that_no_function_asks_for_is_not_copied():
    copies = []

    class Large:
        def __deepcopy__(self, memo):
            copies.append(self)
            return self

    manage(lambda completions: [0] * 3, "exact_match", answer=["a"] * 3, large=[Large()] * 3)
    assert not copies
    manage(lambda large: [0] * 3, large=[Large()] * 3)
    assert len(copies) == 3


def test_no_edit_of_a_copy_reaches_a_random_original():
    rng = random.Random(0)

    def draw(depth):
        if not depth:
            return rng.choice([1, "a", None, 2.5, {1, 2}, bytearray(b"ab")])
        items = [draw(rng.randrange(depth)) for _ in range(rng.randrange(4))]
        kind = rng.choice([list, tuple, collections.deque, dict, collections.OrderedDict, Board])
        return kind(enumerate(items)) if issubclass(kind, dict) else kind(items)

    def wreck(value):
        value = value.moves if isinstance(value, Board) else value
        if isinstance(value, list | tuple | collections.deque | dict):
            for item in value.values() if isinstance(value, dict) else value:
                wreck(item)
        if hasattr(value, "clear"):
            value.clear()

    for _ in range(300):
        original = draw(4)
        before = copy.deepcopy(original)
        own = user_code.copied(original)
        assert own == original and type(own) is type(original)
        wreck(own)
        assert original == before


class Abort(BaseException):
    pass


def exits(completions):
    sys.exit(0)


def aborts(completions):
    raise Abort("two\nlines")


def runs_dry(completions):
    next(iter([]))


async def exits_later(completions):
    sys.exit()


async def exits_in_a_task(completions):
    await asyncio.gather(exits_later(completions))


async def exits_in_a_thread(completions):
    await asyncio.to_thread(exits, completions)


async def is_cancelled(completions):
    raise asyncio.CancelledError


async def cancels_all(completions):
    for task in asyncio.all_tasks():
        task.cancel()
    return [0, 0, 0]


async def interrupts(completions):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (exits, r"called exit\(0\)"),
        (aborts, "raised Abort: two lines"),
        (runs_dry, "raised StopIteration"),
        (exits_later, r"called exit\(\)"),
        (exits_in_a_task, r"called exit\(\)"),
        (exits_in_a_thread, r"called exit\(0\)"),
        (is_cancelled, "raised CancelledError"),
        (cancels_all, "raised CancelledError"),
        (interrupts, "raised KeyboardInterrupt"),
    ],
)
def test_any_way_out_of_a_reward_is_an_error_that_names_it(fn, message):
    async def sound(completions):
        return [1, 2, 3]

    with pytest.raises(tl.UserError, match=f"^The reward function {fn.__name__} {message}"):
        background.in_thread(lambda: manage(fn)).result(60)
    assert background.in_thread(lambda: manage(sound)).result(60).rewards == [1, 2, 3]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), Interrupted(15)])
def test_a_signal_passes_through_a_reward_and_its_manager(error):
    class Mine(tl.SequenceRewardManager):
        pass

    def signalled(completions):
        raise error

    with pytest.raises(type(error)) as raised:
        manage(signalled, kind=Mine)
    assert raised.value is error


def test_exit_is_an_error_on_the_main_thread_and_in_a_file_that_is_being_imported(tmp_path):
    with pytest.raises(tl.UserError, match="exits called exit"):
        manage(exits)
    with pytest.raises(tl.UserError, match="aborts raised Abort"):
        manage(aborts)
    (tmp_path / "script.py").write_text("import sys\nsys.exit(0)\n")
    with pytest.raises(tl.UserError, match=r"Importing .*script.py called exit\(0\)"):
        tl.scorer(f"{tmp_path}/script.py:reward")


class Tensor:
    """Like a torch tensor in bfloat16 or with a gradient, it refuses to become a NumPy array."""

    def __init__(self, values):
        self.values = values

    def __array__(self, *args, **kwargs):
        raise TypeError("Got unsupported ScalarType BFloat16")

    def tolist(self):
        return self.values


@pytest.mark.parametrize(
    "returned",
    [
        Tensor([0.5, 1.0, 2.0]),
        [Tensor(0.5), Tensor([0.25, 0.75]), Tensor(2.0)],
        np.array([0.5, 1, 2], jnp.bfloat16),
        (decimal.Decimal("0.5"), True, np.int8(2)),
    ],
)
def test_numbers_of_any_library_are_rewards(returned):
    assert manage(lambda completions: returned).rewards == [0.5, 1, 2]


def test_a_torch_bfloat16_tensor_is_a_reward():
    torch = pytest.importorskip("torch")
    returned = torch.tensor([0.5, 1, 2], dtype=torch.bfloat16, requires_grad=True)
    assert manage(lambda completions: returned, lambda completions: list(returned)).rewards == [
        1,
        2,
        4,
    ]


@pytest.mark.parametrize(
    "value", [10**400, 1j, np.str_("1"), b"1", {"score": 1}, [1, [2]], [1, None], np.ones((2, 1))]
)
def test_what_is_no_number_is_refused_in_one_line(value):
    with pytest.raises(tl.UserError, match=r"<lambda> returned [^\n]* for completion 2"):
        manage(lambda completions: [0, value, 0])


def manager_of(respond):
    class Mine(tl.AbstractRewardManager):
        def __call__(self, prompts, completions, **columns):
            return respond()

    return Mine


@pytest.mark.parametrize(
    ("respond", "message"),
    [
        (sys.exit, r" called exit\(\)"),
        (lambda: {}["x"], " raised KeyError"),
        (lambda: [0, 0, 0], " must return a dict"),
        (lambda: {"rewards": [0]}, " must return 3 values"),
        (lambda: {"rewards": [0, "1", 0]}, " gave the reward '1'"),
        (lambda: {"rewards": [0, np.inf, 0]}, " gave the reward inf"),
        (
            lambda: {"rewards": [0] * 3, "token_rewards": [None, [1], None]},
            " gave completion 2 the token_rewards",
        ),
        (
            lambda: {"rewards": [0] * 3, "log_metrics": {"m": 1}},
            r" must log each name with \(values, reducer\)",
        ),
        (
            lambda: {"rewards": [0] * 3, "log_metrics": {"m": (["a"], np.mean)}},
            ", in its metric 'm', raised",
        ),
        (
            lambda: {"rewards": [0] * 3, "log_metrics": {"m": ([1], sys.exit)}},
            ", in its metric 'm', called exit",
        ),
    ],
)
def test_a_bad_manager_is_named(respond, message):
    with pytest.raises(tl.UserError, match=f"^The reward manager Mine{message}"):
        manage(kind=manager_of(respond))


def test_a_managers_nan_and_none_leave_a_completion_unscored():
    assert manage(kind=manager_of(lambda: {"rewards": Tensor([np.nan, None, 2.0])})).rewards == [
        None,
        None,
        2,
    ]


@pytest.mark.parametrize("wrap", [lambda fn: fn, lambda fn: tl.scorer(fn, scale=2), tl.Isolated])
def test_a_functions_check_of_a_row_names_the_row(wrap):
    def picky(completions, scale=1):
        return [0]

    def check_row(row):
        if row.pop("answer") == "?":
            raise tl.UserError("The answer is unreadable.")

    picky.check_row = check_row
    rows = [LocatedRow({"answer": "1"}, "Row 1"), LocatedRow({"answer": "?"}, "Row 2")]
    with pytest.raises(tl.UserError, match=r"^Row 2: .*The answer is unreadable"):
        functions.check_rows(wrap(picky), rows)
    assert rows[0] == {"answer": "1"}
