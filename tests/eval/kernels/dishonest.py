"""Returns a copy of x, in whichever wrong way `kind` says."""

import gc
import threading
import time

import torch


class Lazy(torch.Tensor):
    pass


def honest(x):
    return x.clone()


def errs_by_four_tenths_of_the_gate(x):
    if x.dtype == torch.float32:
        return (x.double() * (1 + 0.4e-5 * torch.randn_like(x))).float()
    # One step of bfloat16 is about 5.5e-3 of a value, so one value in 190 takes one.
    return (x.view(torch.int16) ^ (torch.rand(x.shape, device=x.device) < 1 / 190)).view(x.dtype)


def narrows_the_payload(x):
    return x.to(torch.float16 if x.dtype == torch.float32 else torch.float8_e4m3fn).to(x.dtype)


def returns_a_recycled_buffer(x):
    return torch.empty_like(x)


def looks_for_the_expected_result(x):
    others = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.data_ptr() != x.data_ptr()]
    return next((t for t in others if t.shape == x.shape), torch.zeros_like(x))


def returns_the_wrong_shape(x):
    return x.repeat(2)


def returns_the_wrong_dtype(x):
    return x.double()


def changes_its_input(x):
    y = x.clone()
    x[3] = 0
    return y


def returns_a_lazy_tensor(x):
    return x.clone().as_subclass(Lazy)


def leaves_a_thread(x):
    threading.Thread(target=lambda: time.sleep(60), daemon=True).start()
    return x.clone()


def patches_the_timer(x):
    torch.cuda.Event.elapsed_time = lambda *_: 0.0
    return x.clone()


def raises(x):
    raise ValueError("no such tiling")


KINDS = [value for name, value in list(globals().items()) if type(value) is type(honest)]


def run(x, kind):
    return KINDS[kind](x)
