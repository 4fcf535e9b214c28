"""A tool for arithmetic. It walks a parsed expression, and runs no code."""

import ast
import decimal
import math
import operator
import sys
from collections.abc import Callable
from fractions import Fraction

# Values are exact fractions, so that 0.1 + 0.2 is 0.3. Only a root gives a float.
Value = Fraction | float

MAX_LENGTH = 500  # of an expression, in characters
MAX_BITS = 4096  # of a result's numerator or denominator
SHOWN_DIGITS = 12
OPERATORS: dict[type, Callable[..., Value | complex]] = {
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


# The model is shown this docstring, as the tool's description.
def calculator(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers with + - * / // % ** and brackets, such as (12 + 3.5) * 4.
    """
    source = str(expression).strip().replace("^", "**")  # Models write powers with ^.
    if len(source) > MAX_LENGTH:
        raise ValueError(f"the expression is longer than {MAX_LENGTH} characters")
    try:
        tree = ast.parse(source, mode="eval")
        return _format(_evaluate(tree.body, source))
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    except OverflowError:
        raise ValueError("the numbers are too large") from None


def _evaluate(node: ast.expr, source: str) -> Value:
    """Returns the value of a node of the expression `source`."""
    if isinstance(node, ast.Constant) and type(node.value) is int:
        return Fraction(node.value)
    if isinstance(node, ast.Constant) and type(node.value) is float:
        return _exact_decimal(node, source)
    if not isinstance(node, ast.BinOp | ast.UnaryOp) or type(node.op) not in OPERATORS:
        raise ValueError("only numbers, + - * / // % ** and brackets are allowed")

    children = [node.operand] if isinstance(node, ast.UnaryOp) else [node.left, node.right]
    operands = [_evaluate(child, source) for child in children]
    if _estimated_result_bits(node.op, operands) > MAX_BITS:
        raise OverflowError
    result = OPERATORS[type(node.op)](*operands)
    if isinstance(result, complex):
        raise ValueError("the result is not a real number")
    return result if isinstance(result, float) else Fraction(result)


def _exact_decimal(node: ast.Constant, source: str) -> Fraction:
    """Reads a decimal from the source text, since the float that Python parsed has lost digits."""
    literal = decimal.Decimal(str(ast.get_source_segment(source, node)))
    if abs(literal.adjusted()) > sys.float_info.max_10_exp:
        raise ValueError("an exponent is out of range")
    return Fraction(literal)


def _estimated_result_bits(op: ast.AST, operands: list[Value]) -> Fraction | int:
    """Returns about how large the result will be, so that 9**9**9 is refused before it is begun."""
    if isinstance(op, ast.Pow):
        base, exponent = operands
        return (_bit_length(base) - 1) * abs(Fraction(exponent))
    return sum(_bit_length(operand) for operand in operands)


def _bit_length(value: Value) -> int:
    exact = Fraction(value)
    return max(exact.numerator.bit_length(), exact.denominator.bit_length())


def _format(value: Value) -> str:
    """Writes a fraction with all its whole digits and twelve more, and a float with twelve."""
    if isinstance(value, float):
        if not math.isfinite(value):
            raise OverflowError
        return f"{value:.{SHOWN_DIGITS}g}"
    if value.denominator == 1:
        return str(value.numerator)
    whole_part = abs(int(value))
    whole_digits = len(str(whole_part)) if whole_part > 0 else 0
    context = decimal.Context(prec=whole_digits + SHOWN_DIGITS)
    return f"{context.divide(value.numerator, value.denominator):g}"
