def seed(seed=None):
    assert isinstance(seed, int)
