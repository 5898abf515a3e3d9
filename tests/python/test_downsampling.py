"""What a patched stem or downsampling layer computes."""

import functools
import itertools

import pytest
import torch
from blocks import assert_close, assert_same_bits, error, image
from downsampling_layers import (
    CopyingNorm,
    PermutingNorm,
    Stage,
    WrittenOutNorm,
    downsampling,
    exact_step,
    input_for,
    pair,
    ran_kernels,
    served_everywhere,
    stem,
    step,
)
from torch.utils import checkpoint

from nearlight._downsampling.calls import Parameters, Settings

BOTH = pytest.mark.parametrize("make", [stem, downsampling])
FORMATS = (torch.channels_last, torch.contiguous_format)
WITHOUT_BIAS = functools.partial(PermutingNorm, bias=False)
LAYERS = {
    "stem": stem,
    "stem, written out": lambda: stem(40, WrittenOutNorm),
    "stem, grey, no biases": lambda: stem(8, WITHOUT_BIAS, inputs=1, patch=3, bias=False),
    "downsampling": downsampling,
    "downsampling, written out": lambda: downsampling(40, 5, WrittenOutNorm),
    "downsampling by 3, no norm bias": lambda: downsampling(8, 8, WITHOUT_BIAS, patch=3),
    "downsampling, no convolution bias": lambda: downsampling(bias=False),
    "stage": Stage,
}


@pytest.fixture(autouse=True)
def _served_everywhere():
    with served_everywhere():
        yield


@pytest.mark.parametrize("name", LAYERS)
def test_it_computes_the_original(device, name):
    original, patched = pair(LAYERS[name](), device)
    for size, form in itertools.product([(8, 12), (11, 5)], FORMATS):
        x = input_for(original, device, size, memory_format=form)
        results = step(patched, x)
        assert ran_kernels(patched) == [True]
        assert_close(results, exact_step(original, x))
        assert_same_bits(step(patched, x), results)
        with torch.no_grad():
            assert torch.equal(patched(x), results["y"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", ["autocast", "autocast of 16 bits", "16-bit weights"])
@pytest.mark.parametrize(
    "make", [lambda: stem(96), lambda: downsampling(96, 64)], ids=["stem", "downsampling"]
)
def test_rows_and_samples_err_at_most_twice_as_much_as_pytorchs(device, make, case, dtype):
    original, patched = pair(make(), device)
    x = input_for(original, device, (16, 17), 4) + 3 * isinstance(original[0], PermutingNorm)
    x = x if case == "autocast" else x.to(dtype)
    if case == "16-bit weights":
        original, patched = original.to(dtype), patched.to(dtype)
    smallest = -20 if dtype == torch.bfloat16 else -4
    scales = 2 ** torch.tensor([0.0, smallest, 3, -2], device=device).view(4, 1, 1, 1)
    options = {"dtype": None if case == "16-bit weights" else dtype, "scales": scales}
    ours, theirs = step(patched, x, **options), step(original, x, **options)
    assert ran_kernels(patched) == [True]
    for name, exact in exact_step(original, x, scales=scales).items():
        assert ours[name].dtype == theirs[name].dtype, name
        rows = [result if exact.dim() > 1 else [result] for result in (ours[name], theirs[name], exact)]
        for index, (our, their, right) in enumerate(zip(*rows, strict=True)):
            assert error(our, right) <= max(2 * error(their, right), 1e-6), (name, index)


@pytest.mark.parametrize("name", LAYERS)
def test_every_form_in_16_bits(device, name):
    original, patched = pair(LAYERS[name](), device)
    x = input_for(original, device, (31, 28))
    assert_close(step(patched, x, dtype=torch.float16), exact_step(original, x), 3e-3)
    assert ran_kernels(patched) == [True]


@BOTH
@pytest.mark.parametrize("norm", [PermutingNorm, CopyingNorm, WrittenOutNorm])
def test_the_output_has_the_originals_dtype_and_strides(device, make, norm):
    original, patched = pair(make(norm=norm), device)
    for weights, form, size, batch in itertools.product(FORMATS, FORMATS, [(8, 12), (4, 8), (5, 4)], [1, 2]):
        original, patched = original.to(memory_format=weights), patched.to(memory_format=weights)
        x = input_for(original, device, size, batch, memory_format=form)
        for dtype, given in (
            (None, x),
            (torch.bfloat16, x),
            (torch.bfloat16, x.bfloat16()),
            (None, x[..., 1:]),
        ):
            if given.shape[3] < 4:
                continue
            with torch.autocast(device.type, dtype, enabled=dtype is not None):
                ours, theirs = patched(given), original(given)
            assert ran_kernels(patched) == [True]
            assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
        for parameter, gradient in zip(
            patched.parameters(), torch.autograd.grad(patched(x).sum(), [*patched.parameters()]), strict=True
        ):
            assert gradient.stride() == parameter.stride()


@BOTH
def test_it_saves_one_16_bit_image_and_the_stem_its_input_too(device, make):
    _, patched = pair(make(64), device)
    x, saved = input_for(patched, device, (8, 8)).requires_grad_(), []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        torch.autocast(device.type, torch.bfloat16),
    ):
        y = patched(x)
    pixels = (y if make is stem else x)[:, 0].numel()
    expected = 2 * x.numel() + (2 * y.numel() + 8 * pixels if make is stem else 4 * pixels)
    assert sum(t.nbytes for t in saved if not isinstance(t, torch.nn.Parameter)) == expected


@BOTH
def test_any_part_may_be_frozen_and_the_output_changed_in_place(device, make):
    original, patched = pair(make(), device)
    x = input_for(original, device)
    for wanted in range(5):
        gradients = []
        for layer in (patched, original):
            tensors = [x.clone(), *layer.requires_grad_(False).parameters()]
            tensors[wanted].requires_grad_()
            gradients += torch.autograd.grad(layer(tensors[0]).mul_(2).sin().sum(), tensors[wanted])
        assert error(*gradients) < 2e-5


@BOTH
def test_an_empty_batch_gives_zero_gradients(device, make):
    original, patched = pair(make(), device)
    x = input_for(original, device, batch=0)
    assert_close(step(patched, x), step(original, x), 0)
    assert ran_kernels(patched) == [True]


@BOTH
@pytest.mark.parametrize("order", [2, 3])
def test_gradients_can_be_differentiated(device, make, order):
    def penalties(layer, x):
        tensors = [x.requires_grad_(), *layer.parameters()]
        loss = layer(x).sin().sum()
        for _ in range(order - 1):
            loss = sum(g.sin().sum() for g in torch.autograd.grad(loss / 16, tensors, create_graph=True))
        return dict(enumerate(torch.autograd.grad(loss, tensors)))

    original, patched = pair(make(norm=WrittenOutNorm), device)
    x = input_for(original, device, (5, 9))
    assert_close(penalties(patched, x.clone()), penalties(original.double(), x.double()), 1e-4)


@BOTH
def test_a_gradient_of_zeros_that_has_no_memory(device, make):
    _, patched = pair(make(), device)
    for size in [(4, 4) if make is stem else (2, 2), (9, 14)]:  # one patch is dense in either layout
        x = input_for(patched, device, size).requires_grad_()
        gradients = torch.autograd.grad(patched(x).sgn().sum(), [x, *patched.parameters()])
        assert not any(gradient.any() for gradient in gradients)


@BOTH
def test_batched_gradients(device, make):
    original, patched = pair(make(), device)
    x = input_for(original, device).requires_grad_()
    dy = torch.stack([image(original(x).shape, device, seed=seed) for seed in (1, 2)])
    ours, theirs = (torch.autograd.grad(m(x), x, dy, is_grads_batched=True)[0] for m in (patched, original))
    assert error(ours, theirs) < 2e-5


@pytest.mark.parametrize("make", [stem, downsampling, Stage])
def test_checkpoints(device, make):
    original, patched = pair(make(), device)
    x = input_for(original, device)
    ways = [{"use_reentrant": False}, {"use_reentrant": True}]
    selections = [], [torch.ops.nearlight.downsampling_forward.default]
    for kept in selections if torch.__version__ >= "2.5" else ():
        contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, kept)
        ways.append({"use_reentrant": False, "context_fn": contexts})
    for way in ways:
        results = step(patched, x, call=functools.partial(checkpoint.checkpoint, patched, **way))
        assert ran_kernels(patched) == [True]
        assert_close(results, exact_step(original, x))


@pytest.mark.parametrize("make", [stem, Stage])
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_it_is_one_operator(device, make, dynamic):
    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    _, patched = pair(make(), device)
    graphs = []
    compiled = torch.compile(patched, fullgraph=True, dynamic=dynamic, backend=backend)
    for size, is_known in [((9, 14), False), ((13, 10), True)][: 1 + dynamic]:
        x = input_for(patched, device, size, batch=5)
        with torch._dynamo.config.patch(error_on_recompile=is_known):
            results = step(patched, x, dtype=torch.bfloat16, call=compiled)
        assert_same_bits(results, step(patched, x, dtype=torch.bfloat16))
    assert graphs[-1].count("nearlight.downsampling_forward(") == 1


def test_inductor_with_dynamic_sizes(device):
    torch.compiler.reset()
    _, patched = pair(
        torch.nn.Sequential(stem(), downsampling()).to(memory_format=torch.channels_last), device
    )
    compiled, x = (
        torch.compile(patched, fullgraph=True, dynamic=True),
        input_for(patched, device, (17, 26), 5),
    )
    assert_same_bits(
        step(patched, x, dtype=torch.bfloat16, call=compiled), step(patched, x, dtype=torch.bfloat16)
    )


@BOTH
def test_the_fake_kernels_agree_with_the_real_ones(device, make):
    layer = make().to(device)
    convolution, norm = layer if make is stem else layer[::-1]
    parameters = convolution.weight, convolution.bias, norm.weight, norm.bias
    x = input_for(layer, device).requires_grad_()
    for layout in ("chw,,cw,c", "chw,hw,w,"):
        settings = Settings(make is stem, torch.bfloat16, torch.bfloat16, 1e-6, layout)
        tests = ("test_schema", "test_faketensor", "test_autograd_registration")
        forward, backward = (
            torch.ops.nearlight.downsampling_forward,
            torch.ops.nearlight.downsampling_backward,
        )
        torch.library.opcheck(forward, (x, *parameters, *settings), test_utils=tests)
    y, *saved = (t.detach() if t.numel() else None for t in forward(x, *parameters, *settings))
    for wanted in (False, True):
        arguments = y, *saved, *(p.detach() for p in parameters), 9, 14, x.dtype, wanted, wanted
        torch.library.opcheck(backward, arguments, test_utils=tests[:2])


@pytest.mark.parametrize(("at", "name"), list(enumerate(Parameters._fields)))
def test_the_operator_refuses_a_parameter_of_another_shape(device, at, name):
    layer = downsampling().to(device)
    norm, convolution = layer
    parameters = [convolution.weight, convolution.bias, norm.weight, norm.bias]
    parameters[at] = parameters[at][..., 1:]
    settings = Settings(False, torch.bfloat16, torch.bfloat16, 1e-6, "chw,,cw,c")
    with pytest.raises(ValueError, match=f"forward: {name} must have shape"):
        torch.ops.nearlight.downsampling_forward(input_for(layer, device), *parameters, *settings)
