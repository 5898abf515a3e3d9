"""PEFT's LoRA on the kernels. PEFT takes seconds to import, so all its tests are here."""

import contextlib
import copy
import functools
import pickle

import pytest
import torch
from blocks import (
    MetaStyleBlock,
    assert_as_accurate,
    assert_close,
    assert_exact,
    assert_exact_in_every_way,
    autocast,
    error,
    exact_step,
    image,
    randomise,
    step,
    timm_block,
    torchvision_block,
)
from torch import nn
from torch.nn import functional

import nearlight
from nearlight._block import lora, worth
from nearlight._block.calls import PARAMETERS
from nearlight._block.recipe import ATTRIBUTE

SHAPE = (3, 16, 6, 5)
# In float64, which the references use, our own block runs its own code.
pytestmark = pytest.mark.filterwarnings(
    "error::nearlight.FallbackWarning", "ignore:.*torch.float64:nearlight.FallbackWarning"
)
traces_peft = pytest.mark.skipif(
    torch.__version__ < "2.5", reason="this compiler cannot trace PEFT's own code"
)


def config(targets=("fc1", "fc2"), **options):
    import peft

    return peft.LoraConfig(target_modules=list(targets), **{"r": 4, "lora_alpha": 2, **options})


def with_lora(model, settings):
    """B starts at zero, which would hide most faults."""
    import peft

    return randomise(peft.get_peft_model(model, copy.deepcopy(settings)))


def twins(block, device, settings=None, *, patch_first=False):
    original, patched = (nn.Sequential(copy.deepcopy(block)) for _ in range(2))
    if patch_first:
        assert nearlight.patch(patched).patched
    original, patched = (with_lora(model, settings or config()).to(device) for model in (original, patched))
    if not patch_first:
        assert nearlight.patch(patched).patched
    return original, patched


def last_call(model):
    (call,) = nearlight.explain(model).values()
    return call.description


def check(original, patched, x, adapters):
    assert_exact(step(patched, x, fused=True), exact_step(original, x))
    assert last_call(patched).partition(", with ")[2].partition(" ")[0] == (str(adapters) if adapters else "")


def without_bias():
    block = MetaStyleBlock(16)
    block.pwconv2.bias = None
    return block


CASES = {
    "linear": (lambda: timm_block(16), {}),
    "convolutions": (lambda: timm_block(16, conv_mlp=True, use_grn=False, ls_init_value=1.0), {}),
    "torchvision": (lambda: torchvision_block(16), {"targets": ["block.3"], "use_rslora": True}),
    "biases": (without_bias, {"targets": ["pwconv1", "pwconv2"], "lora_bias": True}),
    "our own": (lambda: nearlight.nn.ConvNeXtV2Block(16), {"targets": ["pwconv2"], "bias": "all"}),
}


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_lora_before_or_after_the_patch(device, case, patch_first):
    make, options = CASES[case]
    original, patched = twins(make(), device, config(**options), patch_first=patch_first)
    x = image(SHAPE, device)
    assert_exact(step(patched, x, fused=True), exact_step(original, x))
    for layout in (torch.contiguous_format, torch.channels_last):
        x = image(SHAPE, device, memory_format=layout)
        assert patched(x).stride() == original(x).stride()


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=traces_peft)])
@pytest.mark.parametrize("case", ["convolutions", "biases"])
def test_checkpoints_and_the_compiler(device, case, compiled):
    make, options = CASES[case]
    assert_exact_in_every_way(
        *twins(make(), device, config(**options)), image(SHAPE, device), compiled=compiled
    )


def add_second(model):
    model.add_adapter("second", config(["fc2"], r=2))
    randomise(model.cpu())


# Each follows the one before, and leaves this many adapters at work.
LIFE = (
    (lambda m: m.base_model.disable_adapter_layers(), 0),
    (lambda m: m.base_model.enable_adapter_layers(), 2),
    (lambda m: m.merge_adapter(), 0),
    (lambda m: m.unmerge_adapter(), 2),
    (lambda m: m.base_model.model[0].mlp.fc1.set_scale("default", 3), 2),
    (add_second, 2),
    (lambda m: m.set_adapter("second"), 1),
    (lambda m: m.base_model.set_adapter(["default", "second"]), 3),
    (lambda m: (m.merge_adapter(), m.base_model.disable_adapter_layers()), 0),
    (lambda m: m.base_model.enable_adapter_layers(), 3),
    (lambda m: m.merge_and_unload(), 0),
)


def test_adapters_may_be_switched_scaled_merged_and_unloaded(device):
    original, patched = twins(timm_block(16), device, patch_first=True)
    x = image(SHAPE, device)
    for change, adapters in LIFE:
        for model in (original, patched):
            change(model)
            model.to(device)
        original(x)  # disabled and merged, it unmerges
        check(original, patched, x, adapters)


@traces_peft
def test_changes_after_compiling_take_effect():
    torch.compiler.reset()
    original, patched = twins(timm_block(16), "cpu")
    compiled, x = torch.compile(patched, fullgraph=True, backend="eager"), image(SHAPE, "cpu")
    for change, adapters in LIFE[:5]:
        for model in (original, patched):
            change(model)
        with torch.no_grad():
            assert error(compiled(x) - x, original(x) - x) < 2e-5
        assert last_call(patched).endswith("2 LoRA adapters" if adapters else "(accurate)")


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this compiler specialises on every float")
def test_a_scale_that_keeps_changing_is_not_compiled_again():
    torch.compiler.reset()
    models, x = twins(timm_block(16), "cpu"), image(SHAPE, "cpu")
    compiled = torch.compile(models[1], fullgraph=True, backend="aot_eager")
    for turn in range(4):
        for model in models:
            model.base_model.model[0].mlp.fc1.scaling["default"] = 0.3 + turn
        with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=turn > 1):
            assert error(compiled(x) - x, models[0](x) - x) < 2e-5


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_scale_may_be_trained(shape):
    slopes = []
    for model in twins(timm_block(16), "cpu"):
        scale = torch.full(shape, 0.7, requires_grad=True)
        model.base_model.model[0].mlp.fc1.scaling["default"] = scale
        slopes += torch.autograd.grad(model(image(SHAPE, "cpu")).square().sum(), scale)
    assert last_call(model).endswith("2 LoRA adapters")
    assert error(*slopes) < 2e-5


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_the_kernels(duplicate):
    original, patched = twins(timm_block(16), "cpu")
    check(original.base_model.model, duplicate(patched.base_model.model), image(SHAPE, "cpu"), 2)


@traces_peft
def test_export_keeps_the_operator_with_the_adapters(device):
    original, patched = (model.eval() for model in twins(timm_block(16), device))
    x = image(SHAPE, device)
    with nearlight.keep_in_export():
        program = torch.export.export(patched, (x,))
    assert "nearlight.convnext_exported" in str(program.graph)
    assert error(program.module()(x).detach() - x, original(x).detach() - x) < 2e-5


@pytest.mark.parametrize("narrow_model", [False, True])
def test_cuda_in_bfloat16(gpu, narrow_model):
    """PEFT keeps the adapters of a 16-bit model in float32."""
    original, patched = twins(timm_block(16), gpu)
    x, dtype = image((8, 16, 14, 14), gpu), None if narrow_model else torch.bfloat16
    if narrow_model:
        x = x.bfloat16()
        for name, parameter in (*original.named_parameters(), *patched.named_parameters()):
            parameter.data = parameter.data if "lora_" in name else parameter.data.bfloat16()
    references = {name: value for name, value in exact_step(original, x).items() if value is not None}
    assert_as_accurate(step(patched, x, dtype=dtype, fused=True), step(original, x, dtype=dtype), references)


def folded(weight, down, up, dropped):
    """What the kernels get for the second linear layer, under autocast."""
    parameters = [weight] * len(PARAMETERS)
    with torch.autocast("cpu", torch.bfloat16):
        lora.fold(parameters, [lora.Adapter(1, down, up, 0.5)], (0, 1), "cpu", dropped)
    return parameters[PARAMETERS.index("project_weight")]


def small_adapter(size, rows=256, columns=1024):
    """A weight, and an adapter of rank 1 whose entries are `size` times as large."""
    torch.manual_seed(0)
    down, up = nn.Linear(columns, 1, bias=False), nn.Linear(1, rows, bias=False)
    down.weight.data = torch.randn(1, columns).sign()
    up.weight.data = 2 * size * torch.randn(rows, 1).sign()
    return torch.randn(rows, columns), down, up


def test_autocast_does_not_round_the_sum_of_weights():
    weight, down, up = small_adapter(1e-3)
    weight = weight.bfloat16()
    torch.testing.assert_close(folded(weight, down, up, 0), weight.float() + 0.5 * up.weight @ down.weight)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("branch", [torch.bfloat16, torch.float16])
def test_an_adapter_below_the_weights_last_bit_outlasts_their_rounding(stored, branch):
    """The inputs are those that it responds to, forwards and backwards."""
    size = torch.finfo(branch).eps / 10
    weight, down, up = small_adapter(size, 1024)
    weight = weight.to(stored)
    total = folded(weight, down, up, lora.dropped_bits(branch, tf32=False))
    change = (total.to(branch).float() - weight.to(branch).float()).detach()
    change *= (up.weight @ down.weight).detach().sign() / size
    assert abs(change.mean() - 1) < 0.01
    for axis in (0, 1):
        assert (change.mean(axis) - 1).abs().max() < 0.5
    gradient = torch.randn_like(total)
    total.backward(gradient)
    torch.testing.assert_close(up.weight.grad, 0.5 * gradient @ down.weight.T)


@pytest.mark.parametrize("dropped", [13, 16])
def test_dithering_keeps_a_new_adapter_idle_and_a_nan_in_sight(dropped):
    weight, down, up = small_adapter(0)
    weight[0] = 0
    assert torch.equal(folded(weight, down, up, dropped), weight)
    up.weight.data[3] = torch.nan
    assert folded(weight, down, up, dropped)[3].isnan().all()


@pytest.mark.parametrize("dropped", [13, 16])
@pytest.mark.parametrize("shape", [(8, 24), (40, 520), (3, 1024)])
def test_dithering_gives_the_same_bits_on_every_device_and_layout(device, shape, dropped):
    weight = image(shape, "cpu")
    total = weight + 1e-3 * image(shape, "cpu", seed=2)
    expected = torch.ops.nearlight.dithered(total, weight, dropped)
    assert 0 < (expected - total).abs().max() < 2.0 ** (dropped - 23) * total.abs().max()
    for lay_out in (torch.clone, lambda matrix: matrix.T.contiguous().T):
        found = lora._dithered(lay_out(total.to(device)), lay_out(weight.to(device)), dropped)
        assert torch.equal(found.cpu(), expected)


@pytest.mark.parametrize(
    ("name", "total", "weight", "dropped"),
    [
        ("total", torch.zeros(8), torch.zeros(8), 16),
        ("total", torch.zeros(2, 8).half(), torch.zeros(2, 8), 16),
        ("weight", torch.zeros(2, 8), torch.zeros(1, 8), 16),
        ("dropped_bits", torch.zeros(2, 8), torch.zeros(2, 8), 0),
    ],
)
def test_dithering_names_a_bad_argument(name, total, weight, dropped):
    with pytest.raises(ValueError, match=f"dither: {name} must"):
        torch.ops.nearlight.dithered(total, weight, dropped)


@traces_peft
def test_dithered_adapters_can_be_compiled_and_exported(monkeypatch):
    """The CPU's kernels round nothing, so here they are said to."""
    monkeypatch.setattr(lora, "dropped_bits", lambda *_, **__: 16)
    torch.compiler.reset()
    original, patched = twins(timm_block(16, conv_mlp=True), "cpu")
    x = image(SHAPE, "cpu")
    eager = step(patched, x, fused=True)
    assert_close(eager, exact_step(original, x), 2e-2)
    assert_close(step(patched, x, call=torch.compile(patched, fullgraph=True, backend="aot_eager")), eager)
    with nearlight.keep_in_export():
        program = torch.export.export(patched, (x,))
    assert error(program.module()(x).detach() - x, eager["y - x"]) < 2e-5


def test_cuda_a_small_adapter_on_bfloat16_weights(gpu):
    """GELU's outputs are mostly positive, so an adapter of one sign adds up over a row."""
    block = MetaStyleBlock(256, grn=False)
    original, patched = twins(block, gpu, config(["pwconv2"], r=1, lora_alpha=1))
    for name, parameter in (*original.named_parameters(), *patched.named_parameters()):
        if "lora_" in name:
            parameter.data.fill_(1 if "lora_A" in name else 2e-5)
        else:
            parameter.data = parameter.data.bfloat16().float()

    def effect(model, x, dtype):
        with torch.no_grad(), autocast(x.device, dtype):
            y = model(x)
            with model.disable_adapter():
                return float((y - model(x)).mean())

    x = image((8, 256, 14, 14), gpu)
    exact = effect(original.double(), x.double(), None)
    assert effect(patched, x, torch.bfloat16) == pytest.approx(exact, rel=0.05)


def test_a_layer_that_is_called_twice_has_its_adapter_both_times(device):
    class Block(MetaStyleBlock):
        def forward(self, x):
            hidden = self.act(self.pwconv1(self.norm(self.dwconv(x).permute(0, 2, 3, 1))))
            return x + self.pwconv1(hidden).permute(0, 3, 1, 2)

    check(*twins(Block(16, hidden=16), device, config(["pwconv1"])), image(SHAPE, device), 1)


def hook_on(path):
    return lambda block: block.get_submodule(path).register_forward_hook(lambda _, x, y: 2 * y)


FALLBACKS = {
    "dropout in the LoRA adapter on mlp.fc1": ({"lora_dropout": 0.3}, None),
    "DoRA adapter on mlp.fc1": ({"use_dora": True}, None),
    "conv_dw, which is not one of its two linear layers": ({"targets": ["conv_dw"], "r": 16}, None),
    "hook or a replaced forward method on mlp.fc1": ({}, hook_on("mlp.fc1")),
    "hook on mlp.fc1": ({}, hook_on("mlp.fc1.base_layer")),
    "method in the LoRA adapter on mlp.fc2": ({}, hook_on("mlp.fc2.lora_B.default")),
    "layer norm replaced": ({"modules_to_save": ["norm"]}, None),
}


@pytest.mark.filterwarnings("ignore:LoRA adapter added to ConvNd")
@pytest.mark.parametrize("reason", FALLBACKS)
def test_what_is_more_than_a_sum_of_weights_falls_back(reason):
    options, change = FALLBACKS[reason]
    original, patched = twins(timm_block(16), "cpu", config(**options), patch_first=True)
    for model in (original, patched) if change else ():
        change(model.base_model.model[0])
    x = image(SHAPE, "cpu")
    with pytest.warns(nearlight.FallbackWarning, match=reason):
        assert_close(step(patched, x, fused=False), step(original, x))


def test_dropout_in_evaluation_and_merged_dora_keep_the_kernels():
    x = image(SHAPE, "cpu")
    check(*(model.eval() for model in twins(timm_block(16), "cpu", config(lora_dropout=0.3))), x, 2)
    original, patched = twins(timm_block(16), "cpu", config(use_dora=True))
    for model in (original, patched):
        model.merge_adapter()
    check(original, patched, x, 0)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=traces_peft)])
def test_a_wide_block_runs_its_own_code_while_an_adapter_is_at_work(device, set_tf32, compiled):
    set_tf32(True)
    widest = 192 if device.type == "cpu" else 1024
    for channels in (widest, widest + 8):
        torch.compiler.reset()
        _, patched = twins(MetaStyleBlock(channels, hidden=8), device, config(["pwconv2"]))
        call = torch.compile(patched, fullgraph=True, backend="eager") if compiled else patched
        warns = pytest.warns(nearlight.FallbackWarning, match="quicker that way with a LoRA adapter")
        with warns if channels > widest else contextlib.nullcontext():
            call(x := image((1, channels, 2, 2), device))
    patched.merge_adapter()
    patched(x)
    assert last_call(patched).startswith("ran the kernels")


@pytest.mark.parametrize(
    ("channels", "dtype", "trains", "runs"),
    [
        (1536, torch.bfloat16, False, False),
        (1536, torch.bfloat16, True, False),
        (1536, torch.float32, True, False),
        (1536, torch.float32, False, True),
        (1544, torch.float32, False, False),
    ],
)
def test_how_wide_is_too_wide_for_an_adapter_depends_on_the_products(set_tf32, channels, dtype, trains, runs):
    """The rule for a GPU reads only the image's sizes and dtype."""
    set_tf32(True)
    block = twins(MetaStyleBlock(channels, hidden=8), "cpu", config(["pwconv2"]))[1].base_model.model[0]
    with torch.set_grad_enabled(trains):
        x = image((1, channels, 2, 2), "cpu", dtype=dtype)
        fewest = worth._fewest_tokens_on_gpu(block, getattr(block, ATTRIBUTE), x)
    assert fewest == (0 if runs else worth.WIDE_ADAPTER)


def test_another_method_of_peft_is_skipped():
    import peft

    model = peft.get_peft_model(nn.Sequential(timm_block(16)), peft.LoHaConfig(target_modules=["fc1"]))
    assert "mlp.fc1 that is not LoRA" in str(nearlight.patch(model))


def using(expand):
    class Block(MetaStyleBlock):
        def forward(self, x):
            hidden = expand(self.pwconv1, self.norm(self.dwconv(x).permute(0, 2, 3, 1)))
            return x + self.pwconv2(self.act(hidden)).permute(0, 3, 1, 2)

    return functools.partial(Block, 16)


LOOKING = {
    "weight": using(lambda layer, x: functional.linear(x, layer.weight, layer.bias)),
    "type": using(lambda layer, x: layer(x) if isinstance(layer, nn.Linear) else 2 * layer(x)),
    "attribute": using(lambda layer, x: 2 * layer(x) if hasattr(layer, "lora_A") else layer(x)),
}


@pytest.mark.parametrize("kind", LOOKING)
def test_a_block_that_looks_into_its_layers_is_not_given_their_adapters(kind):
    original, patched = twins(LOOKING[kind](), "cpu", config(["pwconv1"]), patch_first=True)
    x = image(SHAPE, "cpu")
    with pytest.warns(nearlight.FallbackWarning, match="more with its layers than call them"):
        assert_close(step(patched, x, fused=False), step(original, x))
    assert "more with its layers than call them" in str(nearlight.patch(original))
