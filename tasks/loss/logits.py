"""Losses over a vocabulary, with their gradients."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from nearlight.spec import bf16, f32, i32, task
from nearlight_child.draws import Draw

VOCABULARIES = [{"N": 1024, "V": 128256}, {"N": 256, "V": 262144}]  # Llama 3, Gemma 3
ROWS = [{"N": 259, "V": 24}, {"N": 67, "V": 1031}]


def with_gradient(loss: Tensor, *leaves: Tensor) -> tuple[Tensor, ...]:
    return loss.detach(), *torch.autograd.grad(loss.sum(), leaves)


def torch_cross_entropy(logits: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, ...]:
    logits, labels = logits.double().requires_grad_(), labels.long().where(labels >= 0, -100)
    return with_gradient(F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing), logits)


@task(
    inputs={"logits": bf16("N V"), "labels": i32("N", "labels(V)"), "smoothing": 0.1},
    outputs={"loss": f32("N"), "gradient": bf16("N V")},
    # Llama 3; GPT-2; a short example in Llama 2
    timed=[{"N": 1024, "V": 128256}, {"N": 2048, "V": 50257}, {"N": 64, "V": 32000}],
    small=[{"N": 259, "V": 24}, {"N": 67, "V": 1031}],
    regimes="small large shifted negative lowest highest",
    bytes="2*N*V * 15/16 + 2*N*V + 8*N",  # an ignored row need not be read
    also=[torch_cross_entropy],
)
def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """Give each row's smoothed cross-entropy and its gradient.

    Labels are below V. About one in 16 is negative, and its row's loss and gradient are zero.
    """
    is_label = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    target = is_label.to(logits.dtype) * (1 - smoothing) + smoothing / logits.shape[1]
    logs, counts = logits.log_softmax(-1), labels >= 0
    return -(logs * target).sum(-1) * counts, (logs.exp() - target) * counts[:, None]


def product(a: Tensor, b: Tensor) -> Tensor:
    """Of 16-bit factors, in float32. Only a GPU has a call for it."""
    return torch.mm(a, b, out_dtype=torch.float32) if a.is_cuda else a.float() @ b.float()


def on_tensor_cores(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    logs, counts = product(hidden, weight.T).log_softmax(-1), labels[:, None] >= 0
    at = labels[:, None].long().clamp(min=0)
    loss = -(logs.gather(1, at) * counts)[:, 0]
    dlogits = logs.exp_().scatter_add_(1, at, torch.full_like(logs[:, :1], -1)).bfloat16()
    return loss, product(dlogits, weight) * counts, product(dlogits.T, hidden * counts)


def torch_linear_cross_entropy(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    hidden, weight = (one.double().requires_grad_() for one in (hidden, weight))
    loss = F.cross_entropy(F.linear(hidden, weight), labels.long().where(labels >= 0, -100), reduction="none")
    return with_gradient(loss, hidden, weight)


@task(
    inputs={"hidden": bf16("N D"), "weight": bf16("V D", "weights(D)"), "labels": i32("N", "labels(V)")},
    outputs={"loss": f32("N"), "dhidden": bf16("N D", limit=5e-3), "dweight": bf16("V D", limit=5e-3)},
    timed=[{"N": 1024, "V": 128256, "D": 2048}, {"N": 4096, "V": 50304, "D": 768}],  # Llama 3.2 1B, GPT-2
    small=[{"N": 259, "V": 67, "D": 40}, {"N": 67, "V": 523, "D": 72}],
    regimes="small large zeros lowest highest",
    # An ignored row needs no products, and where the softmax is flat the gradients' two can be in 8 bits.
    flops="4*N*V*D * 15/16",
    peers=[on_tensor_cores],
    also=[torch_linear_cross_entropy],
    compiles=False,
)
def linear_cross_entropy(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Give each token's cross-entropy from its hidden state, and the gradients for that and the head.

    Labels are below V. About one in 16 is negative, and its token has no loss and adds to no gradient. The
    logits need not be kept. They need float32, but their gradient may be rounded to 16 bits.
    """
    is_label = labels[:, None] == torch.arange(len(weight), device=weight.device)
    logs = (hidden @ weight.T).log_softmax(-1)
    dlogits = logs.exp() * (labels[:, None] >= 0) - is_label.to(logs.dtype)
    return -(logs * is_label).sum(-1), dlogits @ weight, dlogits.T @ hidden


@task(
    inputs={"logits": bf16("N V"), "labels": i32("N", "labels(3*V)"), "first": "V"},
    outputs={"maximum": f32("N"), "total": f32("N"), "picked": f32("N")},
    timed=[{"N": 8192, "V": 128256 // 8}, {"N": 4096, "V": 262144 // 4}],  # shards of Llama 3 and Gemma 3
    small=[{"N": 521, "V": 24}, {"N": 67, "V": 1031}],
    regimes="small large shifted negative",
)
def sharded_cross_entropy(logits: Tensor, labels: Tensor, first: int) -> tuple[Tensor, Tensor, Tensor]:
    """Give a vocabulary shard's part of the cross-entropy: its maximum, its sum and the label's logit.

    The shard holds the V tokens from `first` on. A label may lie before or after them, or be negative; its
    row then picks zero.
    """
    is_label = labels[:, None] - first == torch.arange(logits.shape[1], device=logits.device)
    maximum = logits.amax(-1)
    return maximum, (logits - maximum[:, None]).exp().sum(-1), (logits * is_label).sum(-1)


def torch_kl_divergence(student: Tensor, teacher: Tensor) -> tuple[Tensor, ...]:
    student = student.double().requires_grad_()
    terms = F.kl_div(student.log_softmax(-1), teacher.double().softmax(-1), reduction="none")
    return with_gradient(terms.sum(-1), student)


@task(
    inputs={"student": bf16("N V"), "teacher": bf16("N V")},
    outputs={"loss": f32("N"), "gradient": bf16("N V")},
    timed=VOCABULARIES,
    small=ROWS,
    regimes="large shifted negative",  # not small: between near distributions the loss cancels
    also=[torch_kl_divergence],
)
def kl_divergence(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """Give KL(teacher ‖ student) for each row of logits, and its gradient for the student's."""
    log_p, log_q = teacher.log_softmax(-1), student.log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1), log_q.exp() - log_p.exp()


def distinct_in_rows(draw: Draw, bound: int) -> Tensor:
    """One from each of K stretches, which start anywhere and come in any order."""
    rows, count = draw.shape
    width = bound // count
    stretches = draw.of(count).distinct(count) * width
    return (draw.of(rows, 1).integers(bound) + stretches + draw.integers(width)) % bound


def best_logs(draw: Draw) -> Tensor:
    rows, count = draw.shape
    return draw.of(rows, count + 2).gaussian().log_softmax(-1)[:, :count].contiguous()


def torch_top_k_distillation(student: Tensor, tokens: Tensor, log_p: Tensor) -> tuple[Tensor, ...]:
    student = student.double().requires_grad_()
    log_q = student.log_softmax(-1).take_along_dim(tokens.long(), 1)
    return with_gradient(F.kl_div(log_q, log_p.double(), reduction="none", log_target=True).sum(-1), student)


@task(
    inputs={
        "student": bf16("N V"),
        "tokens": i32("N K", "distinct_in_rows(V)"),
        "log_p": f32("N K", "best_logs()"),
    },
    outputs={"loss": f32("N"), "gradient": bf16("N V")},
    timed=[{"N": 1024, "V": 128256, "K": 64}, {"N": 512, "V": 262144, "K": 256}],  # Llama 3, Gemma 3
    small=[{"N": 521, "V": 24, "K": 5}, {"N": 131, "V": 1031, "K": 37}],
    regimes="small large shifted negative lowest highest",
    also=[torch_top_k_distillation],
)
def top_k_distillation(student: Tensor, tokens: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
    """Give the terms of KL(teacher ‖ student) at the teacher's stored tokens, summed, and their gradient.

    A row's tokens are distinct, from 0 to V − 1, and in any order. `log_p` holds the logarithms of the
    teacher's probabilities for them, which sum to less than one.
    """
    p, log_q = log_p.exp(), student.log_softmax(-1)
    loss = (p * (log_p - log_q.gather(1, tokens.long()))).sum(-1)
    return loss, (log_q.exp() * p.sum(-1, keepdim=True)).scatter_add(1, tokens.long(), -p)


def soft_logits(draw: Draw) -> Tensor:
    """Never scaled up: the gradient of a certain row is only what is left of a cancellation."""
    return draw.gaussian(1, {"high": 100, "low": -100}.get(draw.regime, 0))


def torch_jensen_shannon(student: Tensor, teacher: Tensor, beta: float) -> tuple[Tensor, ...]:
    student = student.double().requires_grad_()
    p, q = teacher.double().softmax(-1), student.softmax(-1)
    from_p, from_q = (F.kl_div(q.lerp(p, beta).log(), one, reduction="none").sum(-1) for one in (p, q))
    return with_gradient(from_q.lerp(from_p, beta), student)


@task(
    inputs={"student": bf16("N V", "soft_logits()"), "teacher": bf16("N V", "soft_logits()"), "beta": 0.4},
    outputs={"loss": f32("N"), "gradient": bf16("N V")},
    timed=VOCABULARIES,
    small=ROWS,
    regimes="high low",
    also=[torch_jensen_shannon],
)
def jensen_shannon(student: Tensor, teacher: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Give the generalized Jensen-Shannon divergence of rows of logits, and its gradient for the student's.

    The logits have a deviation of about one, and may lie around 100 or −100.
    """
    log_p, log_q = teacher.log_softmax(-1), student.log_softmax(-1)
    log_mixture = torch.logaddexp(log_p + math.log(beta), log_q + math.log(1 - beta))
    from_p = (beta * log_p.exp() * (log_p - log_mixture)).sum(-1)
    terms = (1 - beta) * log_q.exp() * (log_q - log_mixture)
    from_q = terms.sum(-1)
    return from_p + from_q, terms - log_q.exp() * from_q[:, None]


def torch_total_variation(p: Tensor, q: Tensor) -> tuple[Tensor, ...]:
    p = p.double().requires_grad_()
    return with_gradient(F.l1_loss(p, q.double(), reduction="none").sum(-1) / 2, p)


@task(
    inputs={"p": bf16("N V", "normal().softmax(-1)"), "q": bf16("N V", "normal().softmax(-1)")},
    outputs={"loss": f32("N"), "gradient": bf16("N V")},
    timed=VOCABULARIES,
    small=ROWS,
    regimes="zeros",
    also=[torch_total_variation],
)
def total_variation(p: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    """Give half the absolute difference of two distributions, and its gradient for the first.

    The rows hold probabilities. Where two are equal, the gradient is zero.
    """
    return (p - q).abs().sum(-1) / 2, (p - q).sign() / 2
