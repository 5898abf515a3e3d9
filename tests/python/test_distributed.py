"""Each test starts this file once for every rank. The ranks meet through a file and talk over loopback."""

import os
import subprocess
import sys
import warnings

import downsampling_layers as layers
import torch
import torch.distributed as distributed
from blocks import (
    MetaStyleBlock,
    assert_close,
    exact_step,
    image,
    is_fused,
    patched_copy,
    randomise,
    small_model,
    step,
)

import nearlight


def run_ranks(check, device, ranks, folder):
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, __file__, check.__name__, str(device), str(folder / "store"), str(ranks)]
    processes = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(ranks)]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()


def make_case(device):
    """A model, this rank's input, and the gradients averaged over all ranks' inputs."""
    model = randomise(small_model()).to(device, memory_format=torch.channels_last)
    inputs = [image((2, 16, 6, 5), device, seed=rank) for rank in range(distributed.get_world_size())]
    steps = [exact_step(model, x) for x in inputs]
    means = {name: sum(s[name] for s in steps) / len(steps) for name, _ in model.named_parameters()}
    return model, inputs[distributed.get_rank()], means


def check_ddp(device):
    original, x, expected = make_case(device)
    for as_bucket_view in (False, True):
        model = patched_copy(original)
        wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=as_bucket_view)
        for _ in range(3):  # DDP rebuilds its buckets after the first step
            step(model, x, call=wrapped, fused=True)
            assert_close({name: parameter.grad for name, parameter in model.named_parameters()}, expected)


class OtherForms(torch.nn.Module):
    """One block of each kind that is not the standard one."""

    def __init__(self):
        import peft
        from test_masked_block import patches
        from test_patch_forms import MmpretrainStyleBlock, MonaiStyleBlock
        from test_patch_sequences import AdaptiveBlock, ChannelsLastBlock, Conditioned

        super().__init__()
        self.dilated = MetaStyleBlock(16)
        self.dilated.dwconv = torch.nn.Conv2d(16, 16, 3, padding=2, dilation=2, groups=16, bias=False)
        self.dilated.norm = torch.nn.RMSNorm(16, 1e-6)
        lora = peft.LoraConfig(r=4, target_modules=["pwconv1", "pwconv2"])
        self.adapted = peft.inject_adapter_in_model(lora, MetaStyleBlock(16))
        self.frozen = MetaStyleBlock(16).requires_grad_(False)
        self.masked = nearlight.nn.ConvNeXtV2Block(16)
        self.causal = nearlight.nn.ConvNeXtBlock1d(16, causal=True)
        self.adaptive = Conditioned(AdaptiveBlock(), 1)
        self.foreign = torch.nn.Sequential(MmpretrainStyleBlock(tokens=False, grn=True), MonaiStyleBlock())
        self.over_time = ChannelsLastBlock()
        self.register_buffer("visible", patches("cpu"))

    def forward(self, x):
        x = self.masked(self.frozen(self.adapted(self.dilated(self.foreign(x)))), self.visible)
        frames = self.adaptive(self.causal(x.flatten(2)))
        return self.over_time(frames.mT).mT.unflatten(2, x.shape[2:])


def check_other_forms(device):
    original, ranks = randomise(OtherForms()).to(device), distributed.get_world_size()
    inputs = [image((3, 16, 6, 9), device, seed=rank) for rank in range(ranks)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", nearlight.FallbackWarning)  # our own blocks, in float64
        steps = [exact_step(original, x) for x in inputs]
    model = patched_copy(original)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    for _ in range(3):
        step(model, inputs[distributed.get_rank()], call=wrapped)
        assert [call.ran_kernels for call in nearlight.explain(model).values()] == [True] * 9
        found = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
        assert_close(found, {name: sum(s[name] for s in steps) / ranks for name in found})


def check_fsdp2(device):
    from torch.distributed.fsdp import fully_shard

    mesh = distributed.init_device_mesh(device.type, (distributed.get_world_size(),))
    for patch_first in (True, False):
        model, x, expected = make_case(device)
        model = model.to(memory_format=torch.contiguous_format)
        if patch_first:
            nearlight.patch(model)
        for module in (model[1], model[2], model):
            fully_shard(module, mesh=mesh)
        if not patch_first:
            assert nearlight.patch(model).patched == ["1", "2"]
        seen = []
        for block in (model[1], model[2]):
            block.register_forward_hook(lambda _, x, y, seen=seen: seen.append(is_fused(y)), prepend=True)
        for is_patched in (True, True, False):
            if not is_patched:
                assert nearlight.unpatch(model) == ["1", "2"]
            step(model, x)
            assert_close({name: p.grad.full_tensor() for name, p in model.named_parameters()}, expected)
            assert seen[-2:] == [is_patched] * 2


def check_downsampling(device):
    from torch.distributed.fsdp import fully_shard

    ranks = distributed.get_world_size()
    mesh = distributed.init_device_mesh(device.type, (ranks,))
    for shards in (False, True):
        original, model = layers.pair(torch.nn.Sequential(layers.stem(), layers.Stage()), device)
        inputs = [layers.input_for(original, device, seed=rank) for rank in range(ranks)]
        steps = [layers.exact_step(original, x) for x in inputs]
        if shards:
            call = [fully_shard(module, mesh=mesh) for module in (*model, model)][-1]
        else:
            call = torch.nn.parallel.DistributedDataParallel(model.to(memory_format=torch.channels_last))
        for _ in range(2):
            with layers.served_everywhere():
                layers.step(model, inputs[distributed.get_rank()], call=call)
            assert layers.ran_kernels(model) == [True, True]
            found = {name: p.grad.full_tensor() if shards else p.grad for name, p in model.named_parameters()}
            assert_close(found, {name: sum(s[name] for s in steps) / ranks for name in found})
            assert nearlight.patch(model).patched_downsampling == ["0", "1"]


def test_the_stem_and_downsampling_under_ddp_and_fsdp2(device, tmp_path):
    run_ranks(check_downsampling, device, 1 if device.type == "cuda" else 2, tmp_path)


def test_ddp_averages_gradients_without_a_stride_warning(device, tmp_path, capfd):
    run_ranks(check_ddp, device, 2, tmp_path)
    assert "strides" not in capfd.readouterr().err


def test_ddp_averages_the_gradients_of_every_other_form(device, tmp_path, capfd):
    run_ranks(check_other_forms, device, 2, tmp_path)
    assert "strides" not in capfd.readouterr().err


def test_fsdp2_before_or_after_patching(device, tmp_path):
    run_ranks(check_fsdp2, device, 1 if device.type == "cuda" else 2, tmp_path)


def main(check, device, store, ranks, rank):
    warnings.filterwarnings("error", message=".*strides.*")
    torch.backends.cudnn.allow_tf32 = False
    device = torch.device(device)
    back_end = "nccl" if device.type == "cuda" and ranks == "1" else "gloo"  # NCCL wants a GPU for each rank
    distributed.init_process_group(
        back_end, init_method=f"file://{store}", rank=int(rank), world_size=int(ranks)
    )
    globals()[check](device)
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
    # A device mesh keeps gloo's threads alive, and one that drops a tensor as Python shuts down aborts.
    sys.stderr.flush()
    os._exit(0)
