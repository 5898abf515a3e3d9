"""`torch.export` with Nearlight's operator kept."""

import io

import pytest
import torch
from blocks import MetaStyleBlock, assert_exact, error, exact_step, image, pair, small_model, step, timm_block

import nearlight

SHAPE = (4, 16, 6, 5)
pytestmark = pytest.mark.filterwarnings("error::nearlight.FallbackWarning")
sees_the_layers = pytest.mark.skipif(
    torch.__version__ < "2.5", reason="this export hands out proxies of them"
)


def operators(program):
    return [str(node.target) for node in program.graph.nodes if "nearlight" in str(node.target)]


@pytest.mark.parametrize("strict", [pytest.param(False, marks=sees_the_layers), True])
def test_a_saved_program_holds_the_operator_and_takes_other_batches(device, strict):
    original, patched = pair(small_model().append(timm_block(16, conv_bias=False)).eval(), device)
    batch = ({0: torch.export.Dim("batch", max=1000)},)
    with nearlight.keep_in_export():
        program = torch.export.export(patched, (image(SHAPE, device),), dynamic_shapes=batch, strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    program = torch.export.load(file)
    assert operators(program) == ["nearlight.convnext_exported.default"] * 3
    module = program.module()
    for count, layout in ((1, torch.channels_last), (7, torch.contiguous_format)):
        x = image((count, *SHAPE[1:]), device, memory_format=layout)
        assert_exact(step(module, x), exact_step(original, x))


def test_the_operator_outlasts_decompositions_and_the_request_ends(device):
    block, x = nearlight.nn.ConvNeXtV2Block(16, device=device).eval(), image(SHAPE, device)
    with nearlight.keep_in_export():
        program = torch.export.export(block, (x,)).run_decompositions()
    (node,) = program.graph.find_nodes(
        op="call_function", target=torch.ops.nearlight.convnext_exported.default
    )
    # AOTInductor would mistake a dtype for another.
    assert [argument for argument in node.args if isinstance(argument, torch.dtype)] == []
    assert error(program.module()(x).detach(), block(x).detach()) < 1e-6
    assert operators(torch.export.export(block, (x,))) == []


def test_cuda_a_model_in_bfloat16(gpu):
    # Export traces without cuDNN, so behind a convolution the blocks would see other strides.
    _, patched = pair(small_model()[1:].eval().bfloat16(), gpu)
    x = image(SHAPE, gpu, dtype=torch.bfloat16)
    with nearlight.keep_in_export():
        program = torch.export.export(patched, (x,))
    assert len(operators(program)) == 2
    with torch.no_grad():
        assert torch.equal(program.module()(x), patched(x))


def test_blocks_that_share_a_layer_keep_it():
    model, x = small_model().eval(), image(SHAPE, "cpu")
    model[2].norm = model[1].norm
    original, patched = pair(model, "cpu")
    with nearlight.keep_in_export():
        program = torch.export.export(patched, (x,))
    assert len(operators(program)) == 2
    assert error(program.module()(x).detach(), original(x).detach()) < 2e-5


@pytest.mark.skipif(torch.__version__ < "2.5", reason="this compiler fails on the guards of a hook")
def test_a_block_that_cannot_keep_it_says_why():
    _, patched = pair(MetaStyleBlock(16), "cpu")
    patched.act.register_forward_hook(lambda *_: None)
    with nearlight.keep_in_export(), pytest.warns(nearlight.FallbackWarning, match="hook on act"):
        assert operators(torch.export.export(patched, (image(SHAPE, "cpu"),))) == []
