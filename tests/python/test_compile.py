import re

import pytest
import torch
from blocks import (
    FAMILIES,
    SWITCHES,
    BlockWithOptions,
    MetaStyleBlock,
    assert_same_bits,
    error,
    image,
    pair,
    small_model,
    step,
)
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import nearlight

pytestmark = pytest.mark.filterwarnings("ignore::nearlight.FallbackWarning")
SHAPE = (4, 16, 6, 5)
traces_into_modules = pytest.mark.skipif(
    torch.__version__ < "2.5",
    reason="this compiler ties its code to one module, and misses changes to any module",
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Recorder:
    """A back end that runs the graphs as they are, and keeps the names of Nearlight's operators in each."""

    def __init__(self):
        self.graphs = []
        self.backend = aot_autograd(fw_compiler=self.record)

    def record(self, graph, inputs):
        targets = [str(node.target).split(".") for node in graph.graph.nodes]
        self.graphs.append([target[1] for target in targets if target[0] == "nearlight"])
        return torch._functorch.aot_autograd.make_boxed_func(graph)


def branch_dtype(device):
    return torch.bfloat16 if device.type == "cuda" else None


@pytest.mark.parametrize("family", ["timm_v2_conv", "transformers_v2", "torchvision"])
def test_one_graph_holds_the_operators(device, family):
    _, patched = pair(FAMILIES[family](16, 0.3), device)
    recorder, x, dtype = Recorder(), image(SHAPE, device), branch_dtype(device)
    compiled = torch.compile(patched, fullgraph=True, backend=recorder.backend)
    assert_same_bits(step(patched, x, dtype=dtype, call=compiled), step(patched, x, dtype=dtype, fused=True))
    patched.eval()
    with torch.no_grad():
        assert torch.equal(compiled(x), patched(x))
    assert recorder.graphs == [["convnext_forward"], ["convnext_backward"], ["convnext_inference"]]


def test_dynamic_shapes_compile_once(device):
    _, patched = pair(MetaStyleBlock(16), device)
    recorder = Recorder()
    compiled = torch.compile(patched, fullgraph=True, dynamic=True, backend=recorder.backend)
    for shape in (SHAPE, (3, 16, 9, 7)):
        x = image(shape, device)
        assert_same_bits(step(patched, x, call=compiled), step(patched, x))
    assert recorder.graphs == [["convnext_forward"], ["convnext_backward"]]


def test_checkpointing_inside_the_graph(device):
    _, patched = pair(MetaStyleBlock(16), device)
    compiled = torch.compile(
        lambda x: checkpoint(patched, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    x = image(SHAPE, device)
    assert_same_bits(step(patched, x, call=compiled), step(patched, x))


def test_changes_after_compiling_take_effect():
    device = torch.device("cpu")
    original, patched = pair(MetaStyleBlock(16), device)
    recorder, x = Recorder(), image(SHAPE, device)
    compiled = torch.compile(patched, fullgraph=True, backend=recorder.backend)

    def check(operators):
        with torch.no_grad():
            assert error(compiled(x), original(x)) < 2e-5
        assert recorder.graphs.pop() == operators

    check(["convnext_inference"])
    original.norm.eps = patched.norm.eps = 0.5
    check([])
    nearlight.patch(patched)
    check(["convnext_inference"])
    original.act = patched.act = torch.nn.ReLU()
    check([])


@traces_into_modules
@pytest.mark.parametrize("kind", SWITCHES)
def test_an_option_switched_on_after_compiling_takes_effect(kind):
    original, patched = pair(BlockWithOptions(16), "cpu")
    recorder, x = Recorder(), image(SHAPE, "cpu")
    compiled = torch.compile(patched, fullgraph=True, backend=recorder.backend)
    with torch.no_grad():
        compiled(x)
        for block in (original, patched):
            SWITCHES[kind](block)
        assert error(compiled(x), original(x)) < 2e-5
    assert recorder.graphs == [["convnext_inference"], []]


@traces_into_modules
def test_blocks_compiled_one_by_one_share_their_code():
    blocks, recorder = [nearlight.nn.ConvNeXtV2Block(16) for _ in range(3)], Recorder()
    with torch.no_grad():
        for block in blocks:
            torch.compile(block, fullgraph=True, backend=recorder.backend)(image(SHAPE, "cpu"))
    assert recorder.graphs == [["convnext_inference"]]


def test_a_block_with_an_inherited_method_runs_the_kernels():
    block, recorder = nearlight.nn.ConvNeXtV2Block(16), Recorder()
    with torch.no_grad():
        torch.compile(block, fullgraph=True, backend=recorder.backend)(image(SHAPE, "cpu"))
    assert recorder.graphs == [["convnext_inference"]]


def test_function_transforms_inside_the_graph():
    original, patched = (
        torch.func.grad(lambda x, block=block: block(x).square().sum())
        for block in pair(MetaStyleBlock(16), "cpu")
    )
    x = image(SHAPE, "cpu")
    torch.testing.assert_close(torch.compile(patched, fullgraph=True, backend="aot_eager")(x), original(x))


def test_blocks_that_fall_back_compile_too():
    device = torch.device("cpu")
    original, patched = pair(MetaStyleBlock(16), device)
    x, compiled = image(SHAPE, device), torch.compile(patched, fullgraph=True, backend="eager")
    assert_same_bits(
        step(patched, x, dtype=torch.bfloat16, call=compiled), step(original, x, dtype=torch.bfloat16)
    )


def test_inductor(device):
    _, patched = pair(small_model().to(memory_format=torch.channels_last), device)
    patched = patched[1:]
    x, dtype = image(SHAPE, device), branch_dtype(device)
    results = step(patched, x, dtype=dtype, call=torch.compile(patched, fullgraph=True))
    assert_same_bits(results, step(patched, x, dtype=dtype))
    assert all(parameter.grad.stride() == parameter.stride() for parameter in patched.parameters())


def test_inductors_code_skips_the_dispatcher_unless_it_is_watched(device, monkeypatch):
    pytest.importorskip("torch._inductor.codegen.custom_extern_kernel_codegen")
    block, x = nearlight.nn.ConvNeXtV2Block(16, device=device), image(SHAPE, device)
    mask = nearlight.nn.Mask(torch.ones(SHAPE[0], *SHAPE[2:], dtype=torch.bool, device=device))
    tokens = mask.pack(x)
    compiled = torch.compile(lambda given: block(given, mask), fullgraph=True)
    expected = step(block, tokens, call=lambda given: block(given, mask))
    assert_same_bits(step(block, tokens, call=compiled), expected)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True
    ) as profiler:
        step(block, tokens, call=compiled)
    assert {"nearlight::convnext_forward", "nearlight::convnext_backward"} <= {
        e.name for e in profiler.events()
    }
    for operator in (torch.ops.nearlight.convnext_forward, torch.ops.nearlight.convnext_backward):
        monkeypatch.setattr(operator.default, "_op", None)
    assert_same_bits(step(block, tokens, call=compiled), expected)


def test_inductor_copies_nothing_that_a_block_saves(device):
    # Between two convolutions, Inductor restrides the 4-D tensors that a graph saves.
    layers = torch.nn.Sequential(*small_model(), torch.nn.Conv2d(16, 16, 3, padding=1))
    _, patched = pair(layers.to(memory_format=torch.channels_last), device)
    compiled = torch.compile(patched, fullgraph=True, options={"force_layout_optimization": True})
    _, (forward, *_) = run_and_get_code(step, patched, image(SHAPE, device), call=compiled)
    assert "nearlight.convnext_forward" in forward
    assert not re.findall(r"fused\w*_convnext_forward\w*", forward)
