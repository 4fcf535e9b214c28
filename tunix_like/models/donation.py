"""Knows which arrays an update may donate, which deletes them.

They are the arrays that a trainer made, until a frozen model comes to share them. Any other array
may be one that the user still holds, so a trainer copies it first.
"""

import weakref

import jax
from jaxtyping import PyTree

_donatable: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()


def allow(tree: PyTree) -> None:
    for array in jax.tree.leaves(tree):
        _donatable[id(array)] = array


def forbid(tree: PyTree) -> None:
    for array in jax.tree.leaves(tree):
        _donatable.pop(id(array), None)


def is_allowed(tree: PyTree) -> bool:
    return all(id(array) in _donatable for array in jax.tree.leaves(tree))
