import collections
import inspect

import pytest
import torch
from convnext_reference import assert_close, assert_same_bits, backward, make_arguments

from nearlight.sol import convnextv2_backward

TENSORS = list(inspect.signature(convnextv2_backward).parameters)[:21]


def with_gaps(tensor):
    return torch.stack([tensor, torch.full_like(tensor, float("nan"))], -1)[..., 0]


def padded_rows(tensor):
    return torch.cat([tensor, torch.full_like(tensor, float("nan"))], -1)[..., : tensor.shape[-1]]


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def reversed_axes(tensor):
    order = list(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


def lazily_negated(tensor):
    return torch.complex(tensor, -tensor).conj().imag


def parameter(tensor):
    return torch.nn.Parameter(with_gaps(tensor))


@pytest.mark.parametrize(
    "disguise", [with_gaps, padded_rows, misaligned, reversed_axes, lazily_negated, parameter]
)
def test_any_view_of_the_same_values_will_do(device, disguise):
    arguments = make_arguments(3, 5, 6, device=device, gamma=1.0)
    results = convnextv2_backward(**{**arguments, **{name: disguise(arguments[name]) for name in TENSORS}})
    assert_close(results, backward(arguments))
    assert not any(result.requires_grad for result in results)


@pytest.mark.parametrize("layouts", range(8))
def test_each_image_has_its_own_layout(device, layouts):
    arguments = make_arguments(2, 9, 10, device=device, gamma=1.0)
    for bit, name in enumerate(["grad_output", "residual"]):
        if layouts >> bit & 1:
            arguments[name] = arguments[name].contiguous(memory_format=torch.channels_last)
    if layouts & 4:
        arguments["x_normalized"] = arguments["x_normalized"].contiguous()
    results = convnextv2_backward(**arguments)
    assert_close(results, backward(arguments))
    assert results.grad_x.stride() == arguments["residual"].stride()


def test_dy_may_be_broadcast(device):
    arguments = make_arguments(2, 4, 4, device=device)
    arguments["grad_output"] = torch.ones((), device=device).expand(2, 16, 4, 4)
    assert_close(convnextv2_backward(**arguments), backward(arguments))


def test_the_problems_layouts_and_unread_tensors_are_not_copied():
    arguments = make_arguments(2, 4, 4)
    for name in ("x_dwconv", "x_nhwc", "mean", "gf_mean", "norm_features", "x_ln"):
        arguments[name] = with_gaps(arguments[name])
    for name in ("x_gelu", "x_grn_scaled", "x_grn"):
        arguments[name] = padded_rows(arguments[name])
    called = collections.Counter()

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            called[function.__name__] += 1
            return function(*args, **(kwargs or {}))

    with Recorder():
        convnextv2_backward(**arguments)
    assert called["new_empty"] + called["new_empty_strided"] == 11  # the results
    assert not called.keys() & {"copy_", "clone", "contiguous"}


def test_names_positions_and_defaults_agree(device):
    arguments = make_arguments(2, 4, 4, device=device)
    expected = convnextv2_backward(*arguments.values())
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            results = convnextv2_backward(**dict(reversed(arguments.items())), precision="accurate")
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_bits(results, expected)


@pytest.mark.parametrize("name", TENSORS)
def test_a_wrong_tensor_is_named(device, name):
    arguments = make_arguments(2, 3, 3, device=device)
    right = arguments[name]
    for wrong, exception, complaint in [
        (right[None], ValueError, "must have shape"),
        (right.sum(), ValueError, "must have shape"),
        (right.double(), TypeError, "must be float32, but is float64"),
        (right.to("meta"), ValueError, "must be on"),
        (right.cpu().to_sparse(), TypeError, "must be a dense tensor"),
        (right.tolist(), TypeError, "must be a torch.Tensor, but is list"),
        (None, TypeError, "must be a torch.Tensor"),
    ]:
        with pytest.raises(exception, match=f"^convnextv2_backward: {name} {complaint}"):
            convnextv2_backward(**{**arguments, name: wrong})


@pytest.mark.parametrize(
    ("name", "wrong", "exception"),
    [
        ("drop_path_prob", 1.0, ValueError),
        ("drop_path_prob", float("nan"), ValueError),
        ("drop_path_prob", "0.1", TypeError),
        ("eps", -1e-6, ValueError),
        ("eps", None, TypeError),
        ("precision", "exact", ValueError),
        ("precision", ["accurate"], TypeError),
    ],
)
def test_a_wrong_scalar_is_named(device, name, wrong, exception):
    with pytest.raises(exception, match=f"^convnextv2_backward: {name} must"):
        convnextv2_backward(**{**make_arguments(1, 2, 2, device=device), name: wrong})


def test_channels_come_in_eights(device):
    with pytest.raises(ValueError, match="grad_output must have a positive multiple of 8 channels"):
        convnextv2_backward(**make_arguments(1, 2, 2, 12, 48, device=device))


def test_a_tensor_left_on_the_cpu_is_named(gpu):
    arguments = make_arguments(1, 2, 2, device=gpu)
    with pytest.raises(ValueError, match=f"drop_mask must be on {gpu} like grad_output, but is on cpu"):
        convnextv2_backward(**{**arguments, "drop_mask": arguments["drop_mask"].cpu()})
