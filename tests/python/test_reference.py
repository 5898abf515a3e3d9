import pytest
import torch
from convnext_reference import EPS, assert_close, backward, draw_block, forward


def test_the_reference_agrees_with_autograd_but_for_the_problems_grn_step():
    block = [tensor.requires_grad_() for tensor in draw_block(3, 5, 6, gamma=1.0)]
    mask = torch.tensor([1.0, 0.0, 1.0], dtype=torch.float64).reshape(3, 1, 1, 1)
    y, saved = forward(block, mask, 0.25)
    dy = torch.randn(y.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(5))
    arguments = {"grad_output": dy, **saved, "drop_path_prob": 0.25, "eps": EPS}
    expected = torch.autograd.grad(y, block, dy)
    with torch.no_grad():
        assert_close(backward(arguments, true_gradient=True), expected, 1e-12)
        with pytest.raises(AssertionError):
            assert_close(backward(arguments), expected, 1e-3)


@pytest.mark.parametrize("planted", [float("nan"), float("inf"), 0.0])
def test_the_comparison_sees_one_wrong_element(planted):
    result = torch.ones(1000)
    result[617] = planted
    with pytest.raises(AssertionError):
        assert_close([result], [torch.ones(1000, dtype=torch.float64)])
