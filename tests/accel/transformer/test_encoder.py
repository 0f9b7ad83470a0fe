"""The encoder beside Hugging Face's own forward pass on each span alone."""

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from thinc.api import NumpyOps
from transformers import AutoConfig, AutoModel

from oarlock.accel.cpu import attention
from oarlock.accel.transformer import encoder
from oarlock.accel.transformer.encoder import Encoder, groups_of
from oarlock.accel.transformer.products import Products

PACKED = ["bert", "roberta", "xlm-roberta", "camembert", "electra", "distilbert"]
GROUPED = ["albert", "mpnet", "modernbert"]
SPANS = [
    numpy.random.default_rng(n).integers(0, 30, size)
    for n, size in enumerate([5, 60, 2, 5, 31, 58])
]


def tiny(kind, rate=0.0, **more):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 30}
    sizes.update(intermediate_size=24, hidden_dim=24, embedding_size=8, initializer_range=0.3)
    rates = ("dropout", "attention_dropout", "hidden_dropout_prob", "attention_probs_dropout_prob")
    special = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 1)
    settings = {**sizes, **dict.fromkeys(rates, rate), **special, **more}
    return AutoModel.from_config(AutoConfig.for_model(kind, **settings))


def encoder_of(module, on_gpu=False):
    ops = NumpyOps(use_blis=module.config.model_type == "roberta")
    return Encoder(module, Products(None if on_gpu else ops.gemm), on_gpu)


def each_alone(module, spans=SPANS):
    return torch.cat([module(torch.tensor(ids)[None]).last_hidden_state[0] for ids in spans])


def gradients(module, states):
    module.zero_grad(set_to_none=False)
    states.backward(torch.randn(states.shape, generator=torch.manual_seed(1)))
    return {name: p.grad.clone() for name, p in module.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("kind", PACKED + GROUPED)
def test_states_and_gradients_are_the_models_own(kind, on_gpu):
    ours = encoder_of(module := tiny(kind), on_gpu)
    assert bool(ours._layers) == (kind in PACKED)
    expected = each_alone(module)
    wanted, found = gradients(module, expected), gradients(module, ours(SPANS))
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)
    module.eval()
    with torch.no_grad():
        torch.testing.assert_close(ours(SPANS), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "change", [{"hidden_act": "gelu_new"}, {"hidden_act": "relu"}, {"is_decoder": True}]
)
def test_other_settings_are_honoured(change):
    module = tiny("bert", **change).eval()
    with torch.no_grad():
        torch.testing.assert_close(
            encoder_of(module)(SPANS), each_alone(module), rtol=1e-5, atol=2e-5
        )


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("kind", ["bert", "distilbert"])
@pytest.mark.parametrize("where", ["attention", "hidden"])
def test_dropout_moves_the_states_as_much_as_the_models_own(kind, where, on_gpu):
    names = {"attention": ("attention_dropout", "attention_probs_dropout_prob")}
    module = tiny(kind, **dict.fromkeys(names.get(where, ("dropout", "hidden_dropout_prob")), 0.2))
    numpy.random.seed(0)
    spans = [SPANS[0], SPANS[0][:4]]
    with torch.no_grad():
        ours = encoder_of(module, on_gpu)(spans * 600).view(600, 9, -1)
        batches = (torch.tensor(ids).repeat(600, 1) for ids in spans)
        theirs = torch.cat([module(batch).last_hidden_state for batch in batches], 1)
    assert float(ours.var(0).mean()) == pytest.approx(float(theirs.var(0).mean()), rel=0.06)
    assert (ours.mean(0) - theirs.mean(0)).abs().mean() < 0.1 * theirs.std(0).mean()


@pytest.mark.parametrize("seed", range(30))
def test_attention_in_prediction_is_pytorchs(seed):
    draw = numpy.random.default_rng(seed)
    heads, depth = int(draw.integers(1, 4)), int(draw.choice([8, 24, 32, 64]))
    lengths = draw.permutation([9, *draw.choice([1, 2, 7, 8, 16, 17, 47, 48, 49, 130], seed % 5)])
    spread = 30 if seed % 3 == 0 else 1
    projected = draw.normal(size=(lengths.sum(), 3, heads, depth)).astype("float32")
    projected[:, 0] *= spread
    found = numpy.full((len(projected), heads * depth), numpy.nan, "float32")
    assert attention.fits(len(projected), depth)
    attention.attend(projected.reshape(len(projected), -1), lengths, heads, found)
    spans = torch.from_numpy(projected).double().split(lengths.tolist())
    attend = torch.nn.functional.scaled_dot_product_attention
    expected = torch.cat([attend(*span.permute(1, 2, 0, 3)).transpose(0, 1) for span in spans])
    numpy.testing.assert_allclose(found, expected.flatten(1), atol=3e-6 * spread)


@given(
    st.lists(st.integers(1, 200), min_size=1, max_size=60),
    st.sampled_from([0, encoder.CPU_PADDING]),
)
def test_groups_hold_all_spans_with_little_padding(lengths, padding):
    lengths.sort(reverse=True)
    for count, width in groups_of(lengths, padding):
        own, lengths = lengths[:count], lengths[count:]
        assert width == max(own) and count * width - sum(own) <= padding
    assert not lengths
