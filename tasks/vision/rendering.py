"""Gaussian splats and radiance fields."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from nearlight.spec import f16, f32, i32, task
from nearlight_child.draws import Draw


def camera_pose(draw: Draw) -> Tensor:
    values = draw.gaussian()
    turn = torch.linalg.matrix_exp(values[:, :3] - values[:, :3].T)
    return torch.cat([turn, values[:, 3:]], 1)


def scene(draw: Draw, pose: Tensor) -> Tensor:
    """One in 8 is behind the camera, and none is near its near plane."""
    column = draw.of(draw.shape[0], 1)
    depths = column.uniform(1, 20)
    seen = torch.cat(
        [draw.of(len(depths), 2).gaussian(0.6) * depths, depths.where(column.flags(7 / 8), -depths)], 1
    )
    return (seen - pose[:, 3]) @ pose[:, :3]


def rotated(vectors: Tensor, quaternions: Tensor) -> Tensor:
    real, axis = quaternions[:, :1], quaternions[:, 1:]
    twice = 2 * torch.linalg.cross(axis, vectors)
    return vectors + real * twice + torch.linalg.cross(axis, twice)


def with_matrices(
    means: Tensor, scales: Tensor, quaternions: Tensor, pose: Tensor, focal: float, near: float
) -> tuple[Tensor, ...]:
    from scipy.spatial.transform import Rotation

    means, scales, pose = means.double(), scales.double(), pose.double()
    turns = torch.from_numpy(Rotation.from_quat(quaternions.roll(-1, 1).numpy()).as_matrix()).double()
    seen = means @ pose[:, :3].T + pose[:, 3]
    depths, slopes = seen[:, 2:], seen[:, :2] / seen[:, 2:]
    jacobians = torch.cat([torch.eye(2).expand(len(seen), 2, 2), -slopes.clamp(-1, 1)[..., None]], 2)
    halves = focal / depths[..., None] * jacobians @ pose[:, :3] @ turns @ scales.diag_embed()
    covariances = halves @ halves.mT + 0.3 * torch.eye(2)
    conics = covariances.inverse().flatten(1)[:, [0, 1, 3]]
    radii = 3 * torch.linalg.eigvalsh(covariances)[:, 1:].sqrt()
    centres, depths, conics, radii = (
        one * (depths > near) for one in (focal * slopes, depths, conics, radii)
    )
    return centres, depths[:, 0], conics, radii[:, 0]


@task(
    inputs={
        "means": f32("N 3", "scene(pose)"),
        "scales": f32("N 3", "uniform(-5.5, -3.5).exp()"),
        "quaternions": f32("N 4", "gaussian()"),
        "pose": f32("3 4", "camera_pose()"),
        "focal": 1200.0,
        "near": 0.2,
    },
    outputs={"centres": f32("N 2"), "depths": f32("N"), "conics": f32("N 3"), "radii": f32("N")},
    timed=[{"N": 5_800_000}, {"N": 300_000}],  # 3D Gaussian Splatting: a garden; one object
    small=[{"N": 263}, {"N": 1031}],
    regimes="highest",
    bytes="12*N + 28*N*7/8 + 28*N",  # one in 8 is culled by its mean alone
    also=[with_matrices],
    harmless={">= in depths > near": "no depth is near the near plane"},
)
def splat_project(
    means: Tensor, scales: Tensor, quaternions: Tensor, pose: Tensor, focal: float, near: float
) -> tuple[Tensor, ...]:
    """Project 3D Gaussians to their centres, depths, inverse covariances and radii on the screen.

    `pose` takes the world to the camera. A quaternion has its real part first, and any norm but zero. A
    Gaussian that is not beyond `near` gets zeros throughout; no depth is within 0.5 of it.
    """
    seen = (means[:, None] * pose[:, :3]).sum(2) + pose[:, 3]
    depths = seen[:, 2:]
    slopes = seen[:, :2] / depths
    # The rows of the projection's Jacobian, taken to each Gaussian's own axes and scaled by its extents.
    rows = focal / depths[..., None] * (pose[:2, :3] - slopes.clamp(-1, 1)[..., None] * pose[2, :3])
    inverse = F.normalize(torch.cat([quaternions[:, :1], -quaternions[:, 1:]], 1), dim=1)
    u, v = (rotated(row, inverse) * scales for row in rows.unbind(1))
    a, b, c = u.square().sum(1) + 0.3, (u * v).sum(1), v.square().sum(1) + 0.3
    conics = torch.stack([c, -b, a], 1) / (a * c - b * b)[:, None]
    radii = 3 * ((a + c) / 2 + torch.hypot((a - c) / 2, b)).sqrt()[:, None]
    centres, depths, conics, radii = (
        one.where(depths > near, 0) for one in (focal * slopes, depths, conics, radii)
    )
    return centres, depths[:, 0], conics, radii[:, 0]


def screen_centres(draw: Draw, down: int, across: int) -> Tensor:
    """Crowded in the middle, and at least half a tile from the borders."""
    room = torch.tensor([across - 1, down - 1], device=draw.device) * 16
    return 8 + (draw.uniform() + draw.uniform()) / 2 * room * 0.999


def inverse_covariances(draw: Draw) -> Tensor:
    column = draw.of(draw.shape[0])
    x, y = (1 / column.uniform(1, 4) / (32 if draw.regime == "opaque" else 1) for _ in range(2))
    return torch.stack([x * x, x * y * column.uniform(-0.8, 0.8), y * y], 1)


def opacities_of(draw: Draw) -> Tensor:
    return draw.uniform(1 if draw.regime == "opaque" else 0, 1)


def tiles_around(centres: Tensor, across: int) -> Tensor:
    column, row = ((centres - 8) // 16).long().unbind(1)
    first = row * across + column
    return torch.stack([first, first + 1, first + across, first + across + 1], 1)


def tile_offsets(draw: Draw, centres: Tensor, across: int) -> Tensor:
    tiles = tiles_around(centres, across).flatten().sort().values
    return torch.searchsorted(tiles, torch.arange(draw.shape[0], device=draw.device))


def tile_lists(draw: Draw, centres: Tensor, across: int) -> Tensor:
    by_depth = torch.randperm(len(centres), device=draw.device)
    return by_depth[tiles_around(centres[by_depth], across).flatten().argsort(stable=True) // 4]


def one_by_one(
    centres: Tensor,
    conics: Tensor,
    opacities: Tensor,
    colours: Tensor,
    offsets: Tensor,
    lists: Tensor,
    across: int,
) -> Tensor:
    """With the early stop that real rasterizers make."""
    image = torch.zeros((len(offsets) - 1) // across * 16, across * 16, 3)
    for tile, (start, end) in enumerate(itertools.pairwise(offsets.tolist())):
        top, left = (16 * place for place in divmod(tile, across))
        pixels = torch.cartesian_prod(torch.arange(16) + top + 0.5, torch.arange(16) + left + 0.5).flip(1)
        light = torch.ones(256)
        for splat in lists[start:end].tolist():
            gaps = pixels - centres[splat]
            power = (gaps @ conics[splat, [0, 1, 1, 2]].view(2, 2) * gaps).sum(1) / 2
            alpha = (opacities[splat] / power.exp()).clamp(max=0.99)
            alpha = alpha * (alpha >= 1 / 255) * (light >= 1e-4)
            image[top : top + 16, left : left + 16] += (light * alpha).view(16, 16, 1) * colours[splat]
            light = light * (1 - alpha)
    return image


@task(
    inputs={
        "centres": f32("G 2", "screen_centres(Y, X)"),
        "conics": f32("G 3", "inverse_covariances()"),
        "opacities": f32("G", "opacities_of()"),
        "colours": f32("G 3", "uniform()"),
        "offsets": i32("Y*X+1", "tile_offsets(centres, X)"),
        "lists": i32("4*G", "tile_lists(centres, X)"),
        "across": "X",
    },
    outputs={"image": f16("16*Y 16*X 3")},
    timed=[{"G": 200_000, "Y": 68, "X": 120}, {"G": 50_000, "Y": 50, "X": 50}],  # 1080p; one object
    small=[{"G": 5, "Y": 3, "X": 5}, {"G": 37, "Y": 2, "X": 3}],
    regimes="opaque",
    also=[one_by_one],
    compiles=False,
    harmless={"> in alphas >= 1 / 255": "an alpha that rounds to the threshold may fall on either side"},
)
def splat_rasterize(
    centres: Tensor,
    conics: Tensor,
    opacities: Tensor,
    colours: Tensor,
    offsets: Tensor,
    lists: Tensor,
    across: int,
) -> Tensor:
    """Blend each tile's Gaussians from front to back, over black.

    Tiles have 16×16 pixels, `across` to a row. Tile t blends the Gaussians `lists[offsets[t] : offsets[t +
    1]]` in that order; there may be none. A centre is x and then y. A pixel may stop once less than 10⁻⁴ of
    its light is left.
    """
    tiles = torch.arange(len(offsets) - 1, device=lists.device)[:, None, None]
    pixels = torch.arange(256, device=lists.device)[:, None]
    x, y = tiles % across * 16 + pixels % 16 + 0.5, tiles // across * 16 + pixels // 16 + 0.5
    image, light = colours.new_zeros(len(tiles), 256, 3), colours.new_ones(len(tiles), 256, 1)
    for ranks in torch.arange(int(offsets.diff().max()), device=lists.device).split(32):
        slots = offsets[tiles] + ranks
        listed = slots < offsets[tiles + 1]
        splats = lists[slots.where(listed, 0)]
        dx, dy, (a, b, c) = x - centres[splats, 0], y - centres[splats, 1], conics[splats].unbind(-1)
        alphas = (opacities[splats] * torch.exp(-(a * dx * dx + c * dy * dy) / 2 - b * dx * dy)).clamp(
            max=0.99
        )
        alphas = alphas.where(listed & (alphas >= 1 / 255), 0)
        lights = torch.cat([light, 1 - alphas], 2).cumprod(2)
        image, light = image + (lights[..., :-1] * alphas) @ colours[splats[:, 0]], lights[..., -1:]
    return image.view(-1, across, 16, 16, 3).transpose(1, 2).reshape(-1, across * 16, 3)


def growing(draw: Draw, coarsest: int, finest: int) -> Tensor:
    return (coarsest * (finest / coarsest) ** torch.linspace(0, 1, draw.shape[0], device=draw.device)).round()


def by_grid_sampling(points: Tensor, tables: Tensor, resolutions: Tensor) -> Tensor:
    features = []
    for table, cells in zip(tables, resolutions.tolist(), strict=True):
        z, y, x = torch.meshgrid([torch.arange(cells + 1)] * 3, indexing="ij")
        hashed = (x ^ y * 2654435761 ^ z * 805459861) % 2**32 % len(table)
        volume = table[: x.numel()].view(*x.shape, 2) if x.numel() <= len(table) else table[hashed]
        samples = F.grid_sample(
            volume.movedim(3, 0)[None], 2 * points[None, None, None] - 1, align_corners=True
        )
        features.append(samples.view(2, -1).T)
    return torch.stack(features, 1)


@task(
    inputs={
        "points": f32("N 3", "uniform(0, 0.9999)"),
        "tables": f16("L T 2"),
        "resolutions": i32("L", "growing(A, Z)"),
    },
    outputs={"features": f16("N L 2")},
    timed=[  # Instant NGP: a frame's samples; a training batch
        {"N": 2_097_152, "L": 16, "T": 524288, "A": 16, "Z": 2048},
        {"N": 262144, "L": 16, "T": 524288, "A": 16, "Z": 2048},
    ],
    small=[{"N": 263, "L": 5, "T": 512, "A": 3, "Z": 19}, {"N": 521, "L": 2, "T": 512, "A": 7, "Z": 8}],
    bytes="12*N + 4*L*T*5/8 + 4*N*L",  # the coarse levels fill little of their tables
    also=[by_grid_sampling],
)
def hash_grid_encode(points: Tensor, tables: Tensor, resolutions: Tensor) -> Tensor:
    """Interpolate two features for each point from grids of several resolutions, the finer of them hashed.

    The coordinates are at least 0 and less than 1. T is a power of two, so the hash may wrap at 32 bits.
    """
    levels, size, _ = tables.shape
    scaled = points[:, None] * resolutions[:, None]
    sides = resolutions.long() + 1
    features = tables.new_zeros(())
    for corner in itertools.product((0, 1), repeat=3):
        vertices = torch.stack(
            [low + step for low, step in zip(scaled.long().unbind(2), corner, strict=True)], 2
        )
        x, y, z = vertices.unbind(2)
        hashed = (x ^ (y * 2654435761) ^ (z * 805459861)) % size
        rows = torch.where(sides**3 <= size, x + sides * (y + sides * z), hashed)
        shares = (1 - (scaled - vertices).abs()).prod(2, keepdim=True)
        features = features + shares * tables[torch.arange(levels, device=rows.device), rows]
    return features


def ray_by_ray(densities: Tensor, steps: Tensor, colours: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
    lengths = offsets.diff().tolist()
    passed = torch.exp(-densities.double() * steps).split(lengths)
    weights = [-F.pad(ray.cumprod(0), (1, 0), value=1).diff() for ray in passed]
    pixels = [ray @ own for ray, own in zip(weights, colours.double().split(lengths), strict=True)]
    return torch.stack(pixels), torch.stack([1 - ray.prod() for ray in passed]), torch.cat(weights)


@task(
    inputs={
        "densities": f32("S", "normal().abs()"),
        "steps": f32("S", "uniform(0.01, 0.05)"),
        "colours": f32("S 3", "uniform()"),
        "offsets": i32("R+1", "offsets(S)"),
    },
    outputs={"pixels": f32("R 3"), "opacities": f32("R"), "weights": f32("S")},
    timed=[
        {"R": 640_000, "S": 20_480_000},
        {"R": 8192, "S": 262144},
    ],  # Instant NGP: a frame; a training batch
    small=[{"R": 37, "S": 521}, {"R": 1, "S": 1031}],
    regimes="small large zeros equal",
    also=[ray_by_ray],
)
def volume_render(densities: Tensor, steps: Tensor, colours: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
    """Composite densities and colours along rays of different lengths.

    Ray r has the samples from `offsets[r]` up to `offsets[r + 1]`, from front to back; there may be none. The
    offsets rise from 0 to S. Densities are not negative.
    """
    rays = torch.searchsorted(offsets, torch.arange(len(steps), device=steps.device).int(), right=True) - 1
    thickness = densities * steps
    # One sum over all rays needs float64; a sum for each ray would not.
    before = F.pad(thickness.double().cumsum(0), (1, 0))
    weights = torch.exp(before[offsets[rays]] - before[:-1]).to(steps.dtype) * -torch.expm1(-thickness)
    count = len(offsets) - 1
    pixels = colours.new_zeros(count, 3).index_add(0, rays, weights[:, None] * colours)
    return pixels, weights.new_zeros(count).index_add(0, rays, weights), weights
