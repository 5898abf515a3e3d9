import copy

import pytest
import torch
from blocks import (
    FAMILIES,
    MetaStyleBlock,
    assert_as_accurate,
    assert_close,
    autocast,
    error,
    exact_step,
    image,
    pair,
    patched_copy,
    randomise,
    step,
)

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
WIDTHS = pytest.mark.parametrize(
    "shape", [(4, 40, 56, 56), (4, 192, 28, 28), (8, 512, 14, 14), (3, 1024, 7, 7), (2, 2816, 7, 7)], ids=str
)


@pytest.mark.parametrize(
    "memory_format", [torch.channels_last, torch.contiguous_format], ids=["nhwc", "nchw"]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_float32_is_within_2e_5(device, family, memory_format):
    original, patched = pair(FAMILIES[family](24), device)
    x = image((3, 24, 9, 11), device, memory_format=memory_format)
    assert_close(step(patched, x, fused=True), exact_step(original, x))
    assert patched(x).stride() == original(x).stride()


@pytest.mark.parametrize(
    "shape", [(2, 8, 20, 61), (3, 40, 14, 14), (2, 96, 28, 28), (5, 352, 7, 7), (2, 8, 70, 70)], ids=str
)
def test_float32_at_every_size(device, shape):
    original, patched = pair(MetaStyleBlock(shape[1], layer_scale=True), device)
    x = image(shape, device)
    assert_close(step(patched, x, fused=True), exact_step(original, x))


@pytest.mark.parametrize("family", ["meta_v1", "meta_v2"])
def test_inference_gives_the_output_of_training(device, family):
    _, patched = pair(FAMILIES[family](16), device)
    x = image((3, 16, 9, 11), device)
    y = patched(x)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert error(patched(x) - x, y.detach() - x) < 2e-6


@pytest.mark.parametrize("family", FAMILIES)
def test_drop_path_draws_the_same_numbers(device, family):
    original, patched = pair(FAMILIES[family](8, 0.5), device)
    x = image((12, 8, 4, 4), device)
    results, next_draw = step(patched, x, fused=True), torch.rand(4, device=device)
    assert_close(results, step(original, x))
    assert torch.equal(next_draw, torch.rand(4, device=device))
    assert 0 < results["y - x"].flatten(1).any(1).sum() < 12
    assert_close(step(patched.eval(), x, fused=True), exact_step(original.eval(), x))


@HALVES
@pytest.mark.parametrize("residual", ["float32", "half"])
@pytest.mark.parametrize("family", FAMILIES)
def test_cuda_autocast_is_as_accurate_as_eager(gpu, family, residual, dtype):
    original, patched = pair(FAMILIES[family](96), gpu)
    x = image((4, 96, 14, 14), gpu, dtype=dtype if residual == "half" else torch.float32)
    assert_as_accurate(
        step(patched, x, dtype=dtype, fused=True), step(original, x, dtype=dtype), exact_step(original, x)
    )


@WIDTHS
def test_cuda_float32_at_every_width(gpu, gpu_variant, shape):
    with gpu:
        original, patched = pair(MetaStyleBlock(shape[1]), gpu)
    x = image(shape, gpu)
    assert_close(step(patched, x, fused=True), exact_step(original, x))


@WIDTHS
def test_cuda_variants_at_every_width(gpu, gpu_variant, shape):
    with gpu:
        original, patched = pair(MetaStyleBlock(shape[1]), gpu)
    x, dtype = image(shape, gpu), torch.bfloat16
    assert_as_accurate(
        step(patched, x, dtype=dtype, fused=True), step(original, x, dtype=dtype), exact_step(original, x)
    )


@HALVES
@pytest.mark.parametrize("family", ["timm_v2_conv", "meta_v1"])
def test_cuda_model_cast_to_16_bits(gpu, family, dtype):
    original, patched = (block.to(dtype) for block in pair(FAMILIES[family](96), gpu))
    x = image((4, 96, 14, 14), gpu, dtype=dtype)
    results = step(patched, x, fused=True)
    assert_as_accurate(results, step(original, x), exact_step(original, x))
    assert {parameter.grad.dtype for parameter in patched.parameters()} == {dtype}


@pytest.mark.parametrize(
    "family", ["timm_v2", "timm_v1", "transformers_v1", "transformers_v2", "torchvision"]
)
def test_cuda_dtypes_and_dropped_samples_are_those_of_eager(gpu, family):
    dtypes = torch.float32, torch.bfloat16, torch.float16
    for parameters in dtypes[:2]:
        original, patched = (block.to(parameters) for block in pair(FAMILIES[family](16, 0.5), gpu))
        for residual in dtypes:
            x = image((16, 16, 4, 4), gpu, dtype=residual)
            outputs = []
            for block in (original, patched):
                torch.manual_seed(0)
                with torch.autocast("cuda", torch.bfloat16):
                    outputs.append(block(x).detach())
            assert outputs[1].dtype == outputs[0].dtype, (parameters, residual)
            assert error(outputs[1], outputs[0]) < 0.03, (parameters, residual)


def test_cuda_small_layer_scale_survives_float16(gpu):
    original = randomise(MetaStyleBlock(96, grn=False, layer_scale=True)).to(gpu)
    torch.nn.init.constant_(original.gamma, 1e-6)
    x = image((4, 96, 14, 14), gpu)
    results, references = (
        step(patched_copy(original), x, dtype=torch.float16, fused=True),
        exact_step(original, x),
    )
    for name in ("y - x", "dx - dy"):  # lost in the rounding of the float32 sum
        del results[name], references[name]
    assert_close(results, references, limit=5e-3)


def train_on_digits(model, device, dtype, steps=200):
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.tensor(digits.images / 8 - 1, dtype=torch.float32, device=device)[:, None]
    labels = torch.tensor(digits.target, device=device)
    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-3)
    torch.manual_seed(0)
    losses = []
    for batch in torch.randint(len(labels), (steps, 32)).to(device):
        with autocast(device, dtype):
            loss = torch.nn.functional.cross_entropy(model(images[batch]), labels[batch])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses).view(-1, 20).mean(1).cpu()


def test_training_on_digits_follows_the_loss_curve(device):
    import timm

    torch.manual_seed(0)
    sizes = {"dims": (16, 16, 24, 24), "depths": (1, 1, 1, 1), "patch_size": 1}
    model = timm.create_model("convnextv2_atto", in_chans=1, num_classes=10, drop_path_rate=0.1, **sizes).to(
        device
    )
    for dtype, tolerance in [(None, 0.02), *[(torch.bfloat16, 0.1)] * (device.type == "cuda")]:
        expected = train_on_digits(copy.deepcopy(model), device, dtype)
        curve = train_on_digits(patched_copy(model), device, dtype)
        assert curve[-1] < curve[0] / 4
        torch.testing.assert_close(curve, expected, rtol=tolerance, atol=tolerance)
