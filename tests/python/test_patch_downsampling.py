"""Which stems and downsampling layers `patch` takes, and when they run their own code."""

import copy
import pickle
import warnings

import pytest
import torch
from blocks import MetaStyleBlock, assert_close, image
from downsampling_layers import (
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
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import nearlight

CPU = torch.device("cpu")
WIDTHS = [8, 16, 24, 32]
KINDS = pytest.mark.parametrize("make", [stem, downsampling, Stage])
pytestmark = pytest.mark.filterwarnings("error::nearlight.FallbackWarning")


@pytest.fixture
def served():
    with served_everywhere():
        yield


def timm_model():
    from timm.models.convnext import ConvNeXt

    return ConvNeXt(depths=[1] * 4, dims=WIDTHS, num_classes=4)


def torchvision_model():
    from torchvision.models.convnext import CNBlockConfig, ConvNeXt

    return ConvNeXt([CNBlockConfig(c, k, 1) for c, k in zip(WIDTHS, [*WIDTHS[1:], None], strict=True)])


def transformers_model():
    from transformers import ConvNextV2Config, ConvNextV2Model

    return ConvNextV2Model(ConvNextV2Config(hidden_sizes=WIDTHS, depths=[1, 2, 1, 1]))


def meta_style_model():
    layers = [downsampling(c, c + 8, WrittenOutNorm) for c in WIDTHS[:3]]
    return nn.Sequential(stem(8, WrittenOutNorm), MetaStyleBlock(8), *layers)


@pytest.mark.parametrize("make", [timm_model, torchvision_model, transformers_model, meta_style_model])
def test_a_whole_model(served, device, make):
    original, patched = pair(make(), device)
    x = image((2, 3, 67, 70), device)

    def run(model, x):
        return step(
            model, x, call=lambda x: y if isinstance(y := model(x), torch.Tensor) else y.pooler_output
        )

    assert_close(run(patched, x), run(copy.deepcopy(original).double(), x.double()), 2e-4)
    assert ran_kernels(patched) == [True] * 4
    assert all(call.ran_kernels for call in nearlight.explain(patched).values())
    assert list(patched.state_dict()) == list(original.state_dict())


def test_they_are_taken_unless_declined_and_counted_apart():
    model = nn.Sequential(stem(), MetaStyleBlock(16), downsampling(), downsampling(12))
    assert str(nearlight.patch(model, downsampling=False)) == "patched 1 of 1 ConvNeXt blocks"
    assert type(model[0]) is nn.Sequential
    report = nearlight.patch(model)
    assert (report.patched, report.skipped, report.patched_downsampling) == (["1"], {}, ["0", "2"])
    assert str(report).splitlines()[1:] == [
        "patched 2 of 3 stems and downsampling layers",
        "  skipped 3: it normalises 12 channels, not a multiple of 8 from 8 to 32768",
    ]
    assert list(nearlight.explain(model)) == ["1"]
    assert str(nearlight.explain(model)).splitlines()[2:4] == [
        "0 of 3 stems and downsampling layers last ran the kernels",
        "  0 is patched, and has not been called since",
    ]
    assert (
        nearlight.explain(model).downsampling["3"].description.startswith("cannot be patched: it normalises")
    )
    nearlight.patch(model, downsampling=False)
    assert type(model[0]) is nn.Sequential
    nearlight.patch(model)
    assert nearlight.unpatch(model) == ["1"]
    assert [type(layer) for layer in model] == [nn.Sequential, MetaStyleBlock, nn.Sequential, nn.Sequential]
    assert not nearlight.explain(model).downsampling
    with pytest.raises(TypeError, match="downsampling must be True or False, but is 'no'"):
        nearlight.patch(model, downsampling="no")


def test_where_nothing_is_lost_the_original_runs_without_a_warning(device):
    original, patched = pair(downsampling(), device)
    for layer in (original, patched):
        layer[0].register_forward_hook(lambda _, x, y: 2 * y)
    x = input_for(original, device)
    assert torch.equal(patched(x), original(x))
    reason = "computes in torch.float32" if x.is_cuda else "is not on a GPU"
    assert nearlight.explain(patched).downsampling[""] == (False, f"ran its own code: it {reason}")
    torch.compiler.reset()
    assert torch.equal(torch.compile(patched, fullgraph=True, backend="eager")(x), original(x))


class CastingNorm(nn.LayerNorm):
    def forward(self, x):
        tokens = x.permute(0, 2, 3, 1).float()
        y = nn.functional.layer_norm(tokens, (16,), self.weight.float(), self.bias.float(), self.eps)
        return y.to(x.dtype).permute(0, 3, 1, 2)


class RootMeanSquareNorm(WrittenOutNorm):
    def forward(self, x):
        return x * (x.pow(2).mean(1, keepdim=True) + 1e-6).rsqrt() * self.weight[:, None, None]


class Transposing(nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 1, 3, 2)).permute(0, 1, 3, 2)


class SideCall(Stage):
    def forward(self, x):
        y = super().forward(x)
        self.rest[0](y)
        return y


class Asking(Stage):
    def forward(self, x):
        y = super().forward(x)
        return self.rest[0](y) if hasattr(self.rest[0], "weight") else y


class AskingTypes(Stage):
    def forward(self, x):
        y = super().forward(x)
        return self.rest[0](y) if isinstance(self.rest[0], nn.Conv2d) else y


class Copying(Stage):
    def forward(self, x):
        return super().forward(x).contiguous()


def with_stride(layer, stride):
    layer[1].stride = stride
    return layer


SKIPPED = {
    "padding (1, 1), not 0": lambda: downsampling(padding=1),
    "groups 2, not 1": lambda: downsampling(groups=2),
    "dilation (2, 2), not 1": lambda: downsampling(dilation=2),
    "kernel size (3, 3), not 2": lambda: with_stride(downsampling(patch=3), (2, 2)),
    "stride (1, 2), not 2": lambda: with_stride(downsampling(), (1, 2)),
    "uses `group_norm`": lambda: stem(norm=lambda c: nn.GroupNorm(1, c)),
    "another norm than LayerNorm": lambda: downsampling(norm=RootMeanSquareNorm),
    "normalises over other axes": lambda: stem(norm=nn.LayerNorm),
    "(`gelu_none`) where a stem has its norm": lambda: stem().append(nn.GELU()),
    "(`gelu_none`) where a downsampling layer has its input": lambda: downsampling().insert(0, nn.GELU()),
    "chooses its own dtype": lambda: stem(norm=CastingNorm),
    "other axes than those of its pixels": lambda: Transposing(*downsampling()),
    "does more with its other layers": SideCall,
    "does more with its other": Asking,
    "does more with its": AskingTypes,
    "does more": Copying,
}


@pytest.mark.parametrize("reason", SKIPPED)
def test_other_layers_are_skipped_with_a_reason(reason):
    report = nearlight.patch(SKIPPED[reason]())
    assert not report.patched_downsampling
    assert reason in report.skipped_downsampling[""]


def test_other_architectures_are_not_mentioned():
    model = nn.Sequential(stem(norm=nn.BatchNorm2d), stem(norm=nn.Identity), stem(patch=1))
    assert str(nearlight.patch(model)) == "patched 0 of 0 ConvNeXt blocks"


CHANGES = {
    "has a hook on first.0": lambda stage: stage.first[0].register_forward_hook(lambda _, x, y: 2 * y),
    "`first.0.eps` changed": lambda stage: setattr(stage.first[0], "eps", 0.5),
    "`first.1.padding` changed": lambda stage: setattr(stage.first[1], "padding", (1, 1)),
    "its layer first.0 replaced": lambda stage: stage.first.__setitem__(0, nn.Identity()),
    "gained or lost a layer": lambda stage: stage.rest.append(nn.Tanh()),
    "former shape as first.1.bias": lambda stage: setattr(stage.first[1], "bias", None),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_changed_layer_runs_its_own_code_and_warns(served, reason):
    original, patched = pair(Stage(), CPU)
    x = input_for(original, CPU)
    CHANGES[reason](original)
    CHANGES[reason](patched)
    with pytest.warns(nearlight.FallbackWarning, match=f"A ConvNeXt layer runs its own code.*{reason}"):
        assert torch.equal(patched(x), original(x))
    assert reason in nearlight.explain(patched).downsampling[""].description


def test_a_stages_later_layers_and_its_own_hooks_are_free_to_change(served):
    original, patched = pair(Stage(), CPU)
    for stage in (original, patched):
        stage.rest[1] = nn.Sigmoid()
        for module in (stage, stage.rest[0]):
            module.register_forward_hook(lambda _, x, y: 2 * y)
    x = input_for(original, CPU)
    assert_close(step(patched, x), exact_step(original, x))
    assert ran_kernels(patched) == [True]


def test_a_lora_adapter_takes_effect(served):
    import peft

    _, patched = pair(nn.Sequential(downsampling()), CPU)
    x = input_for(patched, CPU)
    before = patched(x)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0.1"], init_lora_weights=False), patched)
    with pytest.warns(nearlight.FallbackWarning, match="it has a LoRA adapter"):
        assert not torch.allclose(patched(x), before, atol=0.01)
    assert nearlight.patch(patched).skipped_downsampling == {"0": "it has a LoRA adapter"}


def test_bad_input_raises_the_originals_error(served):
    _, patched = pair(stem(), CPU)
    for shape, message in (
        ((1, 3, 3, 8), "Kernel size can't be greater"),
        ((1, 4, 8, 8), "to have 3 channels"),
    ):
        with pytest.warns(nearlight.FallbackWarning), pytest.raises(RuntimeError, match=message):
            patched(torch.zeros(shape))


def test_a_flop_counter_sees_the_convolution(served):
    original, patched = pair(downsampling(), CPU)
    counts = []
    for layer in (original, patched):
        with warnings.catch_warnings(), FlopCounterMode(display=False) as counter:
            warnings.simplefilter("ignore", nearlight.FallbackWarning)
            step(layer, input_for(layer, CPU))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@KINDS
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_is_patched_and_has_its_own_parameters(served, make, duplicate):
    original, patched = pair(make(), CPU)
    twin, x = duplicate(patched), input_for(original, CPU)
    for parameter in patched.parameters():
        nn.init.zeros_(parameter)
    assert_close(step(twin, x), exact_step(original, x))
    assert ran_kernels(twin) == [True]
    nearlight.unpatch(twin)
    assert type(twin) is type(original)
    assert vars(twin).keys() == vars(original).keys()


def test_a_slice_of_a_patched_sequence_runs_its_own_layers(served):
    original, patched = pair(stem(norm=PermutingNorm), CPU)
    x = input_for(original, CPU)
    assert torch.equal(patched[:1](x), original[0](x))
    assert not nearlight.explain(patched[:1]).downsampling


@KINDS
def test_export_and_tracing_get_the_original(served, make):
    original, patched = pair(make(), CPU)
    x = input_for(original, CPU)
    with nearlight.keep_in_export():
        programs = [torch.export.export(patched, (x,), strict=strict).module() for strict in (False, True)]
    for program in (*programs, torch.fx.symbolic_trace(patched)):
        assert "nearlight" not in program.code
        assert torch.equal(program(x), original(x))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script.* deprecated")
def test_a_model_with_no_patched_block_can_still_be_scripted():
    model = nn.Sequential(nn.Sequential(nn.Conv2d(3, 16, 4, 4), ScriptableNorm(16)))
    x = torch.randn(2, 3, 8, 8)
    expected = model(x)
    assert nearlight.patch(model).patched_downsampling == ["0"]
    assert torch.equal(torch.jit.script(model)(x), expected)


class ScriptableNorm(nn.LayerNorm):
    def forward(self, x):
        x = nn.functional.layer_norm(x.permute(0, 2, 3, 1), self.normalized_shape, self.weight, self.bias)
        return x.permute(0, 3, 1, 2)
