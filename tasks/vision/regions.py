"""Masks and boxes. A box is x₁, y₁, x₂, y₂."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nearlight.spec import boolean, f16, f32, i32, task
from nearlight_child.draws import Draw

FAR = 2**30  # more than any squared distance
SLICES = [{"B": 128, "H": 512, "W": 512}, {"B": 1, "H": 1024, "W": 1024}]  # a CT scan; one of SAM's masks
MASKS = [{"B": 3, "H": 37, "W": 67}, {"B": 2, "H": 1, "W": 263}, {"B": 2, "H": 131, "W": 5}]


def blobs(draw: Draw) -> Tensor:
    """Smooth regions with ragged edges. At least one pixel of each mask is clear."""
    batch, height, width = draw.shape
    if draw.regime:
        masks = draw.flags({"dense": 0.98, "speckled": 0.42}.get(draw.regime, 0))  # 0.42 winds the most
    else:
        coarse = draw.of(batch, 1, height // 24 + 3, width // 24 + 3).gaussian()
        masks = F.interpolate(coarse, (height, width), mode="bilinear")[:, 0] > draw.gaussian(0.05)
    return (
        masks.flatten(1).scatter(1, draw.of(batch, 1).usual().integers(height * width), False).view_as(masks)
    )


def spread_along_rows(costs: Tensor) -> Tensor:
    places = torch.arange(costs.shape[2], dtype=torch.int32, device=costs.device)
    gaps = (places[:, None] - places).square()
    return torch.cat([(some[:, :, None] + gaps).amin(3) for some in costs.contiguous().split(8)])


def scipy_distances(masks: Tensor) -> Tensor:
    from scipy.ndimage import distance_transform_edt

    return (
        torch.stack([torch.from_numpy(distance_transform_edt(one)) for one in masks.numpy()]).square().round()
    )


@task(
    inputs={"masks": boolean("B H W", "blobs()")},
    outputs={"squares": i32("B H W")},
    timed=SLICES,
    small=MASKS,
    regimes="dense highest lowest",
    also=[scipy_distances],
)
def distance_transform(masks: Tensor) -> Tensor:
    """Give each pixel's squared Euclidean distance to the nearest clear pixel of its mask.

    Every mask has a clear pixel. Nothing beyond its borders counts.
    """
    return spread_along_rows(spread_along_rows(masks.mT.int() * FAR).mT)


def scipy_components(masks: Tensor) -> Tensor:
    import numpy
    from scipy.ndimage import label

    labels = []
    for mask in masks.numpy():
        numbers, _ = label(mask, numpy.ones((3, 3)))
        _, firsts, which = numpy.unique(numbers.ravel(), return_index=True, return_inverse=True)
        labels.append(torch.from_numpy(numpy.where(mask, firsts[which].reshape(mask.shape), -1)))
    return torch.stack(labels)


@task(
    inputs={"masks": boolean("B H W", "blobs()")},
    outputs={"labels": i32("B H W")},
    timed=SLICES,
    small=MASKS,
    regimes="speckled highest lowest",
    also=[scipy_components],
    compiles=False,
)
def connected_components(masks: Tensor) -> Tensor:
    """Label each region of a mask by its first pixel.

    Set pixels that share a side or a corner are connected. A region's label is the lowest h·W + w in it, and
    a clear pixel's is −1.
    """
    roots = torch.arange(masks.numel(), device=masks.device)
    pixels = roots.view_as(masks).where(masks, -1)
    sides = [(pixels[:, 1:], pixels[:, :-1]), (pixels[..., 1:], pixels[..., :-1])]
    corners = [(pixels[:, 1:, 1:], pixels[:, :-1, :-1]), (pixels[:, 1:, :-1], pixels[:, :-1, 1:])]
    links = torch.cat([torch.stack(pair).flatten(1) for pair in sides + corners], 1)
    links = links[:, links.amin(0) != -1]
    while links.numel():
        roots.scatter_reduce_(0, links.amax(0), links.amin(0), "amin")
        while roots[roots].ne(roots).any():
            roots = roots[roots]
        links = roots[links]
        links = links[:, links[0] != links[1]]
    return (roots.view_as(masks) % masks[0].numel()).where(masks, -1)


def boxes_in(draw: Draw, width: int, height: int, longest: float) -> Tensor:
    halves = draw.of(*draw.shape[:-1], 2)
    room = torch.tensor([width, height], device=draw.device)
    sizes = halves.uniform(longest / 16, longest).minimum(room)
    corners = halves.uniform() * (room - sizes)
    return torch.cat([corners, corners + sizes], -1)


def overlaps(first: Tensor, second: Tensor) -> Tensor:
    first = first[:, None]
    shared = (first[..., 2:].minimum(second[:, 2:]) - first[..., :2].maximum(second[:, :2])).clamp(min=0)
    common, one, other = (
        sides[..., 0] * sides[..., 1]
        for sides in (shared, first[..., 2:] - first[..., :2], second[:, 2:] - second[:, :2])
    )
    return common / (one + other - common)


def image_boxes(draw: Draw) -> Tensor:
    low, high = boxes_in(draw, 1333, 800, 512).chunk(2, -1)
    if draw.regime == "snapped":  # so that many are equal, or only touch
        low, high = (low / 256).floor() * 256, (high / 256).ceil() * 256
    return torch.cat([low, high], -1)


def torchvision_iou(first: Tensor, second: Tensor) -> Tensor:
    from torchvision import ops

    return ops.box_iou(first, second)


@task(
    inputs={"first": f32("N 4", "image_boxes()"), "second": f32("M 4", "image_boxes()")},
    outputs={"iou": f32("N M")},
    timed=[{"N": 256, "M": 201_600}, {"N": 900, "M": 37}],  # a crowd and RetinaNet's anchors; DINO's matching
    small=[{"N": 67, "M": 37}, {"N": 1, "M": 1031}],
    regimes="snapped",
    also=[torchvision_iou],
)
def box_iou(first: Tensor, second: Tensor) -> Tensor:
    """Give the intersection over union of every pair of boxes.

    A box is x₁, y₁, x₂, y₂, with x₁ < x₂ and y₁ < y₂.
    """
    return overlaps(first, second)


def detections(draw: Draw) -> Tensor:
    """About 32 boxes around each object, or tiny ones that often overlap by exactly a half."""
    batch, count, _ = draw.shape
    if draw.regime == "tiny":
        corners, sizes = draw.of(2, batch, count, 2).integers(4)
        return torch.cat([corners, corners + sizes + 1], -1)
    objects = boxes_in(draw.of(batch, count // 32 + 1, 4), 1333, 800, 512)
    boxes = objects[:, draw.of(count).usual().integers(objects.shape[1])]
    sizes = (boxes[..., 2:] - boxes[..., :2]).repeat(1, 1, 2)
    return (boxes + sizes * draw.uniform(-0.25, 0.25)).round().clamp(min=0)


def torchvision_nms(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    from torchvision.ops import batched_nms

    kept = torch.zeros_like(scores, dtype=torch.bool)
    for image, flags in enumerate(kept):
        flags.index_fill_(0, batched_nms(boxes[image], scores[image], classes[image], threshold), True)
    return kept


@task(
    inputs={
        "boxes": f32("B N 4", "detections()"),
        "scores": f32("B N", "scores().add(0)"),  # which leaves no −0
        "classes": i32("B N", "integers(C)"),
        "threshold": 0.5,
    },
    outputs={"kept": boolean("B N")},
    timed=[{"B": 16, "N": 8800, "C": 5}, {"B": 1, "N": 5000, "C": 80}],  # Faster R-CNN's proposals; RetinaNet
    small=[{"B": 3, "N": 67, "C": 3}, {"B": 1, "N": 263, "C": 1}],
    regimes="tiny negative equal sorted",
    peers=[torchvision_nms],
    compiles=False,
)
def nms(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    """Go through each image's boxes from the best, and drop those that overlap a kept one of their class.

    A box is x₁, y₁, x₂, y₂: whole numbers from 0 to 2047, with sides from 1 to 1023, so areas are exact.
    Classes go from 0 to C − 1. Many scores are equal, and then the earlier box is the better.
    """
    kept = torch.ones_like(scores, dtype=torch.bool)
    for image, order in enumerate(scores.argsort(dim=1, descending=True, stable=True)):
        ranked, kinds = boxes[image, order], classes[image, order]
        beats = ((overlaps(ranked, ranked) > threshold) & (kinds[:, None] == kinds)).triu(1)
        alive = kept[image]
        for _ in range(len(order)):  # each round settles at least the next box
            alive, before = beats[alive].any(0).logical_not(), alive
            if alive.equal(before):
                break
        kept[image, order] = alive.clone()
    return kept


def samples_along(start: Tensor, end: Tensor, count: int, length: int) -> tuple[Tensor, Tensor, Tensor]:
    # The pixels on either side of each sample, and the share of the second.
    steps = (torch.arange(count, dtype=start.dtype, device=start.device) + 0.5) / count
    places = (start[..., None].lerp(end[..., None], steps) - 0.5).clamp(min=0)
    low = places.long()
    return low, (low + 1).clamp(max=length - 1), places - low


def torchvision_roi_align(features: Tensor, boxes: Tensor, size: int) -> Tensor:
    from torchvision import ops

    pooled = ops.roi_align(features.movedim(3, 1), list(boxes), size, sampling_ratio=2, aligned=True)
    return pooled.movedim(1, 3).unflatten(0, boxes.shape[:2]).contiguous()


@task(
    inputs={"features": f16("B H W C"), "boxes": f32("B R 4", "boxes_in(W, H, 28)"), "size": "S"},
    outputs={"pooled": f16("B R S S C")},
    timed=[  # Mask R-CNN's boxes, and one image's masks
        {"B": 8, "H": 100, "W": 168, "C": 256, "R": 1000, "S": 7},
        {"B": 1, "H": 50, "W": 84, "C": 256, "R": 100, "S": 14},
    ],
    small=[
        {"B": 2, "H": 19, "W": 37, "C": 11, "R": 13, "S": 3},
        {"B": 1, "H": 3, "W": 5, "C": 40, "R": 3, "S": 7},
    ],
    bytes="2*B*H*W*C*2/3 + 16*B*R + 2*B*R*S*S*C",  # the boxes miss some of the map
    also=[torchvision_roi_align],
)
def roi_align(features: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Cut each box into a grid of bins, and average 2×2 bilinear samples in each.

    A box is x₁, y₁, x₂, y₂, and lies within its map, which reaches from (0, 0) to (W, H).
    """
    batch, height, width, _ = features.shape
    top, bottom, down = samples_along(boxes[..., 1], boxes[..., 3], 2 * size, height)
    left, right, across = samples_along(boxes[..., 0], boxes[..., 2], 2 * size, width)
    images = torch.arange(batch, device=boxes.device)[:, None, None, None]

    def along(rows: Tensor) -> Tensor:
        one, other = (features[images, rows[..., None], columns[:, :, None]] for columns in (left, right))
        return one.lerp(other, across[:, :, None, :, None])

    samples = along(top).lerp(along(bottom), down[..., None, None])
    return samples.unflatten(3, (size, 2)).unflatten(2, (size, 2)).mean((3, 5))


def instances(draw: Draw) -> Tensor:
    """Ellipses with holes, some of them too small to hold a pixel."""
    count, height, width = draw.shape
    if draw.regime in ("sparse", "lowest", "highest"):
        return draw.flags(2 / (height * width))
    centres, radii = draw.of(2, count, 1, 1).uniform(), draw.of(2, count, 1, 1).uniform(0.001, 0.25)
    y = (torch.linspace(0, 1, height, device=draw.device)[:, None] - centres[0]) / radii[0]
    x = (torch.linspace(0, 1, width, device=draw.device) - centres[1]) / radii[1]
    return (y.square() < 1 - x.square()) & draw.flags(0.9)


def torchvision_boxes(masks: Tensor) -> Tensor:
    from torchvision import ops

    boxes, filled = torch.zeros(len(masks), 4), masks.flatten(1).any(1)
    boxes[filled] = ops.masks_to_boxes(masks[filled])
    return boxes


def extent_of(filled: Tensor) -> tuple[Tensor, Tensor]:
    places = torch.arange(filled.shape[1], device=filled.device)
    return filled.byte().argmax(1), places.where(filled, 0).amax(1)


@task(
    inputs={"masks": boolean("N H W", "instances()")},
    outputs={"boxes": i32("N 4")},
    timed=[{"N": 192, "H": 1024, "W": 1024}, {"N": 20, "H": 480, "W": 640}],  # SAM's prompts; a COCO image
    small=[{"N": 19, "H": 37, "W": 67}, {"N": 11, "H": 1, "W": 263}],
    regimes="sparse lowest highest",
    bytes="N*H*W*7/8 + 16*N",  # what lies inside a box need not be read
    also=[torchvision_boxes],
)
def masks_to_boxes(masks: Tensor) -> Tensor:
    """Find the bounding box of each mask.

    A box is the first column and row, and then the last, that hold a set pixel. An empty mask gives zeros.
    """
    (left, right), (top, bottom) = extent_of(masks.any(1)), extent_of(masks.any(2))
    return torch.stack([left, top, right, bottom], 1)
