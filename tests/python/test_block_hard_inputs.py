import copy

import pytest
import torch
from blocks import (
    FAMILIES,
    MetaStyleBlock,
    assert_close,
    assert_same_bits,
    error,
    exact_step,
    image,
    is_fused,
    pair,
    patched_copy,
    randomise,
    step,
)

VERSIONS = pytest.mark.parametrize("family", ["meta_v1", "meta_v2"])


def branch_dtypes(device):
    return [None, torch.bfloat16, torch.float16] if device.type == "cuda" else [None]


def limit(dtype):
    return {None: 2e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}[dtype]


def test_cuda_float16_statistics_do_not_overflow(gpu):
    original = randomise(MetaStyleBlock(96)).to(gpu)
    torch.nn.init.constant_(original.pwconv1.bias, 8)
    x = image((2, 96, 96, 96), gpu, dtype=torch.float16)
    results = step(patched_copy(original), x, dtype=torch.float16, fused=True)
    assert_close(results, exact_step(original, x), limit=2e-2)


@pytest.mark.parametrize("dead", [slice(3, 4), slice(None)], ids=["one", "all"])
def test_hidden_channels_that_are_zero_everywhere(device, dead):
    original = randomise(MetaStyleBlock(16)).to(device)
    with torch.no_grad():
        original.pwconv1.weight[dead] = original.pwconv1.bias[dead] = 0
    x = image((2, 16, 6, 5), device)
    for dtype in branch_dtypes(device):
        assert_close(
            step(patched_copy(original), x, dtype=dtype, fused=True), exact_step(original, x), limit(dtype)
        )


@VERSIONS
@pytest.mark.parametrize(
    "shape",
    [(3, 16, 1, 1), (1, 16, 1, 1), (2, 16, 3, 5), (2, 16, 449, 7), (1, 16, 1, 300), (0, 16, 5, 5)],
    ids=str,
)
def test_odd_images(device, family, shape):
    original, patched = pair(FAMILIES[family](16), device)
    for memory_format in (torch.channels_last, torch.contiguous_format):
        x = image(shape, device, memory_format=memory_format)
        references = exact_step(original, x)
        for dtype in branch_dtypes(device):
            assert_close(step(patched, x, dtype=dtype, fused=True), references, limit(dtype))


@VERSIONS
def test_every_sample_dropped(device, family):
    _, patched = pair(FAMILIES[family](16, 1.0), device)
    for dtype in branch_dtypes(device):
        for name, result in step(patched, image((3, 16, 5, 5), device), dtype=dtype, fused=True).items():
            assert not result.any(), name


# A step copies x, dy and y once each where the library cannot take their strides or address.
INPUTS = {
    "nhwc": (0, lambda x: x),
    "nchw": (0, lambda x: x.contiguous()),
    "sliced channels": (2, lambda x: torch.cat([x, x], 1)[:, 8:24]),
    "every other column": (2, lambda x: torch.cat([x, x], 3).contiguous()[..., ::2]),
    "transposed": (3, lambda x: x.transpose(2, 3)),
    "broadcast": (2, lambda x: x[:1].expand_as(x)),
    "misaligned": (2, lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_any_strides_of_x_and_dy(device, kind):
    original, patched = pair(MetaStyleBlock(16), device)
    copies, arrange = INPUTS[kind]
    x, dy = (arrange(image((3, 16, 6, 6), device, seed=seed)) for seed in (1, 2))
    assert_close(step(patched, x, dy, fused=True), exact_step(original, x, dy))
    assert_close(step(patched, x.contiguous(), dy, fused=True), exact_step(original, x, dy))
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        torch.autograd.grad(patched(x), list(patched.parameters()), dy)
    copied = [event.input_shapes[0] for event in profile.function_events if event.name == "aten::copy_"]
    assert copied.count(list(x.shape)) == copies


def test_the_gradient_of_a_sum(device):
    original, patched = pair(MetaStyleBlock(16), device)
    x = image((2, 16, 5, 7), device)
    patched(x).sum().backward()
    references = exact_step(original, x, torch.ones_like(x))
    assert_close(
        {n: p.grad for n, p in patched.named_parameters()},
        {n: references[n] for n, _ in patched.named_parameters()},
    )


@pytest.mark.whole_gpu
@VERSIONS
def test_cuda_over_two_billion_hidden_elements(gpu, family):
    """A dy that is zero but for the last rows makes a crop of the image a cheap reference."""
    if torch.cuda.mem_get_info(gpu)[0] < 32 << 30:
        pytest.skip("needs 32 GiB of free GPU memory")
    side, rows, margin = 2368, 16, 6
    original = randomise(FAMILIES[family](96)).to(gpu)
    if family == "meta_v2":
        torch.nn.init.zeros_(original.grn.gamma)  # or the crop would not know g
    patched = patched_copy(original)
    x = torch.randn(1, side, side, 96, device=gpu, dtype=torch.bfloat16).permute(0, 3, 1, 2).requires_grad_()
    dy = torch.zeros_like(x)
    dy[:, :, margin - rows :].normal_()
    with torch.autocast("cuda", torch.bfloat16):
        y = patched(x)
    assert is_fused(y)
    y.backward(dy.to(y.dtype))
    references = exact_step(original, x.detach()[:, :, -rows:], dy[:, :, -rows:])
    for name, whole, base in (("y - x", y.detach(), x.detach()), ("dx - dy", x.grad, dy)):
        last_row = whole[:, :, -1].double() - base[:, :, -1].double()
        assert error(last_row, references[name][:, :, -1]) < 3e-2, name
    assert not x.grad[:, :, :-rows].any()
    for name, parameter in patched.named_parameters():
        # The crop's n, which dγ depends on, is close to the image's but not the same.
        assert error(parameter.grad, references[name]) < (0.2 if name == "grn.gamma" else 3e-2), name
    del x, y, dy, whole, base
    torch.cuda.empty_cache()


@VERSIONS
def test_deterministic_mode_gives_the_same_bits(device, family):
    _, patched = pair(FAMILIES[family](40), device)
    x = image((5, 40, 28, 28) if device.type == "cuda" else (3, 40, 9, 9), device)
    torch.use_deterministic_algorithms(True)  # which also fills fresh memory with NaN
    try:
        for dtype in branch_dtypes(device):
            first = step(patched, x, dtype=dtype, fused=True)
            for _ in range(20):
                assert_same_bits(step(patched, x, dtype=dtype), first)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("family", ["timm_v2_conv", "meta_v2", "torchvision"])
def test_a_gradient_has_the_strides_of_its_parameter(device, family):
    _, patched = pair(FAMILIES[family](16).to(memory_format=torch.channels_last), device)
    parameters = list(patched.parameters())
    gradients = torch.autograd.grad(patched(image((2, 16, 5, 5), device)).sum(), parameters)
    assert [gradient.stride() for gradient in gradients] == [parameter.stride() for parameter in parameters]


def test_parameters_with_any_strides_and_start(device):
    original, patched = pair(MetaStyleBlock(16, layer_scale=True), device)
    for parameter in patched.parameters():  # as in a flat buffer of all parameters
        parameter.data = torch.cat([parameter.new_zeros(1), parameter.flatten()])[1:].view_as(parameter)
    x = image((2, 16, 5, 5), device)
    for dtype in branch_dtypes(device):
        assert_close(step(patched, x, dtype=dtype, fused=True), exact_step(original, x), limit(dtype))
    patched.pwconv1.weight.data = patched.pwconv1.weight.data.t().contiguous().t()
    assert_close(step(patched, x, fused=True), exact_step(original, x))


@VERSIONS
@pytest.mark.parametrize("value", [float("inf"), float("nan")])
def test_a_loss_scaler_sees_what_is_not_finite(device, family, value):
    original, patched = pair(FAMILIES[family](16), device)
    x, dy = image((2, 16, 6, 6), device), image((2, 16, 6, 6), device, seed=2)
    dy[1, 3, 2, 4] = value
    for dtype in branch_dtypes(device):
        results = step(patched, x, dy, dtype=dtype, fused=True)
        for name, reference in step(copy.deepcopy(original), x, dy, dtype=dtype).items():
            assert results[name].isfinite().all() == reference.isfinite().all(), name
        assert not patched(dy).isfinite().all()
