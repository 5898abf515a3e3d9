import pytest
import torch
from convnext_reference import assert_close, backward, make_arguments

from nearlight.sol import convnextv2_backward


def test_it_runs_on_the_current_stream(gpu):
    arguments = make_arguments(2, 14, 14, 128, 512, device=gpu)
    expected = backward(arguments)
    convnextv2_backward(**arguments)  # loading the kernels may wait for the device
    dy = arguments["grad_output"].clone()
    arguments["grad_output"].fill_(float("nan"))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # dy arrives late, so work on any other stream would read NaN.
        torch.cuda._sleep(100_000_000)
        arguments["grad_output"].copy_(dy)
        results = convnextv2_backward(**arguments)
    torch.cuda.synchronize()
    assert_close(results, expected)


@pytest.mark.parametrize("sliced", [False, True])
def test_a_captured_graph_follows_its_inputs(gpu, sliced):
    arguments = make_arguments(3, 14, 14, 128, 512, device=gpu)
    if sliced:
        arguments["grad_output"] = arguments["grad_output"].repeat(1, 1, 1, 2)[..., ::2]
    convnextv2_backward(**arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = convnextv2_backward(**arguments)
    for seed in (10, 20):
        fresh = make_arguments(3, 14, 14, 128, 512, device=gpu, gamma=1.0, seed=seed)
        for name, value in fresh.items():
            if torch.is_tensor(value):
                arguments[name].copy_(value)
        graph.replay()
        assert_close(results, backward(fresh))


def test_it_runs_on_the_tensors_device_and_keeps_the_current_one(gpu):
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    arguments = make_arguments(2, 5, 5, device=last)
    results = convnextv2_backward(**arguments)
    assert torch.cuda.current_device() == gpu.index
    assert_close(results, backward(arguments))
