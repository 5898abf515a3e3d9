"""One-dimensional blocks, as audio models have them."""

import copy
import functools
import importlib.util
import pickle
from pathlib import Path

import pytest
import torch
from blocks import (
    assert_as_accurate_as_autocast,
    assert_close,
    assert_exact,
    assert_exact_in_every_way,
    exact_step,
    pair,
    randomise,
    step,
)
from torch import nn
from torch.nn import functional

import nearlight
from nearlight.nn import ConvNeXtBlock1d


def sequence(device, frames=21, *, channels_last=False, transposed=False):
    """`transposed` stores it with its last two axes swapped."""
    shape = (3, frames, 16) if channels_last else (3, 16, frames)
    x = torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(device)
    return x.mT.contiguous().mT if transposed else x


def ran_kernels(model):
    return all(last.ran_kernels for last in nearlight.explain(model).values())


class Block(nn.Module):
    def __init__(self, dwconv=None):
        super().__init__()
        self.dwconv, self.norm = dwconv or nn.Conv1d(16, 16, 7, padding=3, groups=16), nn.LayerNorm(16)
        self.pwconv1, self.pwconv2 = nn.Linear(16, 48), nn.Linear(48, 16)

    def forward(self, x, style=None):
        tokens = self.norm(self.dwconv(x).transpose(1, 2))
        y = x + self.pwconv2(functional.gelu(self.pwconv1(tokens))).transpose(-1, -2)
        return y if style is None else y * style


class ChannelsLastBlock(Block):
    """With GRN over time, as F5-TTS has it."""

    def __init__(self):
        super().__init__(nn.Conv1d(16, 16, 7, padding=6, dilation=2, groups=16))
        self.gain, self.shift = (nn.Parameter(torch.zeros(1, 1, 48)) for _ in range(2))

    def forward(self, x):
        hidden = functional.gelu(self.pwconv1(self.norm(self.dwconv(x.transpose(1, 2)).transpose(1, 2))))
        size = torch.norm(hidden, p=2, dim=1, keepdim=True)
        share = size / (size.mean(dim=-1, keepdim=True) + 1e-6)
        return x + self.pwconv2(self.gain * (hidden * share) + self.shift + hidden)


class AdaptiveBlock(Block):
    def __init__(self, **options):
        super().__init__()
        del self.norm
        self.scale, self.shift = (nn.Embedding(4, 16, **options) for _ in range(2))
        self.gamma = nn.Parameter(torch.ones(16))

    def forward(self, x, index):
        tokens = functional.layer_norm(self.dwconv(x).transpose(1, 2), (16,))
        hidden = functional.gelu(self.pwconv1(tokens * self.scale(index) + self.shift(index)))
        return x + self.gamma.unsqueeze(-1) * self.pwconv2(hidden).transpose(1, 2)


class Conditioned(nn.Module):
    """Calls a block with an index, by position or under a keyword."""

    def __init__(self, block, index, keyword=None):
        super().__init__()
        self.block, self.keyword = block, keyword
        self.register_buffer("index", None if index is None else torch.tensor(index))

    def forward(self, x):
        return self.block(x, **{self.keyword: self.index}) if self.keyword else self.block(x, self.index)


def padded(amounts):
    """A convolution behind the padding that `amounts` works out from the sequence's length."""

    class Padded(nn.Conv1d):
        def forward(self, x):
            return super().forward(functional.pad(x, amounts(x.shape[-1])))

    return Block(Padded(16, 16, 7, groups=16))


@functools.cache
def vocos_class():
    """Importing the package would take its audio libraries, which the block does not need."""
    found = importlib.util.find_spec("vocos") or pytest.skip("vocos is not installed")
    spec = importlib.util.spec_from_file_location("vocos_modules", Path(found.origin).with_name("modules.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.ConvNeXtBlock


def from_transformers(name):
    return pytest.importorskip(f"transformers.models.{name}.modeling_{name}")


def wavtokenizer_block():
    module = from_transformers("wavtokenizer")
    config = module.WavTokenizerConfig()
    config.decoder_hidden_size, config.decoder_intermediate_size = 16, 48
    return Conditioned(module.WavTokenizerConvNeXtBlock(config), [2])


FORMS = {
    "plain": Block,
    "channels last": ChannelsLastBlock,
    "causal": lambda: padded(lambda length: (6, (length + 3) // 1 - 3 - length)),
    "AdaLayerNorm": lambda: Conditioned(AdaptiveBlock(), 1),
    "Vocos": lambda: Conditioned(vocos_class()(16, 48, 0.1), None, "cond_embedding_id"),
    "Vocos for EnCodec": lambda: Conditioned(vocos_class()(16, 48, 0.1, 4), [3], "cond_embedding_id"),
    "WavTokenizer": wavtokenizer_block,
    "Qwen3": lambda: from_transformers("qwen3_omni_moe").Qwen3OmniMoeConvNeXtBlock(16),
}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_its_twins_results(device, form, compiled):
    original, patched = pair(FORMS[form](), device)
    x = sequence(device, channels_last=form == "channels last")
    assert_exact_in_every_way(original, patched, x, compiled=compiled)


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_its_twins_strides_at_any_length(device, form):
    original, patched = pair(FORMS[form](), device)
    for frames, transposed in [(2, False), (21, False), (150, True)]:
        x = sequence(device, frames, channels_last=form == "channels last", transposed=transposed)
        assert patched(x).stride() == original(x).stride()
        assert_exact(step(patched, x), exact_step(original, x))
        assert ran_kernels(patched)


@pytest.mark.parametrize("form", FORMS)
def test_a_form_under_cuda_autocast(gpu, form):
    original, patched = pair(FORMS[form](), gpu)
    shape = (3, 500, 16) if form == "channels last" else (3, 16, 500)
    assert_as_accurate_as_autocast(original, patched, shape, gpu)


def test_one_compiled_graph_takes_every_length(device):
    original, patched = pair(FORMS["causal"](), device)
    torch.compiler.reset()
    compiled = torch.compile(patched, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for frames in (21, 40):
            x = sequence(device, frames)
            assert_exact(step(patched, x, call=compiled), exact_step(original, x))


CALLS = {
    "not one index for the whole batch": lambda: Conditioned(AdaptiveBlock(), [[0], [1], [3]]),
    "more than the image": lambda: Conditioned(Block(), 2, "style"),
}


@pytest.mark.parametrize("reason", CALLS)
def test_another_second_argument_runs_the_blocks_own_code(reason):
    original, patched = pair(CALLS[reason](), "cpu")
    with pytest.warns(nearlight.FallbackWarning, match=reason):
        assert torch.equal(patched(sequence("cpu")), original(sequence("cpu")))


def test_an_unbatched_sequence_is_left_to_the_block():
    _, patched = pair(Block(), "cpu")
    with pytest.warns(nearlight.FallbackWarning, match=r"not \[B, 16, T\]"), pytest.raises(IndexError):
        patched(sequence("cpu")[0])


@pytest.mark.parametrize("form", ["plain", "channels last"])
def test_a_result_from_no_grad_takes_a_trained_term_in_place(form):
    _, patched = pair(FORMS[form](), "cpu")
    with torch.no_grad():
        y = patched(sequence("cpu", channels_last=form == "channels last"))
    term = torch.zeros((), requires_grad=True)
    y.add_(term).sum().backward()
    assert ran_kernels(patched)
    assert term.grad == y.numel()


def causal_if_long(length):
    try:
        return (6, 0) if length > 9 else (3, 3)
    except Exception:
        return (3, 3)


SKIPPED = {
    "a branch on the length, in a try": (lambda: padded(causal_if_long), "its input's size"),
    "the length's type": (lambda: padded(lambda n: (6, 0) if isinstance(n, int) else (3, 3)), "on its type"),
    "a padding that depends on the length": (lambda: padded(lambda n: (6, n)), "its input's size"),
    "a branch on the length": (lambda: padded(lambda n: (6, 0) if n > 9 else (3, 3)), "its input's size"),
    "a remainder of the length": (lambda: padded(lambda n: (6, n % 2)), "its input's size"),
    "half the length": (lambda: padded(lambda n: (6, n // 2 * 2 - n)), "its input's size"),
    "too little padding": (lambda: padded(lambda _: (5, 0)), "changes the size"),
    "an embedding that renormalises": (lambda: AdaptiveBlock(max_norm=1.0), "embedding with max_norm"),
    "an embedding with a fixed row": (lambda: AdaptiveBlock(padding_idx=0), "embedding with padding_idx"),
}


@pytest.mark.parametrize("kind", SKIPPED)
def test_what_the_kernels_do_not_compute_is_skipped_with_its_reason(kind):
    make, reason = SKIPPED[kind]
    assert reason in nearlight.patch(make()).skipped[""]


@pytest.mark.filterwarnings("ignore::nearlight.FallbackWarning")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "kernel_size": 5, "dilation": 3, "gelu": "tanh"},
        {"kernel_size": 4, "drop_path": 0.5},
        {"channels_last": True, "grn": True, "layer_scale": None, "hidden_channels": 32},
    ],
    ids=str,
)
def test_our_blocks_options_mean_the_same_with_and_without_the_kernels(device, options):
    block = randomise(ConvNeXtBlock1d(16, **options)).to(device)
    x = sequence(device, channels_last=block.channels_last)
    hooked = copy.deepcopy(block)
    hooked.act.register_forward_hook(lambda *_: None)
    for twin in (block, pickle.loads(pickle.dumps(block))):
        assert_close(step(twin, x), step(hooked, x))
        assert ran_kernels(twin)
        assert not ran_kernels(hooked)


def test_our_block_loads_vocoss_parameters(device):
    original, block = (
        randomise(vocos_class()(16, 48, 0.1)).to(device),
        ConvNeXtBlock1d(16, hidden_channels=48),
    )
    block.to(device).load_state_dict(original.state_dict())
    assert_exact(step(block, sequence(device)), exact_step(original, sequence(device)))


def test_a_causal_block_reads_no_later_frame(device):
    block, x = randomise(ConvNeXtBlock1d(16, causal=True, dilation=2)).to(device), sequence(device)
    spoilt = x.clone()
    spoilt[:, :, 10:] = torch.nan
    assert torch.equal(block(spoilt)[:, :, :10], block(x)[:, :, :10])


@pytest.mark.parametrize(
    ("name", "value"),
    [("kernel_size", 11), ("kernel_size", 3.0), ("dilation", 0), ("layer_scale", "1"), ("grn", True)],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(ValueError, match=f"ConvNeXtBlock1d: {name} must be .*, but is {value!r}"):
        ConvNeXtBlock1d(8, causal=True, **{name: value})
