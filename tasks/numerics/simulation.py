"""Grids and particles."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from nearlight.spec import f32, i32, task
from nearlight_child.draws import Draw

SECOND_DERIVATIVE = (-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560)  # by distance, to the eighth order
VELOCITIES = [step for step in itertools.product((-1, 0, 1), repeat=3) if 0 in step]  # each is z, y, x
WEIGHTS = [(1 / 36, 1 / 18, 1 / 3)[step.count(0) - 1] for step in VELOCITIES]
SPACING = 1.0625  # of a Lennard-Jones liquid
GRIDS = [{"Z": 5, "Y": 11, "X": 37}, {"Z": 13, "Y": 1, "X": 6}]


def scipy_wave(now: Tensor, before: Tensor, courant: Tensor) -> Tensor:
    from scipy.ndimage import correlate1d

    taps = SECOND_DERIVATIVE[:0:-1] + SECOND_DERIVATIVE
    laplacian = sum(correlate1d(now.numpy(), taps, axis, mode="constant") for axis in range(3))
    return 2 * now - before + courant * torch.from_numpy(laplacian)


@task(
    inputs={"now": f32("Z Y X"), "before": f32("Z Y X"), "courant": f32("Z Y X", "uniform(0.02, 0.2)")},
    outputs={"after": f32("Z Y X")},
    timed=[{"Z": 384, "Y": 384, "X": 384}, {"Z": 128, "Y": 128, "X": 128}],  # seismic imaging
    small=GRIDS,
    also=[scipy_wave],
)
def stencil_3d(now: Tensor, before: Tensor, courant: Tensor) -> Tensor:
    """Take one step of the acoustic wave equation, with a stencil of 25 points.

    `courant` is the square of speed × time step / spacing. The field is zero outside the grid.
    """
    padded = F.pad(now, (4, 4, 4, 4, 4, 4))
    lines = (padded[:, 4:-4, 4:-4], padded[4:-4, :, 4:-4], padded[4:-4, 4:-4, :])
    laplacian = now.new_zeros(())
    for axis, line in enumerate(lines):
        for start, weight in enumerate(SECOND_DERIVATIVE[:0:-1] + SECOND_DERIVATIVE):
            laplacian = laplacian + weight * line.narrow(axis, start, now.shape[axis])
    return 2 * now - before + courant * laplacian


def near_rest(draw: Draw) -> Tensor:
    density = {"small": 2.0**-10, "large": 2.0**7}.get(draw.regime, 1)
    return density * draw.uniform(0.7, 1.3) * torch.tensor(WEIGHTS, device=draw.device)[:, None, None, None]


def with_moments(populations: Tensor, rate: float) -> Tensor:
    velocities, extents = torch.tensor(VELOCITIES), torch.tensor(populations.shape[1:])
    cells = torch.cartesian_prod(*(torch.arange(extent) for extent in populations.shape[1:]))
    z, y, x = ((cells[:, None] - velocities) % extents).unbind(2)
    arrived = populations[torch.arange(19), z, y, x]
    density = arrived.sum(1, keepdim=True)
    flow = arrived @ velocities.float() / density
    along = flow @ velocities.float().T
    settled = (
        torch.tensor(WEIGHTS) * density * (1 + 3 * along + 4.5 * along**2 - 1.5 * (flow**2).sum(1, True))
    )
    return (arrived + rate * (settled - arrived)).T.contiguous().view_as(populations)


@task(
    inputs={"populations": f32("19 Z Y X", "near_rest()"), "rate": 1.7},
    outputs={"collided": f32("19 Z Y X")},
    timed=[{"Z": 128, "Y": 192, "X": 256}, {"Z": 64, "Y": 64, "X": 64}],
    small=GRIDS,
    regimes="small large",
    also=[with_moments],
)
def lattice_boltzmann(populations: Tensor, rate: float) -> Tensor:
    """Stream populations through a periodic grid, and relax them towards equilibrium: D3Q19 with BGK.

    The populations are positive.
    """
    arrived = [one.roll(step, (0, 1, 2)) for one, step in zip(populations, VELOCITIES, strict=True)]
    zero = populations.new_zeros(())
    density = sum(arrived, zero)
    w, v, u = (
        sum((step[axis] * one for one, step in zip(arrived, VELOCITIES, strict=True)), zero) / density
        for axis in range(3)
    )
    still = 1 - 1.5 * (u * u + v * v + w * w)
    collided = []
    for one, (z, y, x), weight in zip(arrived, VELOCITIES, WEIGHTS, strict=True):
        along = x * u + y * v + z * w
        collided.append(one.lerp(weight * density * (still + 3 * along + 4.5 * along * along), rate))
    return torch.stack(collided)


def from_the_potential(positions: Tensor, masses: Tensor, softening: float) -> Tensor:
    def potential(probes: Tensor) -> Tensor:
        return (masses / ((probes[:, None] - positions).square().sum(2) + softening**2).sqrt()).sum()

    return torch.func.grad(potential)(positions)


@task(
    inputs={"positions": f32("N 3"), "masses": f32("N", "uniform(0.1, 1)"), "softening": 0.1},
    outputs={"accelerations": f32("N 3")},
    timed=[{"N": 32768}, {"N": 4096}],  # star clusters
    small=[{"N": 37}, {"N": 263}],
    flops="10*N*N",  # 20 for each pair
    flops_dtype="float32",
    also=[from_the_potential],
)
def n_body(positions: Tensor, masses: Tensor, softening: float) -> Tensor:
    """Sum the softened gravitational pull of all bodies on each."""
    accelerations = []
    for some in positions.split(4096):
        gaps = positions - some[:, None]
        pulls = masses * (gaps.square().sum(2) + softening**2).pow(-1.5)
        accelerations.append((pulls[..., None] * gaps).sum(1))
    return torch.cat(accelerations)


def sites_of(draw: Draw, side: int) -> Tensor:
    return torch.cartesian_prod(*[torch.arange(side, device=draw.device)] * 3)


def liquid(draw: Draw, side: int) -> Tensor:
    sites = sites_of(draw, side) + (0 if draw.regime == "wrapped" else 0.5)
    return ((sites * SPACING + draw.uniform(-0.1, 0.1)) * 256).round() / 256 % (side * SPACING)


def period(draw: Draw, side: int) -> Tensor:
    return torch.full(draw.shape, side * SPACING, device=draw.device)


def verlet_lists(draw: Draw, positions: Tensor, side: int) -> Tensor:
    """Of the 92 nearest sites, the atoms within 2.7."""
    near = [step for step in itertools.product(range(-2, 3), repeat=3) if 0 < sum(k * k for k in step) <= 8]
    z, y, x = ((sites_of(draw, side)[:, None] + torch.tensor(near, device=draw.device)) % side).unbind(2)
    atoms, box = (z * side + y) * side + x, side * SPACING
    gaps = (positions[atoms] - positions[:, None] + box / 2) % box - box / 2
    return atoms.where(gaps.square().sum(2) < 2.7**2, -1).sort(descending=True).values


def from_the_energy(
    positions: Tensor, neighbours: Tensor, box: Tensor, cutoff: float
) -> tuple[Tensor, Tensor]:
    """Over all pairs, with no lists."""

    def energy(points: Tensor) -> tuple[Tensor, Tensor]:
        gaps = (points[:, None] - points + box / 2) % box - box / 2
        squares = gaps.square().sum(2) + 100 * torch.eye(len(points))
        energies = (2 * (squares**-6 - squares**-3) * (squares < cutoff**2)).sum(1)
        return -energies.sum(), energies

    forces, energies = torch.func.grad(energy, has_aux=True)(positions.double())
    return forces, energies


@task(
    inputs={
        "positions": f32("S*S*S 3", "liquid(S)"),
        "neighbours": i32("S*S*S 92", "verlet_lists(positions, S)"),
        "box": f32("3", "period(S)"),
        "cutoff": 2.4,
    },
    outputs={"forces": f32("S*S*S 3"), "energies": f32("S*S*S")},
    timed=[{"S": 100}, {"S": 32}],  # the second is near LAMMPS's benchmark of 32,000 atoms
    small=[{"S": 6}, {"S": 7}],
    regimes="wrapped",
    bytes="S*S*S*(4*72 + 28)",  # a list holds over 72 atoms on average
    also=[from_the_energy],
    harmless={"<= in squares < cutoff**2": "no squared distance on the positions' grid is the cutoff's"},
)
def neighbour_forces(
    positions: Tensor, neighbours: Tensor, box: Tensor, cutoff: float
) -> tuple[Tensor, Tensor]:
    """Sum the Lennard-Jones forces of each atom's neighbours, and half their energies, in a periodic box.

    A list holds other atoms in descending order, and is padded with −1. The positions lie in the box. They
    and its sides are multiples of 2⁻⁸, so squared distances are exact.
    """
    gaps = positions[:, None] - positions[neighbours]
    gaps = gaps - box * (gaps / box).round()
    squares = gaps.square().sum(2)
    inverse = squares.reciprocal().where((neighbours >= 0) & (squares < cutoff**2), 0)
    sixth = inverse**3
    pushes = 24 * inverse * sixth * (2 * sixth - 1)
    return (pushes[..., None] * gaps).sum(1), (2 * sixth * (sixth - 1)).sum(1)


def traceless_basis(like: Tensor) -> Tensor:
    # Degree 2 as five orthonormal symmetric matrices, in the order xy, yz, z², xz, x² − y².
    xy, yz, zz, xz, xx = torch.eye(5, dtype=like.dtype, device=like.device) * 0.5**0.5
    zz = zz / 3**0.5
    return torch.stack([xx - zz, xy, xz, xy, -xx - zz, yz, xz, yz, 2 * zz], 1).view(5, 3, 3)


def with_vectors_and_matrices(features: Tensor, harmonics: Tensor, weights: Tensor) -> Tensor:
    basis = traceless_basis(features)
    s, v = features.mT.split([1, 3], 2)
    y0, y1, y2 = harmonics[:, None].split([1, 3, 5], 2)
    matrix = torch.tensordot(y2, basis, 1)
    turned = torch.linalg.cross(v[..., None], matrix, dim=2)
    paths = [
        s * y0,
        s * y1,
        s * y2,
        v * y0,
        (v * y1).sum(2, True) / 3**0.5,
        torch.linalg.cross(v, y1) / 2**0.5,
    ]
    paths += [(v[..., None] * y1[:, :, None]).flatten(2) @ basis.flatten(1).T]
    paths += [(matrix @ v[..., None])[..., 0] * 0.6**0.5, turned.flatten(2) @ basis.flatten(1).T / 1.5**0.5]
    return torch.cat([path.mT * weights[:, [index]] for index, path in enumerate(paths)], 1)


@task(
    inputs={"features": f32("E 4 C"), "harmonics": f32("E 9", "gaussian()"), "weights": f32("E 9 C")},
    outputs={"messages": f32("E 29 C")},
    timed=[
        {"E": 32768, "C": 128},
        {"E": 2048, "C": 32},
    ],  # the edges of a crystal in MACE; a molecule in NequIP
    small=[{"E": 19, "C": 11}, {"E": 1, "C": 131}],
    also=[with_vectors_and_matrices],
)
def tensor_product(features: Tensor, harmonics: Tensor, weights: Tensor) -> Tensor:
    """Couple each edge's features with its spherical harmonics, channel by channel: a Clebsch-Gordan product.

    The features have the degrees 0 and 1, and the harmonics 0, 1 and 2; they may hold any values. Each of the
    nine paths to a degree of at most 2 has its own weights and its own rows of the result.
    """
    one, three, five = (torch.eye(n, dtype=features.dtype, device=features.device) for n in (1, 3, 5))
    cross, basis = torch.linalg.cross(three[:, None], three[None]), traceless_basis(features)
    scalar, vector = features.split([1, 3], 1)
    y0, y1, y2 = harmonics.split([1, 3, 5], 1)
    paths = [  # each table is indexed by the result, the feature and the harmonic
        (scalar, y0, one[:, None]),
        (scalar, y1, three[:, None]),
        (scalar, y2, five[:, None]),
        (vector, y0, three[..., None]),
        (vector, y1, three[None] / 3**0.5),
        (vector, y1, cross / 2**0.5),
        (vector, y1, basis),
        (vector, y2, basis.movedim(0, 2) * 0.6**0.5),
        (vector, y2, torch.einsum("kab,aic,jcb->kij", basis, cross, basis) / 1.5**0.5),
    ]
    messages = []
    for (x, y, table), weight in zip(paths, weights.split(1, 1), strict=True):
        mixing = (table * y[:, None, None]).sum(3)
        messages.append((mixing[..., None] * x[:, None]).sum(2) * weight)
    return torch.cat(messages, 1)
