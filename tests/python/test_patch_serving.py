"""Inference in which the kernels read the parameters as they are."""

import copy

import downsampling_layers as layers
import pytest
import test_patch_filters
import test_patch_sequences
import torch
from blocks import FAMILIES, MetaStyleBlock, error, image, pair, timm_block
from torch import nn

pytestmark = pytest.mark.filterwarnings("error::nearlight.FallbackWarning", "ignore:Using padding='same'")
both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def kernels_of(call):
    with torch.profiler.profile(acc_events=True) as profiler:
        call()
        torch.cuda.synchronize()
    return [event.name for event in profiler.events() if event.device_type.name == "CUDA"]


def assert_serves(block, x):
    """Each sample's branch errs at most 1.5 times as much as eager's, and calls repeat bit for bit."""
    original, patched = (model.to(x.dtype) for model in pair(block.eval(), x.device))
    exact = copy.deepcopy(original).double()(x.double()) - x
    y, eager = patched(x), original(x)
    assert (y.dtype, y.stride()) == (eager.dtype, eager.stride())
    for ours, theirs, right in zip(y.double() - x, eager.double() - x, exact, strict=True):
        assert error(ours, right) <= 1.5 * error(theirs, right)
    assert torch.equal(patched(x), y)


@both_dtypes
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(gpu, family, dtype):
    assert_serves(FAMILIES[family](40), image((3, 40, 9, 5), gpu, dtype=dtype))


@pytest.mark.parametrize("grn", [False, True])
@pytest.mark.parametrize(
    ("shape", "hidden"),
    [
        ((1, 96, 56, 56), 384),
        ((1, 768, 7, 7), 3072),
        ((9, 8, 6, 7), 24),
        ((5, 520, 7, 9), 2056),
        ((2, 72, 1, 1), 8),
    ],
)
def test_narrow_wide_and_odd_sizes(gpu, shape, hidden, grn):
    block = MetaStyleBlock(shape[1], grn=grn, layer_scale=not grn, hidden=hidden)
    assert_serves(block, image(shape, gpu, dtype=torch.bfloat16))


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("grn", [False, True])
def test_a_wide_block_in_float32_on_few_tokens(gpu, set_tf32, grn, tf32):
    set_tf32(tf32)
    original, patched = pair(MetaStyleBlock(1544, grn=grn, layer_scale=not grn, hidden=520).eval(), gpu)
    x = image((3, 1544, 7, 9), gpu)
    exact = original.double()(x.double()) - x
    for ours, right in zip(patched(x).double() - x, exact, strict=True):
        assert error(ours, right) < (7e-4 if tf32 else 1e-5)
    assert sum("direct_filter" in name for name in kernels_of(lambda: patched(x))) == 1


@pytest.mark.parametrize("form", [form for form in test_patch_filters.FORMS if form != "PyTorch's RMSNorm"])
def test_every_filter_and_norm(gpu, form):
    assert_serves(test_patch_filters.FORMS[form](), image((3, 16, 9, 11), gpu, dtype=torch.bfloat16))


def test_a_sequence(gpu):
    assert_serves(test_patch_sequences.ChannelsLastBlock(), image((2, 150, 16), gpu, dtype=torch.bfloat16))


@pytest.mark.parametrize("channels", [16, 768])
def test_drop_path_drops_the_same_samples(gpu, channels):
    x, results = image((8, channels, 7, 7), gpu, dtype=torch.bfloat16), []
    for block in pair(MetaStyleBlock(channels, 0.5), gpu):
        torch.manual_seed(2)
        results.append(block.bfloat16()(x))
    assert error(*results) < 2e-2


def test_parameters_in_a_flat_buffer(gpu):
    original, patched = (model.bfloat16() for model in pair(timm_block(16), gpu))
    for parameter in patched.parameters():
        parameter.data = torch.cat([parameter.new_zeros(1), parameter.flatten()])[1:].view_as(parameter)
    x = image((2, 16, 6, 5), gpu, dtype=torch.bfloat16)
    assert error(patched(x), original(x)) < 2e-2


def served_model(device):
    model = nn.Sequential(layers.stem(), timm_block(16), layers.downsampling(), MetaStyleBlock(24, grn=False))
    models = pair(model.eval(), device)
    return [each.to(dtype=torch.bfloat16, memory_format=torch.channels_last) for each in models]


def test_no_kernel_casts_or_folds_a_weight(gpu):
    _, patched = served_model(gpu)
    x = image((1, 3, 32, 32), gpu, dtype=torch.bfloat16)
    names = kernels_of(lambda: patched(x))
    assert sum("direct_filter" in name for name in names) == 2
    assert [name for name in names if "fold" in name or "convert" in name] == []
    assert sum("copy" in name for name in names) == 1  # the image's patches


def test_a_block_without_a_bias_folds_no_weight(gpu):
    _, patched = pair(timm_block(16, conv_bias=False).eval(), gpu)
    x = image((1, 16, 8, 8), gpu, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
    patched.bfloat16()
    assert sum("direct_filter" in name for name in kernels_of(lambda: patched(x))) == 1


def test_a_cuda_graph_follows_the_weights(gpu):
    original, patched = served_model(gpu)
    x, graph = image((1, 3, 32, 32), gpu, dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    patched(x)
    with torch.cuda.graph(graph):
        y = patched(x)
    for ours, theirs in zip(patched.parameters(), original.parameters(), strict=True):
        ours.data.copy_(theirs.neg_())
        graph.replay()
        assert torch.equal(y, patched(x))
        assert error(y, original(x)) < 3e-2


@both_dtypes
@pytest.mark.parametrize("make", [layers.stem, layers.downsampling])
def test_the_stem_and_downsampling_layers(device, make, dtype):
    twins = layers.pair(make(), device)
    original, patched = (layer.to(dtype=dtype, memory_format=torch.channels_last) for layer in twins)
    x = layers.input_for(original, device, dtype=dtype)
    with layers.served_everywhere():
        y, eager = patched(x), original(x)
    assert layers.ran_kernels(patched) == [True]
    exact = original.double()(x.double())
    for ours, theirs, right in zip(y, eager, exact, strict=True):
        assert error(ours, right) <= 1.5 * error(theirs, right)
