"""A tool for arithmetic. It walks a parsed expression, and runs no code."""

import ast
import decimal
import math
import operator
import sys
from collections.abc import Callable
from fractions import Fraction
from typing import Any

MAX_LENGTH = 500
MAX_BITS = 4096
SHOWN_DIGITS = 12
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
        result = _value(ast.parse(text, mode="eval").body, text)
        return _written(result)
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    except OverflowError:
        raise ValueError("the numbers are too large") from None


def _written(value: Fraction | float) -> str:
    """A fraction keeps all of its whole digits and twelve more. A float shows only the digits that are certain."""
    if isinstance(value, float):
        if not math.isfinite(value):
            raise OverflowError
        return f"{value:.{SHOWN_DIGITS}g}"
    if value.denominator == 1:
        return str(value.numerator)
    whole_digits = len(str(abs(int(value))).lstrip("0"))
    context = decimal.Context(prec=whole_digits + SHOWN_DIGITS)
    return f"{context.divide(value.numerator, value.denominator):g}"


def _bits(value: Fraction | float) -> int:
    exact = Fraction(value)
    return max(exact.numerator.bit_length(), exact.denominator.bit_length())


def _value(node: ast.expr, text: str) -> Fraction | float:
    """Works in exact fractions, so that 0.1 + 0.2 is 0.3. Only a root gives a float."""
    if isinstance(node, ast.Constant) and type(node.value) is int:
        return Fraction(node.value)
    if isinstance(node, ast.Constant) and type(node.value) is float:
        written = decimal.Decimal(
            str(ast.get_source_segment(text, node))
        )  # the parsed float has lost digits
        if abs(written.adjusted()) > sys.float_info.max_10_exp:
            raise ValueError("an exponent is out of range")
        return Fraction(written)
    if not isinstance(node, ast.BinOp | ast.UnaryOp) or type(node.op) not in OPERATORS:
        raise ValueError("only numbers, + - * / // % ** and brackets are allowed")
    children = [node.operand] if isinstance(node, ast.UnaryOp) else [node.left, node.right]
    operands = [_value(child, text) for child in children]
    if isinstance(node.op, ast.Pow):
        growth = (_bits(operands[0]) - 1) * abs(Fraction(operands[1]))
    else:
        growth = Fraction(sum(_bits(operand) for operand in operands))
    if growth > MAX_BITS:
        raise OverflowError
    result = OPERATORS[type(node.op)](*operands)
    if isinstance(result, complex):
        raise ValueError("the result is not a real number")
    return result if isinstance(result, float) else Fraction(result)
