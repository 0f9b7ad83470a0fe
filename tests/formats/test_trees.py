from itertools import product

from oarlock.formats.trees import is_tree


def reaches_a_root(heads, token):
    for _ in heads:
        if heads[token] in (None, token):
            return True
        token = heads[token]
        if not 0 <= token < len(heads):
            break
    return False


def test_heads_are_a_tree_when_every_token_reaches_a_root():
    for heads in product([None, -1, 0, 1, 2, 3, 4], repeat=4):
        assert is_tree(heads) == all(reaches_a_root(heads, token) for token in range(4))
