"""Sparse matrices and graphs."""

import torch
from torch import Tensor
from torch.nn import functional

from nearlight.spec import bf16, f32, i32, task
from nearlight_child.draws import Draw

OFFSETS = i32("R+1", "power_law(E)")
COLUMNS = i32("E", "rising_in_rows(offsets, C)")
GRAPHS = [
    {"R": 169343, "C": 169343, "E": 2315598, "D": 128},  # ogbn-arxiv
    {"R": 19717, "C": 19717, "E": 88648, "D": 64},  # PubMed
]
# With no more entries than columns, any row's columns can be distinct.
MATRICES = [{"R": 131, "C": 331, "E": 300, "D": 7}, {"R": 5, "C": 67, "E": 61, "D": 132}]
SPARSE_REGIMES = "tiny huge shifted zeros equal sorted"


def rows_of(offsets: Tensor, count: int) -> Tensor:
    """The row of each entry. Row r is the entries from offsets[r] up to offsets[r + 1]."""
    entries = torch.arange(count, dtype=offsets.dtype, device=offsets.device)
    return torch.bucketize(entries, offsets, right=True) - 1


def power_law(draw: Draw, total: int) -> Tensor:
    """Offsets of rows of which many are empty, and a few are hundreds of times as long as the mean."""
    if draw.regime in ("zeros", "equal", "sorted"):
        return draw.offsets(total)
    weights = draw.of(draw.shape[0] - 1).uniform(1e-5, 1).pow(-0.6).sub(1).mul(1000).long() + 1
    ends = functional.pad(weights.cumsum(0), (1, 0))
    return ends * total // ends[-1]


def jittered(draw: Draw, total: int) -> Tensor:
    """Offsets of rows that have at most twice the mean length, and one more."""
    (count,) = draw.shape
    cuts = (torch.arange(count, device=draw.device) + draw.uniform(-0.5, 0.5).double()) * total / (count - 1)
    return functional.pad(functional.pad(cuts[1:-1].long(), (1, 0)), (0, 1), value=total)


def rising_in_rows(draw: Draw, offsets: Tensor, bound: int) -> Tensor:
    """A row of n entries gets one column from each n-th of the range."""
    rows = rows_of(offsets, draw.shape[0])
    ranks, lengths = torch.arange(len(rows), device=draw.device) - offsets[rows], offsets.diff()[rows]
    low, high = ranks * bound // lengths, (ranks + 1) * bound // lengths
    return low + draw.usual().integers(2**31) % (high - low)


def near_diagonal(draw: Draw, offsets: Tensor, width: int) -> Tensor:
    starts = (rows_of(offsets, draw.shape[0]) - width // 2).clamp(0, len(offsets) - 1 - width)
    return starts + rising_in_rows(draw, offsets, width)


def csr(offsets: Tensor, columns: Tensor, values: Tensor, width: int) -> Tensor:
    return torch.sparse_csr_tensor(
        offsets, columns, values, (len(offsets) - 1, width), check_invariants=False
    )


def torch_csr_product(offsets: Tensor, columns: Tensor, values: Tensor, x: Tensor) -> Tensor:
    return csr(offsets, columns, values, len(x)) @ x


@task(
    inputs={"offsets": OFFSETS, "columns": COLUMNS, "values": f32("E"), "x": f32("C")},
    outputs={"y": f32("R")},
    # ogbn-products, ogbn-arxiv
    timed=[{"R": 2449029, "C": 2449029, "E": 61859140}, {"R": 169343, "C": 169343, "E": 2315598}],
    small=[{"R": 331, "C": 1031, "E": 1000}, {"R": 7, "C": 4099, "E": 4099}],
    regimes=SPARSE_REGIMES,
    flops="2*E",
    peers=[torch_csr_product],
)
def spmv(offsets: Tensor, columns: Tensor, values: Tensor, x: Tensor) -> Tensor:
    """Multiply a sparse matrix with very uneven rows by a vector.

    The matrix is in CSR form: `offsets` rises from 0 to E, and a row's columns rise strictly, from 0 to
    C − 1. Rows may be empty.
    """
    return x.new_zeros(len(offsets) - 1).index_add_(0, rows_of(offsets, len(values)), values * x[columns])


@task(
    inputs={"offsets": OFFSETS, "columns": COLUMNS, "values": f32("E"), "x": f32("C D")},
    outputs={"y": f32("R D")},
    timed=GRAPHS,
    small=MATRICES,
    regimes=SPARSE_REGIMES,
    bytes="4*R + 8*E + 4*D*C*E/(C + E) + 4*R*D",  # some rows of x are never used
    flops="2*E*D",
    peers=[torch_csr_product],
)
def spmm(offsets: Tensor, columns: Tensor, values: Tensor, x: Tensor) -> Tensor:
    """Multiply a sparse matrix with very uneven rows by a dense one: a graph convolution's sum.

    The matrix is in CSR form: `offsets` rises from 0 to E, and a row's columns rise strictly, from 0 to
    C − 1. Rows may be empty.
    """
    sums = x.new_zeros(len(offsets) - 1, x.shape[1])
    return sums.index_add_(0, rows_of(offsets, len(values)), values[:, None] * x[columns])


def torch_sampled_addmm(offsets: Tensor, columns: Tensor, a: Tensor, b: Tensor) -> Tensor:
    pattern = csr(offsets, columns, a.new_zeros(len(columns)), len(b))
    return torch.sparse.sampled_addmm(pattern, a, b.T, beta=0).values()


@task(
    inputs={"offsets": OFFSETS, "columns": COLUMNS, "a": f32("R D"), "b": f32("C D")},
    outputs={"products": f32("E")},
    timed=GRAPHS,
    small=MATRICES,
    regimes=SPARSE_REGIMES,
    bytes="4*R + 8*E + 4*D*R*E/(3*R + E) + 4*D*C*E/(C + E)",  # some rows of a and b are never used
    flops="2*E*D",
    peers=[torch_sampled_addmm],
)
def sddmm(offsets: Tensor, columns: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Take a dot product for each edge of a graph.

    The edges are in CSR form: `offsets` rises from 0 to E, and a row's columns rise strictly, from 0 to
    C − 1. Rows may be empty.
    """
    return (a[rows_of(offsets, len(columns))] * b[columns]).sum(-1)


def with_zero_blocks(offsets: Tensor, columns: Tensor, blocks: Tensor, width: int) -> Tensor:
    size = blocks.shape[1]
    matrix = blocks.new_zeros(len(offsets) - 1, size, width // size, size)
    matrix[rows_of(offsets, len(blocks)), :, columns] = blocks
    return matrix.view(-1, width)


def dense_product(offsets: Tensor, columns: Tensor, blocks: Tensor, x: Tensor) -> Tensor:
    return with_zero_blocks(offsets, columns, blocks, len(x)) @ x


def torch_bsr(offsets: Tensor, columns: Tensor, blocks: Tensor, x: Tensor) -> Tensor:
    shape = ((len(offsets) - 1) * blocks.shape[1], len(x))
    return torch.sparse_bsr_tensor(offsets, columns, blocks, shape, check_invariants=True).to_dense() @ x


@task(
    inputs={
        "offsets": i32("R+1", "jittered(E)"),
        "columns": COLUMNS,
        "blocks": bf16("E M M", "weights(E * M / R)"),
        "x": bf16("C*M N"),
    },
    outputs={"y": bf16("R*M N")},
    timed=[
        {"R": 224, "C": 64, "M": 64, "E": 2867, "N": 8192},  # a fifth of Llama 3 8B's up projection
        {"R": 448, "C": 128, "M": 32, "E": 11469, "N": 16},
    ],
    small=[{"R": 13, "C": 7, "M": 16, "E": 17, "N": 37}, {"R": 3, "C": 11, "M": 32, "E": 14, "N": 136}],
    flops="2*E*M*M*N",
    peers=[dense_product],
    also=[torch_bsr],
)
def block_sparse_matmul(offsets: Tensor, columns: Tensor, blocks: Tensor, x: Tensor) -> Tensor:
    """Multiply a matrix of scattered dense blocks by a dense one.

    The matrix is in BSR form: `offsets` rises from 0 to E, and the block columns of a row of blocks rise
    strictly, from 0 to C − 1. Rows may be empty. M is a multiple of 16.
    """
    return with_zero_blocks(offsets, columns, blocks, len(x)) @ x


ROWS_ONLY_MATCHED = {"without - 1": "rows are only compared, so they may count from 1"}


def two_steps(offsets: Tensor, middles: Tensor) -> tuple[Tensor, Tensor]:
    """Pairs each place in `middles` with every entry of the row that it names."""
    lengths = offsets.diff()[middles].long()
    firsts = torch.repeat_interleave(lengths)
    shifts = offsets[middles + 1] - lengths.cumsum(0)
    return firsts, torch.arange(len(firsts), device=firsts.device) + shifts[firsts]


def find_entries(
    offsets: Tensor, columns: Tensor, at_rows: Tensor, at_columns: Tensor
) -> tuple[Tensor, Tensor]:
    """Which entry of a square matrix lies at each of these places, and whether any does."""
    keys, wanted = (
        rows_of(offsets, len(columns)) * len(offsets) + columns,
        at_rows * len(offsets) + at_columns,
    )
    entries = torch.searchsorted(keys[:-1], wanted)
    return entries, keys[entries] == wanted


def product_of_dense(
    a_offsets: Tensor,
    a_columns: Tensor,
    a: Tensor,
    b_offsets: Tensor,
    b_columns: Tensor,
    b: Tensor,
    offsets: Tensor,
    columns: Tensor,
) -> Tensor:
    size = len(offsets) - 1
    product = csr(a_offsets, a_columns, a, size).to_dense() @ csr(b_offsets, b_columns, b, size).to_dense()
    return product[torch.repeat_interleave(offsets.diff()), columns]


@task(
    inputs={
        "a_offsets": i32("N+1", "jittered(E)"),
        "a_columns": i32("E", "near_diagonal(a_offsets, W)"),
        "a": f32("E"),
        "b_offsets": i32("N+1", "jittered(E)"),
        "b_columns": i32("E", "near_diagonal(b_offsets, W)"),
        "b": f32("E"),
        "offsets": i32("N+1", "jittered(Z)"),
        "columns": i32("Z", "near_diagonal(offsets, 2 * W)"),
    },
    outputs={"values": f32("Z")},
    # two levels of algebraic multigrid
    timed=[
        {"N": 1000000, "E": 7000000, "Z": 25000000, "W": 32},
        {"N": 27000, "E": 729000, "Z": 3375000, "W": 128},
    ],
    small=[{"N": 131, "E": 200, "Z": 300, "W": 5}, {"N": 83, "E": 1500, "Z": 3001, "W": 40}],
    regimes="tiny huge shifted zeros",
    bytes="12*N + 15*E + 8*Z",  # some values reach no entry of the pattern
    also=[product_of_dense],
    harmless=ROWS_ONLY_MATCHED,
    compiles=False,
)
def spgemm(
    a_offsets: Tensor,
    a_columns: Tensor,
    a: Tensor,
    b_offsets: Tensor,
    b_columns: Tensor,
    b: Tensor,
    offsets: Tensor,
    columns: Tensor,
) -> Tensor:
    """Give the values of the product of two sparse matrices, on a given pattern.

    All three are N × N, in CSR form: offsets rise from 0 to the number of entries, and a row's columns rise
    strictly. Rows may be empty. Products outside the pattern are dropped, and an entry that no product
    reaches is 0.
    """
    firsts, seconds = two_steps(b_offsets, a_columns)
    entries, exists = find_entries(offsets, columns, rows_of(a_offsets, len(a))[firsts], b_columns[seconds])
    return a.new_zeros(len(columns)).index_add_(0, entries, a[firsts] * b[seconds] * exists)


def friends(draw: Draw, offsets: Tensor, width: int) -> Tensor:
    if draw.regime != "clustered":
        return near_diagonal(draw, offsets, width)
    groups = rows_of(offsets, draw.shape[0]) // width * width
    return groups.clamp(max=len(offsets) - 1 - width) + rising_in_rows(draw, offsets, width)


def intersect_sets(offsets: Tensor, neighbours: Tensor) -> Tensor:
    lists = [run.tolist() for run in neighbours.split(offsets.diff().tolist())]
    return torch.tensor([len(set(own) & set(lists[other])) for own in lists for other in own])


@task(
    inputs={"offsets": i32("N+1", "jittered(E)"), "neighbours": i32("E", "friends(offsets, W)")},
    outputs={"counts": i32("E")},
    # as many nodes and edges as the social graphs com-Youtube and ego-Facebook
    timed=[{"N": 1134890, "E": 5975248, "W": 24}, {"N": 4039, "E": 176468, "W": 128}],
    small=[{"N": 131, "E": 300, "W": 7}, {"N": 83, "E": 2503, "W": 67}],
    regimes="clustered",
    also=[intersect_sets],
    harmless=ROWS_ONLY_MATCHED,
    compiles=False,
)
def triangle_count(offsets: Tensor, neighbours: Tensor) -> Tensor:
    """Count, for each edge of a directed graph, the nodes to which both of its ends have an edge.

    `offsets` rises from 0 to E, and a node's neighbours rise strictly, from 0 to N − 1. A node may have no
    neighbour, or be its own.
    """
    firsts, seconds = two_steps(offsets, neighbours)
    _, closes = find_entries(
        offsets, neighbours, rows_of(offsets, len(neighbours))[firsts], neighbours[seconds]
    )
    return torch.zeros_like(neighbours).index_add_(0, firsts, closes.int())


def softmax_by_row(scores: Tensor, rows: Tensor, count: int) -> Tensor:
    zeros, index = scores.new_zeros(count, scores.shape[1]), rows[:, None].expand_as(scores)
    weights = (scores - zeros.scatter_reduce(0, index, scores, "amax", include_self=False)[rows]).exp()
    return weights / zeros.index_add(0, rows, weights)[rows]


def softmax_run_by_run(scores: Tensor, offsets: Tensor) -> Tensor:
    return torch.cat([run.softmax(0) for run in scores.split(offsets.diff().tolist())])


@task(
    inputs={"scores": f32("E H"), "offsets": OFFSETS},
    outputs={"weights": f32("E H")},
    # GAT on ogbn-arxiv and PubMed
    timed=[{"R": 169343, "E": 2315598, "H": 8}, {"R": 19717, "E": 88648, "H": 8}],
    small=[{"R": 131, "E": 300, "H": 3}, {"R": 5, "E": 4099, "H": 1}],
    regimes="small large negative zeros equal sorted",
    also=[softmax_run_by_run],
    harmless={"without - 1": "a spare run at the end stays empty"},
)
def segment_softmax(scores: Tensor, offsets: Tensor) -> Tensor:
    """Take a softmax over each node's incoming edges, for every head.

    `offsets` rises from 0 to E. The runs are very uneven, and may be empty.
    """
    return softmax_by_row(scores, rows_of(offsets, len(scores)), len(offsets) - 1)


def attend_node_by_node(
    features: Tensor, as_source: Tensor, as_target: Tensor, offsets: Tensor, sources: Tensor
) -> Tensor:
    results = []
    for own, run in zip(as_target, sources.split(offsets.diff().tolist()), strict=True):
        weights = functional.leaky_relu(as_source[run] + own, 0.2).softmax(0)
        results.append(torch.einsum("eh,ehd->hd", weights, features[run]))
    return torch.stack(results)


@task(
    inputs={
        "features": bf16("R H D"),
        "as_source": f32("R H"),
        "as_target": f32("R H"),
        "offsets": OFFSETS,
        "sources": i32("E", "usual().integers(R)"),
    },
    outputs={"attended": bf16("R H D")},
    # GAT on ogbn-arxiv and PubMed
    timed=[{"R": 169343, "E": 2315598, "H": 4, "D": 64}, {"R": 19717, "E": 88648, "H": 8, "D": 8}],
    small=[{"R": 67, "E": 300, "H": 3, "D": 37}, {"R": 23, "E": 1031, "H": 1, "D": 264}],
    regimes="small large negative zeros equal",
    bytes="(2*D + 4)*H*R*E/(R + E) + 2*R*H*D + 4*R + 4*E",  # some nodes are no edge's source
    flops="2*E*H*D",
    also=[attend_node_by_node],
)
def graph_attention(
    features: Tensor, as_source: Tensor, as_target: Tensor, offsets: Tensor, sources: Tensor
) -> Tensor:
    """Score each node's incoming edges, take their softmax, and sum the sources' features by it.

    `offsets` rises from 0 to E. A node's sources are from 0 to R − 1, in any order, and may repeat. The
    degrees are very uneven, and a node without edges gets 0.
    """
    targets = rows_of(offsets, len(sources))
    scores = functional.leaky_relu(as_source[sources] + as_target[targets], 0.2)
    weights = softmax_by_row(scores, targets, len(features))
    return torch.zeros_like(features).index_add_(0, targets, weights[..., None] * features[sources])
