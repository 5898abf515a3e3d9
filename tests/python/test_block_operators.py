import math

import pytest
import torch
from blocks import (
    assert_close,
    image,
)

from nearlight._block import operators
from nearlight._block.calls import PARAMETERS, Settings

C, K = 8, 16
SHAPES = (C, 1, 7, 7), (C,), (C,), (C,), (K, C, 1, 1), (K,), (1, 1, 1, K), (K,), (C, K), (C,), (C, 1, 1)
registered = torch.ops.nearlight


def make_arguments(device, *, absent=(), branch_dtype=torch.float32, x=None):
    torch.manual_seed(0)
    parameters = {
        n: torch.randn(shape, device=device) / 3 for n, shape in zip(PARAMETERS, SHAPES, strict=True)
    }
    tensors = {"x": image((2, C, 3, 5), device) if x is None else x, **parameters}
    arguments = {name: tensor.requires_grad_() for name, tensor in tensors.items()}
    arguments["sample_scale"] = torch.tensor([1.5, 0.5], device=device)
    settings = {"branch_dtype": branch_dtype, "gelu": "erf", "norm_eps": 1e-6, "grn_eps": 1e-6}
    return arguments | dict.fromkeys(absent) | settings


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("name", ["convnext_forward", "convnext_inference", "convnext_backward"])
def test_opcheck(device, name, version):
    dtype = (
        torch.bfloat16
        if device.type == "cuda" and version == "v2" and "inference" not in name
        else torch.float32
    )
    if version == "v1":
        sliced = image((2, C, 3, 10), device, memory_format=torch.contiguous_format)[..., ::2]
        arguments = make_arguments(device, absent=("grn_weight", "grn_bias", "sample_scale"), x=sliced)
    else:
        arguments = make_arguments(device, absent=("layer_scale",), branch_dtype=dtype)
    values = list(arguments.values())
    if name == "convnext_backward":
        values = [value.detach() if torch.is_tensor(value) else value for value in values]
        y, *saved, global_norm = registered.convnext_forward(*values)
        values = [torch.randn_like(y), *saved, global_norm if version == "v2" else None, *values]
    outcomes = torch.library.opcheck(getattr(registered, name).default, tuple(values))
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.parametrize("precision", [(), ("accurate",)], ids=["left out", "given"])
def test_every_input_of_both_operators_has_its_gradient(device, precision):
    arguments = list(make_arguments(device).values())
    tensors, settings = arguments[:-4], Settings(*arguments[-4:])
    arguments += precision
    for wanted in (tensors[:-1], [tensors[-1]]):
        wanted[-1].requires_grad_()
        outputs = (
            operators.plain_block(tensors[0], tensors[1:-1], tensors[-1], settings),
            registered.convnext_forward(*arguments)[0],
            registered.convnext_inference(*arguments),
        )
        expected, *others = (dict(enumerate(torch.autograd.grad(y.square().sum(), wanted))) for y in outputs)
        for gradients in others:
            assert_close(gradients, expected)


@pytest.mark.parametrize("create_graph", [False, True])
def test_16_bit_parameters_are_saved_without_copies(device, create_graph):
    x, *parameters, scale = list(make_arguments(device).values())[:-4]
    settings = Settings(torch.float32, "erf", 1e-6, 1e-6)
    halves = [parameter.detach().bfloat16().requires_grad_() for parameter in parameters]
    y = operators.block(x, halves, scale, settings)
    assert [t.data_ptr() for t in y.grad_fn.saved_tensors[1:12]] == [half.data_ptr() for half in halves]
    expected = operators.block(x, [half.float() for half in halves], scale, settings)
    results = [
        torch.autograd.grad(z.square().sum(), halves, create_graph=create_graph) for z in (y, expected)
    ]
    torch.testing.assert_close(*results)
    with torch.no_grad():
        torch.testing.assert_close(operators.block(x, halves, scale, settings), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_parameters_give_the_bits_of_their_casts(device, dtype):
    torch.manual_seed(0)
    c, k = 72, 136  # a weight takes several blocks, the last in part
    shapes = [[{C: c, K: k}.get(extent, extent) for extent in shape] for shape in SHAPES]
    # Each starts at an odd element, as in a flat buffer of parameters. One stays in float32.
    given = [(torch.randn(1 + math.prod(s), device=device) / 9).to(dtype)[1:].view(s) for s in shapes]
    given[2] = given[2].float()
    x, settings = image((2, c, 3, 5), device), Settings(torch.float32, "erf", 1e-6, 1e-6)

    def results(parameters):
        y, *saved = registered.convnext_forward(x, *parameters, None, *settings)
        return y, *registered.convnext_backward(y.sin(), *saved, x, *parameters, None, *settings)

    expected = results([parameter.float() for parameter in given])
    for result, wide, model in zip(results(given), expected, (x, x, *given), strict=True):
        assert result.dtype == model.dtype
        assert torch.equal(result, wide.to(model.dtype))


@pytest.mark.skipif(not hasattr(torch._C.DispatchKeySet, "raw_repr"), reason="this PyTorch hides its keys")
def test_without_gradients_an_operator_is_dispatched_once(device, monkeypatch):
    arguments = make_arguments(device)
    expected = registered.convnext_inference(**arguments)
    monkeypatch.setattr(registered.convnext_inference.default, "redispatch", None)
    with torch.no_grad():
        assert torch.equal(registered.convnext_inference(**arguments), expected)


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        (lambda a: {"x": a["x"][0]}, ValueError, r"x must have shape \[B, C, H, W\]"),
        (
            lambda a: {"x": a["x"].double()},
            TypeError,
            "x must be float32, bfloat16 or float16, but is float64",
        ),
        (lambda a: {"norm_bias": a["expand_bias"]}, ValueError, "norm_bias must have shape"),
        (lambda a: {"project_weight": a["project_weight"].t()}, ValueError, "project_weight must have shape"),
        (lambda a: {"dwconv_bias": a["dwconv_bias"].double()}, TypeError, "dwconv_bias must be float32"),
        (lambda a: {"grn_bias": None}, ValueError, "grn_bias must be given"),
        (lambda a: {"sample_scale": a["norm_bias"]}, ValueError, "sample_scale must have shape"),
        (lambda a: {"gelu": "quick"}, ValueError, "gelu must be 'erf' or 'tanh'"),
        (lambda a: {"precision": "rough"}, ValueError, "precision must be 'accurate' or 'fast'"),
        (lambda a: {"norm": "batch"}, ValueError, "norm must be 'layer', 'rms' or 'simple'"),
        (lambda a: {"dilation_w": 0}, ValueError, "horizontal.dilation must be from 1"),
        (lambda a: {"dilation_h": 1 << 40}, ValueError, "dilation_h must be a 32-bit integer"),
        (lambda a: {"padding_top": 7}, ValueError, "vertical.padding must be from 0 to 6"),
        (lambda a: {"norm_eps": 0.0}, ValueError, "norm_eps must be positive"),
        (lambda a: {"grn_eps": -1.0}, ValueError, "grn_eps must be"),
    ],
)
def test_a_bad_argument_is_named(device, change, kind, words):
    arguments = make_arguments(device)
    registered.convnext_forward(**arguments)
    with pytest.raises(kind, match=words):
        registered.convnext_forward(**arguments | change(arguments))
