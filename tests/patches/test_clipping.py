import numpy
import pytest
from thinc.api import SGD, Adam

from oarlock.accel.shared import adam
from oarlock.patches.clipping import Clipping, norm


@pytest.mark.parametrize("size", [1, 7, 512, 513, 65_536, 300_001])
def test_both_optimizers_take_the_same_norm_to_the_last_bit(size):
    draw = numpy.random.default_rng(size)
    values = (draw.normal(size=size) * 10 ** draw.uniform(-3, 3, size)).astype("float32")
    assert norm(values) == numpy.float32(adam.norm(values))
    assert norm(values) == pytest.approx(numpy.linalg.norm(values.astype("float64")), rel=1e-6)


@pytest.mark.parametrize("kind", [Adam, SGD])
@pytest.mark.parametrize("decays", [True, False])
@pytest.mark.parametrize("limit", [0.0, 1.0, 100.0])
def test_the_step_is_thincs(kind, decays, limit):
    found = []
    for wrap in (Clipping, lambda optimizer: optimizer):
        optimizer = wrap(kind(0.1, L2=0.5, L2_is_weight_decay=decays, grad_clip=limit))
        weights, *gradients = numpy.random.default_rng(0).normal(size=(4, 50)).astype("float32")
        for gradient in gradients:
            weights, _ = optimizer((0, "W"), weights, gradient)
        found.append(weights)
        assert (optimizer.grad_clip, optimizer.L2) == (limit, 0.5)
    numpy.testing.assert_allclose(*found, atol=1e-6)
