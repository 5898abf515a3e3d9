from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from convnext_reference import assert_close, assert_same_bits, backward, make_arguments

from nearlight.sol import convnextv2_backward


def check(arguments):
    results = convnextv2_backward(*arguments.values())
    assert {(r.dtype, r.device) for r in results} == {(torch.float32, arguments["grad_output"].device)}
    assert_close(results, backward(arguments))


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    "shape",
    [
        (1, 14, 14, 128, 512),
        (4, 28, 28, 128, 512),
        (3, 13, 17, 128, 512),
        (5, 1, 1, 8, 8),
        (2, 3, 5, 40, 160),
        (1, 449, 7, 24, 48),
        (2, 5, 131, 16, 72),
        (2, 7, 7, 328, 776),
        (700, 3, 3, 8, 24),
    ],
    ids=str,
)
def test_matches_float64_with_biases_and_gamma_near_one(device, shape):
    check(make_arguments(*shape, device=device, gamma=1.0))


def test_matches_float64_without_biases(device):
    check(make_arguments(2, 14, 14, 128, 512, device=device, biases=False))


def test_long_sums_keep_their_digits(device):
    check(make_arguments(32, 56, 56, 8, 32, device=device, gamma=1.0))


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_scale_of_dy_does_not_matter(device, scale):
    check(make_arguments(2, 14, 14, 128, 512, device=device, gamma=1.0, dy_scale=scale))


def test_the_mask_is_not_read_without_drop_path(device):
    arguments = make_arguments(3, 4, 4, device=device, drop_path_prob=0)
    arguments["drop_mask"].fill_(float("nan"))
    check(arguments)


def test_dropped_samples_pass_dy_through(device):
    arguments = make_arguments(2, 4, 4, device=device)
    arguments["drop_mask"].zero_()
    grad_x, *rest = convnextv2_backward(**arguments)
    assert torch.equal(grad_x, arguments["grad_output"])
    assert not any(gradient.any() for gradient in rest)


def test_an_empty_batch_gives_zeros(device):
    results = convnextv2_backward(**make_arguments(0, 4, 4, device=device))
    assert results.grad_x.shape == (0, 16, 4, 4)
    assert results.grad_pwconv1_weight.shape == (64, 16)
    assert not any(gradient.any() for gradient in results)


def test_an_infinite_dy_shows_in_the_gradients(device):
    arguments = make_arguments(1, 4, 4, device=device)
    arguments["grad_output"][0, 3, 2, 1] = float("inf")
    assert not any(gradient.isfinite().all() for gradient in convnextv2_backward(**arguments))


def test_only_the_documented_parts_are_read_and_nothing_is_written(device):
    arguments = make_arguments(2, 5, 5, device=device, gamma=1.0)
    expected = convnextv2_backward(**arguments)
    for name in ("x_dwconv", "x_nhwc", "mean", "gf_mean", "norm_features"):
        arguments[name] = torch.full_like(arguments[name], 1e30)
    for name in ("x_ln", "x_gelu", "x_grn_scaled", "x_grn"):
        first = arguments[name][0, 0, 0].clone()
        arguments[name].fill_(1e30)[0, 0, 0] = first
    tensors = list(arguments.values())[:21]
    before = [tensor.clone() for tensor in tensors]
    assert_same_bits(convnextv2_backward(**arguments), expected)
    assert_same_bits(tensors, before)


def test_calls_from_several_threads_give_the_same_bits(device):
    arguments = make_arguments(3, 14, 14, 32, 128, device=device)
    expected = convnextv2_backward(**arguments)
    with ThreadPoolExecutor(3) as pool:
        for results in pool.map(lambda _: convnextv2_backward(**arguments), range(12)):
            assert_same_bits(results, expected)


@pytest.mark.parametrize("threads", [1, 3, 16, 70])
@pytest.mark.parametrize("shape", [(1, 1, 1, 8, 8), (7, 9, 11, 40, 264), (37, 20, 20, 8, 16)], ids=str)
def test_any_number_of_cpu_threads(set_threads, shape, threads):
    arguments = make_arguments(*shape, gamma=1.0)
    expected = backward(arguments)
    set_threads(threads)
    results = [convnextv2_backward(**arguments) for _ in range(2)]
    set_threads(1)
    assert_close(results[0], expected)
    assert_same_bits(*results)


@pytest.mark.parametrize(("batch", "precision"), [(4, "accurate"), (32, "accurate"), (32, "fast")])
def test_cuda_calls_on_a_cold_cache_repeat_bit_for_bit(gpu, batch, precision):
    """Loads that miss hold up others, and so open races that a warm cache hides."""
    arguments = make_arguments(batch, 28, 28, 128, 512, device=gpu).values()
    flush = torch.empty(2 * torch.cuda.get_device_properties(gpu).L2_cache_size, dtype=torch.int8, device=gpu)

    def call():
        flush.zero_()
        return torch.cat(
            [result.flatten() for result in convnextv2_backward(*arguments, precision=precision)]
        )

    first = call()
    assert sum((call() != first).any() for _ in range(10_000)) == 0
