import pytest

from torchstow.errors import UnsupportedError
from torchstow.tensors import trees


def test_a_branch_under_two_keys_is_walked_twice_and_copied_once():
    branch = [object()]
    tree = {"a": branch, "b": branch}
    assert [path for path, _ in trees.walk(tree)] == [("a", 0), ("b", 0)]
    copy = trees.map_tree(tree, lambda node: node)
    assert copy["a"] is copy["b"]
    assert copy["a"] is not branch


def test_a_cycle_through_a_tuple():
    tree = ([1],)
    tree[0].append(tree)
    assert list(trees.walk(tree)) == [((0, 0), 1)]
    copy = trees.map_tree(tree, lambda node: node)
    assert copy[0][1] is copy


def test_a_tree_that_doubles_at_each_level_is_refused(monkeypatch):
    monkeypatch.setattr(trees, "MAX_REPEATS", 1000)
    tree = [0]
    for _ in range(100):
        tree = [tree, tree]
    with pytest.raises(UnsupportedError, match="repeats its own branches"):
        list(trees.walk(tree))
