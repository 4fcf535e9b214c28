"""Decides whether two SymPy expressions are the same answer. It is math-verify's judgement, made stricter."""

from typing import Any

# math-verify takes a difference below 10^-DIGITS for zero.
DIGITS = 200


def is_equivalent(gold: Any, given: Any, has_set_braces: bool = False) -> bool:
    """Whether `given` is the answer `gold`.

    Args:
        gold: The right answer.
        given: The completion's result.
        has_set_braces: Whether either was written in `\\{ \\}`. The parser reads `\\{1, 2\\}` and `1, 2` alike, though
            only the second may stand for the pair `(1, 2)`.
    """
    import math_verify
    import sympy

    if (
        _is_ordered(gold)
        or _is_ordered(given)
        or _names_several_unknowns(gold) != _names_several_unknowns(given)
    ):
        if (
            has_set_braces
            and (_is_ordered(gold) or _is_ordered(given))
            and (_is_list(gold) or _is_list(given))
        ):
            return False
        if not _names_several_unknowns(given) or _is_ordered(gold):
            gold, given = _in_order(gold), _in_order(given)
    if isinstance(gold, sympy.Expr) and isinstance(given, sympy.Expr):
        gold, given = _with_imaginary_unit(gold), _with_imaginary_unit(given)
    if not math_verify.verify(gold, given, numeric_precision=DIGITS, allow_set_relation_comp=True):
        return False
    return not _are_different_numbers(gold, given) and not _are_different_unsolvable_equations(
        gold, given
    )


def _is_list(expression: Any) -> bool:
    import sympy

    return isinstance(expression, sympy.FiniteSet)


def _is_ordered(expression: Any) -> bool:
    """The parser reads the pair `(1, 2)` as an interval."""
    import sympy

    return isinstance(expression, sympy.Tuple | sympy.Interval)


def _names_several_unknowns(expression: Any) -> bool:
    """Whether it is like `x = 1, y = 2`."""
    if not _is_list(expression) or not all(member.is_Equality for member in expression.args):
        return False
    return len({member.lhs for member in expression.args}) == len(expression.args) > 1


def _in_order(expression: Any) -> Any:
    """Returns a list as a tuple: in the order of its unknowns if it names them, and otherwise as it was written."""
    import sympy

    if _names_several_unknowns(expression):
        return sympy.Tuple(*sorted(expression.args, key=lambda equation: str(equation.lhs)))
    return (
        sympy.Tuple(*getattr(expression, "_unsorted_args", expression.args))
        if _is_list(expression)
        else expression
    )


def _with_imaginary_unit(expression: Any) -> Any:
    import sympy

    if [symbol.name for symbol in expression.free_symbols] != ["i"] or expression.is_Symbol:
        return expression
    with sympy.evaluate(False):
        return expression.xreplace(dict.fromkeys(expression.free_symbols, sympy.I))


def _are_different_numbers(gold: Any, given: Any) -> bool:
    """Compares leading digits, which tell apart values of any smallness. Percentages have a rule of their own."""
    import sympy

    values = [
        one.rhs if isinstance(one, sympy.Eq) and one.lhs.is_Symbol else one for one in (gold, given)
    ]
    if not all(
        isinstance(one, sympy.Expr) and one.is_number and not one.has(sympy.UnevaluatedExpr)
        for one in values
    ):
        return False
    try:
        first, second = (value.evalf(30, strict=True) for value in values)
    except sympy.PrecisionExhausted:  # one of them is zero in disguise
        return False
    return bool((abs(first - second) * 10**20 - abs(first)).is_positive)


def _are_different_unsolvable_equations(gold: Any, given: Any) -> bool:
    """math-verify compares real solutions, and so takes `x^2 + 1 = 0` for `x^2 + 2 = 0`."""
    import sympy

    if not all(
        isinstance(one, sympy.Eq) and all(isinstance(side, sympy.Expr) for side in one.args)
        for one in (gold, given)
    ):
        return False
    if gold.lhs == given.lhs and gold.lhs.is_Symbol:
        return False
    first, second = gold.lhs - gold.rhs, given.lhs - given.rhs
    if sympy.simplify(first - second) == 0 or sympy.simplify(first / second).is_number:
        return False
    return not sympy.solve(first)
