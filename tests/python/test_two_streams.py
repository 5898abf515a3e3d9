"""Calls from two threads at once, each on a stream of its own, give what they give alone."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from nearlight import linalg, movement, permute

SHAPES = [(3, 3), (14, 14), (40, 40), (70, 70), (130, 130)]
SIZE = sum(rows * columns for rows, columns in SHAPES)
PRODUCTS, QR, SVD = linalg.MatmulPlan(SHAPES, SHAPES), linalg.QrPlan(SHAPES), linalg.SvdPlan(SHAPES)


def blocks(x, n):
    return x[: len(x) // n**2 * n**2].view(-1, n, n)


def rows_of(x):
    return torch.arange(20, device=x.device) * 7 % len(blocks(x, 32))


CALLS = {
    "matmul": lambda x: [linalg.matmul(blocks(x, n), blocks(x, n)) for n in (8, 16, 64, 130)],
    "qr": lambda x: [part for n in (8, 64, 130) for part in linalg.qr(blocks(x, n))],
    "svd": lambda x: [part for n in (8, 64) for part in linalg.svd(blocks(x, n))],
    "a list": lambda x: linalg.matmul(PRODUCTS.a.split(x), PRODUCTS.b.split(x)),
    "shared plans": lambda x: [PRODUCTS(x, x), *QR(x), *SVD(x)],
    "permute": lambda x: [permute(blocks(x, 32), (2, 0, 1))],
    "copy_rows": lambda x: [movement.copy_rows(blocks(x, 32), from_rows=rows_of(x))],
    "concatenate": lambda x: [movement.concatenate([blocks(x, 32)] * 3, 1)],
    "sum_rows": lambda x: [
        movement.sum_rows(blocks(x, 32)[:, 0].float(), rows_of(x).view(5, 4), x[:20].view(5, 4).float())
    ],
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_two_threads_get_what_one_gets(device, call):
    draws = torch.randn(2, SIZE, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    inputs = [draw.to(device) for draw in draws]
    on_gpu = device.type == "cuda"
    together = threading.Barrier(2, timeout=60)

    def work(x):
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
            together.wait()
            if on_gpu:
                torch.cuda._sleep(20_000_000)  # so that both streams have a queue
            results = [call(x) for _ in range(20 if on_gpu else 2)]
            return [[part.cpu() for part in parts] for parts in results]

    alone = [[part.cpu() for part in call(x)] for x in inputs]
    with ThreadPoolExecutor(2) as pool:
        for expected, repeats in zip(alone, pool.map(work, inputs), strict=True):
            for parts in repeats:
                torch.testing.assert_close(parts, expected, rtol=1e-10, atol=1e-10)
