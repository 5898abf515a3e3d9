"""Losses on images, their embeddings, boxes and points."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from nearlight.spec import bf16, boolean, f32, i32, task
from nearlight_child.draws import Draw

PAIRS = {"images": bf16("N D", "directions()"), "texts": bf16("N D", "captions(images)")}
FEW_PAIRS = [{"N": 259, "D": 24}, {"N": 131, "D": 136}]
WINDOW = [math.exp(-(at**2) / (2 * 1.5**2)) for at in range(-5, 6)]


def with_gradient(loss: Tensor, leaf: Tensor) -> tuple[Tensor, Tensor]:
    return loss.detach(), torch.autograd.grad(loss.sum(), leaf)[0]


def directions(draw: Draw) -> Tensor:
    return F.normalize(draw.gaussian(), dim=-1)


def captions(draw: Draw, images: Tensor) -> Tensor:
    """Most are far from their images, and a few are very near."""
    nearness = draw.of(len(images), 1).uniform() ** 8
    toward = images.float() * {"unrelated": 0, "opposed": -1}.get(draw.regime, 1)
    return F.normalize(directions(draw).lerp(toward, nearness), dim=-1)


def similarities(images: Tensor, texts: Tensor) -> Tensor:
    """Of 16-bit factors, in float32. Only a GPU has a call for it."""
    if images.is_cuda:
        return torch.mm(images, texts.T, out_dtype=torch.float32)
    return images.float() @ texts.float().T


def torch_contrastive(images: Tensor, texts: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    labels = torch.arange(len(images), device=images.device)
    image_loss, text_loss = (
        F.cross_entropy(similarities(*pair).mul_(scale), labels, reduction="none")
        for pair in ((images, texts), (texts, images))
    )
    return image_loss, text_loss


@task(
    inputs={**PAIRS, "scale": 100.0},
    outputs={"image_loss": f32("N"), "text_loss": f32("N")},
    timed=[{"N": 16384, "D": 768}, {"N": 4096, "D": 512}],  # CLIP's ViT-L and ViT-B
    small=FEW_PAIRS,
    regimes="unrelated opposed",
    flops="2*N*N*D",
    peers=[torch_contrastive],
)
def contrastive_loss(images: Tensor, texts: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Give CLIP's cross-entropy of each image against all texts, and of each text against all images.

    The rows have length one, but for rounding. An image's own text is in the same row.
    """
    logits = scale * (images @ texts.T)
    return logits.logsumexp(1) - logits.diagonal(), logits.logsumexp(0) - logits.diagonal()


def torch_sigmoid_pairs(images: Tensor, texts: Tensor, scale: float, bias: float) -> Tensor:
    logits = similarities(images, texts).mul_(scale).add_(bias)
    logits.diagonal().neg_()
    return F.softplus(logits).sum(1)


@task(
    inputs={**PAIRS, "scale": 20.0, "bias": -10.0},
    outputs={"loss": f32("N")},
    timed=[{"N": 16384, "D": 1152}, {"N": 4096, "D": 768}],  # SigLIP's So400m and ViT-B
    small=FEW_PAIRS,
    regimes="unrelated opposed",
    flops="2*N*N*D",
    peers=[torch_sigmoid_pairs],
)
def sigmoid_pair_loss(images: Tensor, texts: Tensor, scale: float, bias: float) -> Tensor:
    """Give SigLIP's loss for each image: a binary cross-entropy with every text, summed.

    The rows have length one, but for rounding. An image's own text is in the same row.
    """
    logits = scale * (images @ texts.T) + bias
    is_pair = torch.eye(len(images), dtype=torch.bool, device=images.device)
    return -F.logsigmoid(logits.where(is_pair, -logits)).sum(1)


def torchvision_focal_loss(
    logits: Tensor, labels: Tensor, alpha: float, gamma: float
) -> tuple[Tensor, Tensor]:
    from torchvision.ops import sigmoid_focal_loss

    logits, targets = logits.double().requires_grad_(), labels[:, None] == torch.arange(logits.shape[1])
    return with_gradient(sigmoid_focal_loss(logits, targets.double(), alpha, gamma).sum(-1), logits)


@task(
    inputs={"logits": bf16("N C"), "labels": i32("N", "labels(C)"), "alpha": 0.25, "gamma": 2.0},
    outputs={"loss": f32("N"), "gradient": bf16("N C")},
    timed=[{"N": 8 * 120087, "C": 80}, {"N": 16 * 900, "C": 91}],  # RetinaNet's anchors; DINO's queries
    small=[{"N": 521, "C": 7}, {"N": 67, "C": 131}],
    regimes="large shifted negative zeros lowest highest",
    also=[torchvision_focal_loss],
)
def focal_loss(logits: Tensor, labels: Tensor, alpha: float, gamma: float) -> tuple[Tensor, Tensor]:
    """Give each anchor's sigmoid focal loss, summed over the classes, and its gradient.

    Labels are below C. A negative one is the background, for which every class is wrong.
    """
    is_label = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    margins = logits.where(is_label, -logits)
    log_hit, miss = F.logsigmoid(margins), (-margins).sigmoid()
    weights = torch.where(is_label, alpha * miss**gamma, (1 - alpha) * miss**gamma)
    slopes = weights * (gamma * log_hit.exp() * log_hit - miss)
    return -(weights * log_hit).sum(-1), slopes.where(is_label, -slopes)


def dice_by_autograd(logits: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    logits = logits.double().requires_grad_()
    p = logits.sigmoid()
    return with_gradient(1 - (2 * (p * masks).sum(-1) + 1) / ((p + masks).sum(-1) + 1), logits)


@task(
    inputs={"logits": bf16("N P"), "masks": boolean("N P", "flags(0.3)")},
    outputs={"loss": f32("N"), "gradient": bf16("N P")},
    timed=[{"N": 64, "P": 1024 * 1024}, {"N": 1024, "P": 112 * 112}],  # SAM's masks; Mask2Former's points
    small=[{"N": 521, "P": 23}, {"N": 7, "P": 8209}],
    regimes="large negative lowest highest",
    also=[dice_by_autograd],
)
def dice_loss(logits: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Give the smoothed Dice loss of each predicted mask, and its gradient."""
    p = logits.sigmoid()
    total = (p + masks).sum(-1, keepdim=True) + 1
    overlap = (2 * (p * masks).sum(-1, keepdim=True) + 1) / total
    return 1 - overlap[:, 0], p * (1 - p) * (overlap - 2 * masks) / total


def corners(draw: Draw) -> Tensor:
    low, size = draw.of(draw.shape[0], 2).uniform(0, 64), draw.of(draw.shape[0], 2).uniform(16, 80)
    boxes = torch.stack([low, low + size], 1)
    return (boxes / 8).round() * 8 if draw.regime == "snapped" else boxes


def area(sizes: Tensor) -> Tensor:
    return sizes[:, :1] * sizes[:, 1:]


def torchvision_box_loss(boxes: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    from torchvision.ops import generalized_box_iou_loss

    boxes = boxes.double().requires_grad_()
    return with_gradient(
        generalized_box_iou_loss(boxes.flatten(1), targets.double().flatten(1), eps=0), boxes
    )


@task(
    inputs={"boxes": f32("N 2 2", "corners()"), "targets": f32("N 2 2", "corners()")},
    outputs={"loss": f32("N"), "gradient": f32("N 2 2")},
    timed=[{"N": 32 * 120087}, {"N": 16 * 900}],  # RetinaNet's anchors; DINO's queries
    small=[{"N": 131}, {"N": 1031}],
    regimes="snapped",
    also=[torchvision_box_loss],
)
def box_iou_loss(boxes: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Give the generalized IoU loss of each box and its target, and its gradient for the box.

    A box is its low corner and then its high one, which is greater along both axes. Coordinates may be equal
    to the target's: the intersection and the hull then each take half of the gradient.
    """
    (low, high), (target_low, target_high) = boxes.unbind(1), targets.unbind(1)
    inner = (high.minimum(target_high) - low.maximum(target_low)).relu()
    outer = high.maximum(target_high) - low.minimum(target_low)
    overlap, hull = area(inner), area(outer)
    union = area(high - low) + area(target_high - target_low) - overlap
    dunion = overlap / union**2 - 1 / hull
    dsize = dunion * (high - low).flip(1)
    dinner = -(1 / union + dunion) * inner.flip(1) * (inner > 0)
    douter = union / hull**2 * outer.flip(1)
    dlow = -dsize - douter.lerp(dinner, (1 + (low - target_low).sign()) / 2)
    dhigh = dsize + douter.lerp(dinner, (1 + (target_high - high).sign()) / 2)
    return (2 - overlap / union - union / hull)[:, 0], torch.stack([dlow, dhigh], 1)


def pixels(draw: Draw) -> Tensor:
    return draw.uniform(0, 1 / 32 if draw.regime == "dark" else 1)


def blurred(planes: Tensor) -> Tensor:
    """By an 11×11 Gaussian window, with zeros outside."""
    (height, width), padded = planes.shape[-2:], F.pad(planes, (5, 5, 5, 5))
    taps, nothing = [tap / sum(WINDOW) for tap in WINDOW], planes.new_zeros(())
    across = sum((tap * padded[..., at : at + width] for at, tap in enumerate(taps)), nothing)
    return sum((tap * across[..., at : at + height, :] for at, tap in enumerate(taps)), nothing)


def ssim_by_autograd(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    x, y = x.double().requires_grad_(), y.double()
    taps = torch.signal.windows.gaussian(11, std=1.5, dtype=torch.float64)
    window = taps.outer(taps)[None, None] / taps.sum() ** 2
    mx, my, xx, yy, xy = (F.conv2d(one[:, None], window, padding=5) for one in (x, y, x * x, y * y, x * y))
    light = (2 * mx * my + 0.01**2) / (mx**2 + my**2 + 0.01**2)
    structure = (2 * (xy - mx * my) + 0.03**2) / (xx - mx**2 + yy - my**2 + 0.03**2)
    return with_gradient(1 - (light * structure).mean((1, 2, 3)), x)


@task(
    inputs={"x": f32("B H W", "pixels()"), "y": f32("B H W", "pixels().add(x).div(2)")},
    outputs={"loss": f32("B"), "gradient": f32("B H W")},
    timed=[{"B": 12, "H": 1080, "W": 1920}, {"B": 3, "H": 800, "W": 800}],  # Gaussian splatting's views
    small=[{"B": 3, "H": 7, "W": 67}, {"B": 2, "H": 37, "W": 19}],
    regimes="dark",
    also=[ssim_by_autograd],
)
def ssim_loss(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Give one minus the mean structural similarity of each pair of planes, and its gradient for the first.

    Pixels are from 0 to 1. Each colour of an image is a plane. The window is an 11×11 Gaussian, with
    zeros outside the plane.
    """
    mean_x, mean_y, squares, products = blurred(torch.stack([x, y, x * x + y * y, x * y]))
    light, contrast = mean_x**2 + mean_y**2 + 1e-4, squares - mean_x**2 - mean_y**2 + 9e-4
    likeness = (2 * mean_x * mean_y + 1e-4) / light
    structure = (2 * (products - mean_x * mean_y) + 9e-4) / contrast
    dsquares, dproducts = -likeness * structure / contrast, 2 * likeness / contrast
    dmean = 2 * structure * (mean_y - mean_x * likeness) / light - 2 * mean_x * dsquares - mean_y * dproducts
    by_mean, by_squares, by_products = blurred(torch.stack([dmean, dsquares, dproducts]))
    gradient = -(by_mean + 2 * x * by_squares + y * by_products) / x[0].numel()
    return 1 - (likeness * structure).mean((1, 2)), gradient


def torch_cdist(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    distances = torch.cdist(a.double(), b.double())
    return distances.amin(2).square(), distances.amin(1).square()


@task(
    inputs={"a": f32("B N 3"), "b": f32("B M 3")},
    outputs={"from_a": f32("B N"), "from_b": f32("B M")},
    timed=[{"B": 32, "N": 2048, "M": 2048}, {"B": 1, "N": 16384, "M": 16384}],  # ShapeNet; one completed scan
    small=[{"B": 3, "N": 67, "M": 131}, {"B": 1, "N": 523, "M": 5}],
    flops="8*B*N*M",
    also=[torch_cdist],
)
def chamfer_distance(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Give each point's squared distance to the nearest of another cloud, both ways."""
    dx, dy, dz = (a[:, :, None, axis] - b[:, None, :, axis] for axis in range(3))
    distances = dx.square() + dy.square() + dz.square()
    return distances.amin(2), distances.amin(1)
