"""The warning when a patched block runs its own code, and `nearlight.explain`."""

import contextlib
import copy
import pickle
import warnings

import pytest
import torch
from blocks import MetaStyleBlock, error, image, is_fused, pair, small_model, timm_block
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.overrides import BaseTorchFunctionMode
from torch.utils._python_dispatch import BaseTorchDispatchMode
from torch.utils.checkpoint import checkpoint

import nearlight
from nearlight._block import worth

SHAPE = (2, 16, 5, 5)
pytestmark = pytest.mark.filterwarnings("error::nearlight.FallbackWarning")


@contextlib.contextmanager
def fallbacks():
    """The warnings' texts, once it has ended."""
    texts = []
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        yield texts
    texts += [str(each.message) for each in said if each.category is nearlight.FallbackWarning]


def ran_kernels(model):
    return [call.ran_kernels for call in nearlight.explain(model).values()]


def test_every_block_has_its_line(device):
    model = nn.Sequential(*(MetaStyleBlock(16) for _ in range(3)), timm_block(16, kernel_size=11)).to(device)
    nearlight.patch(model)
    model.append(MetaStyleBlock(16))
    model[1].act.register_forward_hook(lambda *_: None)
    with fallbacks():
        model[:2](image(SHAPE, device))
    assert str(nearlight.explain(model)).splitlines() == [
        "1 of 5 ConvNeXt blocks last ran the kernels",
        "  0 ran the kernels in float32 (accurate)",
        "  1 ran its own code: it has a hook on act",
        "  2 is patched, and has not been called since",
        "  3 cannot be patched: it has a convolution with kernel size (11, 11), more than 9",
        "  4 is not patched",
    ]
    with pytest.raises(TypeError, match=r"explain: model must be a torch\.nn\.Module, but is dict"):
        nearlight.explain({})


def test_cuda_autocast_is_named(gpu):
    _, patched = pair(MetaStyleBlock(16), gpu)
    with torch.autocast("cuda", torch.bfloat16):
        patched(image(SHAPE, gpu))
    assert nearlight.explain(patched) == {"": (True, "ran the kernels in bfloat16")}


def under(context):
    def call(block, x):
        with context(block):
            block(x)

    return call


def after(change):
    return lambda block, x: (change(block), block(x))


class Image(torch.Tensor):
    pass


REASONS = {
    "has a hook on norm": under(lambda b: b.norm.register_forward_hook(lambda *_: None)),
    "for all modules": under(lambda _: nn.modules.module.register_module_forward_hook(lambda *_: None)),
    "TorchFunctionMode": under(lambda _: BaseTorchFunctionMode()),
    "TorchDispatchMode": under(lambda _: BaseTorchDispatchMode()),
    "forward-mode": under(lambda _: torch.autograd.forward_ad.dual_level()),
    "torch.bfloat16 on the CPU": under(lambda _: torch.autocast("cpu", torch.bfloat16)),
    "torch.func": lambda b, x: torch.func.vmap(b)(x[None]),
    "its layer act replaced": after(lambda b: setattr(b, "act", nn.ReLU())),
    "`norm.eps` changed": after(lambda b: setattr(b.norm, "eps", 0.5)),
    "gained or lost a layer": after(lambda b: setattr(b, "head", nn.ReLU())),
    "grn.gamma in torch.bfloat16": after(lambda b: b.grn.bfloat16()),
    "keywords": lambda b, x: b(x=x),
    "torch.float64": lambda b, x: b.double()(x.double()),
    "meta device": lambda b, x: b.to("meta")(x.to("meta")),
    "Image, not a plain tensor": lambda b, x: b(x.as_subclass(Image)),
}


@pytest.mark.parametrize("reason", REASONS)
def test_a_fallback_warns_once_with_its_reason(reason):
    _, patched = pair(MetaStyleBlock(16), "cpu")
    x = image(SHAPE, "cpu")
    patched(x)
    with fallbacks() as said:
        for _ in range(2):
            REASONS[reason](patched, x)
    assert len(said) == 1
    assert reason in said[0]
    assert ran_kernels(patched) == [False]
    assert reason in nearlight.explain(patched)[""].description


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_very_wide_block_runs_its_own_code_on_few_tokens(device, compiled):
    if compiled and torch.__version__ < "2.8":
        pytest.skip("needs PyTorch 2.8")
    original, patched = pair(MetaStyleBlock(1536, hidden=64), device)
    torch.compiler.reset()
    call = torch.compile(patched, fullgraph=True, backend="eager") if compiled else patched
    x = image((1, 1536, 7, 73), device)
    with pytest.warns(nearlight.FallbackWarning, match="few tokens"):
        assert torch.equal(call(x), original(x))
    assert ran_kernels(patched) == [False]
    call(image((2, 1536, 16, 16), device))
    assert ran_kernels(patched) == [True]


@pytest.mark.parametrize(
    ("channels", "tokens", "way", "runs"),
    [
        (1536, 1, "tf32", True),
        (1544, 1543, "tf32", False),
        (1544, 1544, "tf32", True),
        (1544, 1, "autocast", True),
        (1544, 3087, "bfloat16", False),
        (1544, 3088, "bfloat16", True),
        (1544, 1, "bfloat16 inference", True),
        (1544, 2, "bfloat16 inference in NCHW", False),
        (1544, 1, "tf32 inference", True),
        (1544, 1, "float32 inference", True),
        (1544, 2, "float32 inference in NCHW", False),
    ],
)
def test_how_few_tokens_are_too_few_depends_on_the_products(gpu, set_tf32, channels, tokens, way, runs):
    set_tf32("tf32" in way)
    dtype = torch.bfloat16 if "bfloat16" in way else torch.float32
    _, patched = pair(MetaStyleBlock(channels, hidden=64).to(dtype), gpu)
    autocast = torch.autocast("cuda", enabled=way == "autocast")
    with fallbacks() as said, autocast, torch.set_grad_enabled("inference" not in way):
        x = image((1, channels, 1, tokens), gpu, dtype=dtype)
        patched(x.contiguous() if "NCHW" in way else x)
    assert ran_kernels(patched) == [runs]
    assert len(said) == (not runs)


@pytest.mark.parametrize(("channels", "runs"), [(1024, True), (1032, False)])
def test_a_very_wide_block_without_grn_leaves_the_cpu_to_pytorch(channels, runs):
    _, patched = pair(MetaStyleBlock(channels, hidden=8, grn=False), "cpu")
    with fallbacks() as said:
        patched(image((2, channels, 16, 16), "cpu"))
    assert ran_kernels(patched) == [runs]
    assert ["as quick that way on the CPU" in warning for warning in said] == [True] * (not runs)


def test_a_dynamic_size_is_not_split_at_too_few_tokens():
    _, patched = pair(MetaStyleBlock(1032, hidden=8), "cpu")
    x = image((2, 1032, 3, 3), "cpu")
    torch._dynamo.mark_dynamic(x, 0, min=2, max=256)
    torch.compiler.reset()
    assert is_fused(torch.compile(patched, fullgraph=True, backend="eager")(x))


@pytest.mark.parametrize("is_too_few_at_first", [False, True])
def test_a_checkpoint_keeps_its_choice_when_the_fewest_tokens_change(monkeypatch, is_too_few_at_first):
    original, patched = pair(MetaStyleBlock(1032, hidden=8), "cpu")
    x = image((2, 1032, 3, 3), "cpu").requires_grad_()
    # As PyTorch's TF32 settings do on a GPU, which a checkpoint does not restore.
    monkeypatch.setattr(worth, "_FEW_EXACT_TOKENS", 512 * is_too_few_at_first)
    with fallbacks():
        y = checkpoint(patched, x, use_reentrant=False)
        monkeypatch.setattr(worth, "_FEW_EXACT_TOKENS", 512 * (not is_too_few_at_first))
        (found,) = torch.autograd.grad(y.square().sum(), x)
    assert ran_kernels(patched) == [not is_too_few_at_first]
    assert error(found, torch.autograd.grad(original(x).square().sum(), x)[0]) < 2e-5


def test_a_model_warns_once_for_each_reason_and_tells_only_its_last_call():
    _, patched = pair(small_model(), "cpu")
    x = image(SHAPE, "cpu")
    with fallbacks() as said:
        for _ in range(2):
            for reason in ("TorchFunctionMode", "forward-mode"):
                REASONS[reason](patched, x)
                assert ran_kernels(patched) == [False, False]
                patched(x)
                assert ran_kernels(patched) == [True, True]
    assert len(said) == 2


def test_as_an_error_the_warning_stops_every_call():
    _, patched = pair(MetaStyleBlock(16), "cpu")
    for _ in range(2):
        with pytest.raises(nearlight.FallbackWarning, match="keywords"):
            patched(x=image(SHAPE, "cpu"))


def test_our_own_block_tells_why_it_lost_the_kernels():
    block = nearlight.nn.ConvNeXtV2Block(16)
    block.act = nn.ReLU()
    assert nearlight.explain(block)[""].description.startswith("will run its own code: it uses `relu`")
    with pytest.warns(nearlight.FallbackWarning, match="uses `relu`"):
        block(image(SHAPE, "cpu"))


def test_tracers_and_unpatched_blocks_are_silent():
    _, patched = pair(MetaStyleBlock(16), "cpu")
    x = image(SHAPE, "cpu")
    patched(x)
    torch.fx.symbolic_trace(patched)
    torch.export.export(patched, (x,))
    assert ran_kernels(patched) == [True]
    forward = patched.forward
    nearlight.unpatch(patched)
    assert not is_fused(forward(x))
    assert nearlight.explain(patched)[""].description == "is not patched"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_last_call(duplicate):
    _, patched = pair(MetaStyleBlock(16), "cpu")
    saved = pickle.dumps(patched)
    patched(image(SHAPE, "cpu"))
    assert pickle.dumps(patched).count(b"nearlight") == saved.count(b"nearlight")
    assert (ran_kernels(duplicate(patched)), ran_kernels(patched)) == ([False], [True])


def test_a_copy_made_under_a_hook_gets_the_kernels_back():
    _, patched = pair(MetaStyleBlock(16), "cpu")
    with patched.act.register_forward_hook(lambda *_: None):
        twin = copy.deepcopy(patched)
    with pytest.warns(nearlight.FallbackWarning, match="hook on act"):
        twin(image(SHAPE, "cpu"))
    twin.act._forward_hooks.clear()
    assert is_fused(twin(image(SHAPE, "cpu")))


@pytest.mark.skipif(torch.__version__ < "2.8", reason="this compiler's calls are not noted")
@pytest.mark.parametrize("checkpointed", [False, True])
def test_each_compiled_call_is_told_without_a_break_or_a_recompile(checkpointed):
    """The blocks share their compiled code, so the second one is never traced."""
    torch.compiler.reset()
    model = nn.Sequential(*(pair(MetaStyleBlock(16), "cpu")[1] for _ in range(2)))
    counter, x = CompileCounterWithBackend("aot_eager"), image(SHAPE, "cpu")

    @torch.compile(fullgraph=True, backend=counter)
    def call(block, x):
        return checkpoint(block, x, use_reentrant=False) if checkpointed else block(x)

    with fallbacks() as said, torch.no_grad():
        for _ in range(2):
            for block in model:
                call(block, x)
            assert ran_kernels(model) == [True, True]
            with torch.autocast("cpu", torch.bfloat16):
                for block in model:
                    call(block, x)
            assert str(nearlight.explain(model)).count("torch.bfloat16 on the CPU") == 2
    assert (counter.frame_count, len(said)) == (2, 1)
