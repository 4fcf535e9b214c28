"""A tool for arithmetic. It walks a parsed expression, and runs no code."""

import ast
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

MAX_LENGTH = 500
MAX_BITS = 4096
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def calculator(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers with + - * / // % ** and brackets, such as (12 + 3.5) * 4.
    """
    text = str(expression).strip().replace("^", "**")
    if len(text) > MAX_LENGTH:
        raise ValueError(f"the expression is longer than {MAX_LENGTH} characters")
    try:
        result = _value(ast.parse(text, mode="eval").body)
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    return str(result.numerator) if result.denominator == 1 else f"{float(result):.12g}"


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _value(node: ast.expr) -> Fraction:
    """In exact fractions, so that 0.1 + 0.2 is 0.3."""
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        return Fraction(str(node.value))
    if not isinstance(node, ast.BinOp | ast.UnaryOp) or type(node.op) not in OPERATORS:
        raise ValueError("only numbers, + - * / // % ** and brackets are allowed")
    operands = [_value(node.operand)] if isinstance(node, ast.UnaryOp) else [_value(node.left), _value(node.right)]
    growth = (_bits(operands[0]) - 1) * abs(operands[1]) if isinstance(node.op, ast.Pow) else sum(map(_bits, operands))
    if growth > MAX_BITS:
        raise ValueError("the numbers are too large")
    result = OPERATORS[type(node.op)](*operands)
    if isinstance(result, complex):
        raise ValueError("the result is not a real number")
    return Fraction(result)
