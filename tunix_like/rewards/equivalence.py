"""Decides whether two SymPy expressions are the same answer, more strictly than math-verify does.

SymPy and math-verify are imported inside the functions, because they are slow to import and only
the `math` scorer's workers need them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import sympy

# math-verify takes a difference below 10^-NUMERIC_PRECISION for zero.
NUMERIC_PRECISION = 200
# Two constants are evaluated to this many significant digits, and must agree in the leading ones.
EVALUATED_DIGITS = 30
COMPARED_DIGITS = 20


def is_equivalent(gold: sympy.Basic, given: sympy.Basic, has_set_braces: bool = False) -> bool:
    r"""Returns whether `given` is the same answer as `gold`.

    Args:
        gold: The right answer.
        given: The completion's result.
        has_set_braces: Whether either was written in `\{ \}`. The parser reads `\{1, 2\}` and
            `1, 2` alike, though only the second may stand for the pair `(1, 2)`.
    """
    import math_verify
    import sympy

    either_is_tuple = _is_tuple(gold) or _is_tuple(given)
    either_is_list = _is_list(gold) or _is_list(given)
    if has_set_braces and either_is_tuple and either_is_list:
        return False

    if _order_matters(gold, given):
        gold = _as_tuple(gold)
        given = _as_tuple(given)
    if isinstance(gold, sympy.Expr) and isinstance(given, sympy.Expr):
        gold = _with_imaginary_unit(gold)
        given = _with_imaginary_unit(given)

    is_verified = math_verify.verify(
        gold, given, numeric_precision=NUMERIC_PRECISION, allow_set_relation_comp=True
    )
    if not is_verified or _are_different_constants(gold, given):
        return False
    return not _are_different_unsolvable_equations(gold, given)


def _is_list(expression: sympy.Basic) -> bool:
    """Returns whether the expression is a list such as `1, 2`, which the parser reads as a set."""
    import sympy

    return isinstance(expression, sympy.FiniteSet)


def _is_tuple(expression: sympy.Basic) -> bool:
    """Returns whether the expression is a tuple. The parser reads `(1, 2)` as an interval."""
    import sympy

    return isinstance(expression, sympy.Tuple | sympy.Interval)


def _names_several_unknowns(expression: sympy.Basic) -> bool:
    """Returns whether the expression is a list like `x = 1, y = 2`."""
    if not _is_list(expression) or not all(member.is_Equality for member in expression.args):
        return False
    unknowns = {equation.lhs for equation in expression.args}
    return len(unknowns) > 1 and len(unknowns) == len(expression.args)


def _order_matters(gold: sympy.Basic, given: sympy.Basic) -> bool:
    """Returns whether lists must be compared item by item, and not as sets."""
    if _is_tuple(gold):
        return True
    if _names_several_unknowns(given):
        return False  # its names already say which value is which
    return _is_tuple(given) or _names_several_unknowns(gold)


def _as_tuple(expression: sympy.Basic) -> sympy.Basic:
    """Turns a list into a tuple, and returns anything else as it is.

    The items are in the order of their unknowns if they name them, and otherwise as written.
    """
    import sympy

    if _names_several_unknowns(expression):
        return sympy.Tuple(*sorted(expression.args, key=lambda equation: str(equation.lhs)))
    if _is_list(expression):
        # SymPy sorts a set, but the parser's subclass also keeps the order that it read.
        return sympy.Tuple(*getattr(expression, "_unsorted_args", expression.args))
    return expression


def _with_imaginary_unit(expression: sympy.Expr) -> sympy.Expr:
    """Reads `i` as the imaginary unit, in an expression such as `2 + 3i` with no other letter."""
    import sympy

    letters = [symbol.name for symbol in expression.free_symbols]
    if letters != ["i"] or expression.is_Symbol:
        return expression
    with sympy.evaluate(False):
        return expression.xreplace(dict.fromkeys(expression.free_symbols, sympy.I))


def without_unknown(expression: sympy.Basic) -> sympy.Basic:
    """Returns the right side of an equation like `x = 5`, and anything else as it is."""
    import sympy

    if isinstance(expression, sympy.Eq) and expression.lhs.is_Symbol:
        return expression.rhs
    return expression


def _is_constant(expression: sympy.Basic) -> bool:
    """Returns whether the expression is a number, but no percentage, which has its own rule."""
    import sympy

    if not isinstance(expression, sympy.Expr) or not expression.is_number:
        return False
    return not expression.has(sympy.UnevaluatedExpr)  # the parser's form of a percent sign


def _are_different_constants(gold: sympy.Basic, given: sympy.Basic) -> bool:
    """Returns whether both are numbers whose leading digits differ, however small they are."""
    import sympy

    gold = without_unknown(gold)
    given = without_unknown(given)
    if not (_is_constant(gold) and _is_constant(given)):
        return False
    try:
        gold_value = gold.evalf(EVALUATED_DIGITS, strict=True)
        given_value = given.evalf(EVALUATED_DIGITS, strict=True)
    except sympy.PrecisionExhausted:  # one of them is a sum that cancels to zero
        return False
    excess = abs(gold_value - given_value) * 10**COMPARED_DIGITS - abs(gold_value)
    return bool(excess.is_positive)


def _is_scalar_equation(expression: sympy.Basic) -> bool:
    import sympy

    if not isinstance(expression, sympy.Eq):
        return False
    return all(isinstance(side, sympy.Expr) for side in expression.args)


def _are_different_unsolvable_equations(gold: sympy.Basic, given: sympy.Basic) -> bool:
    """Returns whether the two are different equations, and the gold has no solution.

    math-verify compares real solutions, and so takes `x^2 + 1 = 0` for `x^2 + 2 = 0`.
    """
    import sympy

    if not (_is_scalar_equation(gold) and _is_scalar_equation(given)):
        return False
    if gold.lhs == given.lhs and gold.lhs.is_Symbol:
        return False
    gold_residual = gold.lhs - gold.rhs
    given_residual = given.lhs - given.rhs
    if sympy.simplify(gold_residual - given_residual) == 0:
        return False
    if sympy.simplify(gold_residual / given_residual).is_number:
        return False  # one is a multiple of the other
    return not sympy.solve(gold_residual)
