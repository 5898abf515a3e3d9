"""The block in plain float64 PyTorch: a forward pass that makes the 23 arguments, and the 11 gradients."""

import torch
from torch.nn import functional

EPS = 1e-6


def draw_block(b, h, w, c=16, k=64, *, biases=True, gamma=0.0, seed=0):
    """x and the ten parameters, in the order of their gradients."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    bias = 0.3 if biases else 0.0
    return [
        0.1 * normal(b, c, h, w),
        normal(c, 1, 7, 7) / 7,
        0.1 * bias * normal(c),
        1 + 0.1 * normal(c),
        bias * normal(c),
        normal(k, c) * (2 / c) ** 0.5,
        bias * normal(k),
        gamma + 0.1 * normal(1, 1, 1, k),
        bias * normal(1, 1, 1, k),
        normal(c, k) * (2 / k) ** 0.5,
        bias * normal(c),
    ]


def forward(block, mask, drop_path_prob):
    """y, and what the problem saves. Like the problem's, the [B, H, W, C] tensors have NCHW strides."""
    x, wd, bd, wl, bl, w1, b1, gamma, beta, w2, b2 = block
    u = functional.conv2d(x, wd, bd, padding=3, groups=x.shape[1]).contiguous()
    tokens = u.permute(0, 2, 3, 1)
    mean = tokens.mean(-1, keepdim=True)
    var = (tokens - mean).square().mean(-1, keepdim=True)
    normalized = (tokens - mean) / (var + EPS).sqrt()
    affine = normalized * wl + bl
    z = (affine @ w1.T + b1).contiguous()
    a = functional.gelu(z, approximate="tanh")
    g = a.square().sum((1, 2), keepdim=True).sqrt()
    g_mean = g.mean(-1, keepdim=True)
    n = g / (g_mean + EPS)
    responded = gamma * (a * n) + beta + a
    y = x + (responded @ w2.T + b2).permute(0, 3, 1, 2) * mask / (1 - drop_path_prob)
    return y, {
        "residual": x,
        "x_dwconv": u,
        "x_nhwc": tokens,
        "mean": mean,
        "var": var,
        "x_normalized": normalized,
        "x_ln": affine,
        "x_expanded": z,
        "x_gelu": a,
        "global_features": g,
        "gf_mean": g_mean,
        "norm_features": n,
        "x_grn_scaled": a * n,
        "x_grn": responded,
        "dwconv_weight": wd,
        "layernorm_weight": wl,
        "pwconv1_weight": w1,
        "grn_weight": gamma,
        "pwconv2_weight": w2,
        "drop_mask": mask,
    }


def make_arguments(b, h, w, c=16, k=64, *, device="cpu", drop_path_prob=0.1, dy_scale=1.0, seed=0, **draw):
    """The 23 arguments by name, in float32. Every third sample from the second on is dropped."""
    block = [tensor.to(device) for tensor in draw_block(b, h, w, c, k, seed=seed, **draw)]
    mask = ((torch.arange(b) % 3 != 1) | (drop_path_prob == 0)).double().reshape(b, 1, 1, 1).to(device)
    _, saved = forward(block, mask, drop_path_prob)
    dy = dy_scale * torch.randn(b, c, h, w, generator=torch.Generator().manual_seed(seed + 1))
    tensors = {"grad_output": dy.to(device), **{name: tensor.float() for name, tensor in saved.items()}}
    return {**tensors, "drop_path_prob": drop_path_prob, "eps": EPS}


def backward(arguments, *, true_gradient=False):
    """The chain rule, layer by layer, from every saved tensor; by default with the problem's GRN step."""
    given = {name: value.double() if torch.is_tensor(value) else value for name, value in arguments.items()}
    dy, eps, p = given["grad_output"], given["eps"], given["drop_path_prob"]
    tokens = (0, 1, 2)
    branch = (dy * given["drop_mask"] / (1 - p) if p > 0 else dy).permute(0, 2, 3, 1)
    d_responded = branch @ given["pwconv2_weight"]

    a, g, m = given["x_gelu"], given["global_features"], given["gf_mean"] + eps
    d_scaled = d_responded * given["grn_weight"]
    d_n = (d_scaled * a).sum((1, 2), keepdim=True)
    t = d_n * g / m**2
    q = (d_n / m - t.mean(-1, keepdim=True)) / g if true_gradient else (d_n / m - t / g.shape[-1]) / (g + eps)
    d_a = d_responded + d_scaled * given["norm_features"] + a * q
    d_z = torch.ops.aten.gelu_backward(d_a, given["x_expanded"], approximate="tanh")

    d_affine = d_z @ given["pwconv1_weight"]
    normalized = given["x_normalized"]
    e = d_affine * given["layernorm_weight"]
    centred = e - e.mean(-1, keepdim=True) - normalized * (e * normalized).mean(-1, keepdim=True)
    d_u = (centred / (given["var"] + eps).sqrt()).permute(0, 3, 1, 2).contiguous()

    x, wd = given["residual"].contiguous(), given["dwconv_weight"].contiguous()
    convolution = {"padding": 3, "groups": x.shape[1]}
    return [
        dy + torch.nn.grad.conv2d_input(x.shape, wd, d_u, **convolution),
        torch.nn.grad.conv2d_weight(x, wd.shape, d_u, **convolution),
        d_u.sum((0, 2, 3)),
        (d_affine * normalized).sum(tokens),
        d_affine.sum(tokens),
        torch.einsum("bhwk,bhwc->kc", d_z, given["x_ln"]),
        d_z.sum(tokens),
        (d_responded * given["x_grn_scaled"]).sum(tokens, keepdim=True),
        d_responded.sum(tokens, keepdim=True),
        torch.einsum("bhwc,bhwk->ck", branch, given["x_grn"]),
        branch.sum(tokens),
    ]


def assert_close(results, expected, limit=1e-5):
    """Every result is within `limit` in relative L2; NaN fails."""
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert result.shape == wanted.shape, f"result {index}"
        error, size = (result.double() - wanted).norm().item(), wanted.norm().item()
        assert error <= limit * size, f"result {index} is off by {error:.3g} in {size:.3g}"


def assert_same_bits(results, expected):
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert torch.equal(result, wanted), f"result {index}"
