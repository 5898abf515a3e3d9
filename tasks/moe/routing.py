"""Choosing experts, and counting the choices."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nearlight.spec import bf16, boolean, f32, i32, i64, task
from nearlight_child.draws import Draw

# Qwen3 30B in prefill and decoding; Mixtral.
ROUTERS = [{"T": 65536, "E": 128, "K": 8}, {"T": 16, "E": 128, "K": 8}, {"T": 65536, "E": 8, "K": 2}]
SHAPES = [{"T": 331, "E": 7, "K": 2}, {"T": 37, "E": 131, "K": 9}]


def choices(draw: Draw, experts: int) -> Tensor:
    """Each token's distinct experts, of which some are more popular."""
    tokens, count = draw.shape
    popularity = draw.of(experts).gaussian(8 if draw.regime == "hot" else 0.5)
    return (draw.of(tokens, experts).gaussian() + popularity).topk(count).indices


def best_first(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The highest scores of each row, and their places. Of equal scores the earlier comes first."""
    values, places = scores.sort(dim=-1, descending=True, stable=True)
    return values[..., :count], places[..., :count]


def softmax_first(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    ranked = [sorted(range(len(row)), key=row.__getitem__, reverse=True) for row in logits.tolist()]
    experts = torch.tensor(ranked)[:, :count]
    return experts, F.normalize(logits.softmax(-1).gather(1, experts), p=1)


@task(
    inputs={"logits": bf16("T E"), "count": "K"},
    outputs={"experts": i32("T K"), "weights": f32("T K")},
    timed=ROUTERS,
    small=SHAPES,
    regimes="small large shifted negative zeros",
    also=[softmax_first],
)
def route_softmax(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Choose each token's K best experts, and weigh them by a softmax that is renormalized over those K.

    The logits are finite, and many are equal. 0 and −0 are equal.
    """
    best, experts = best_first(logits, count)
    return experts, best.softmax(-1)


def within_best_groups(biased: Tensor, groups: int, kept: int) -> tuple[Tensor, Tensor]:
    """The scores with −∞ outside the kept groups, and each group's merit: the sum of its two best."""
    grouped = biased.unflatten(1, (groups, -1))
    merits = grouped.topk(2).values.sum(-1)
    is_dropped = merits < merits.topk(kept).values[:, -1:]
    return grouped.masked_fill(is_dropped[..., None], -torch.inf).flatten(1), merits


def clear_choices(draw: Draw, bias: Tensor, groups: int, kept: int, count: int) -> Tensor:
    """A token with a near tie takes the logits of the clearest one."""
    logits = draw.normal()
    scores, merits = within_best_groups(logits.sigmoid() + bias, groups, kept)
    gaps = [scores.topk(count + 1).values.diff(), merits.topk(kept + 1).values[:, -2:].diff()]
    margins = torch.cat(gaps, 1).abs().amin(1, keepdim=True)
    return logits.where(margins > 2e-5, logits[margins.argmax(0)])


def token_by_token(
    logits: Tensor, bias: Tensor, groups: int, kept: int, count: int, scale: float
) -> tuple[Tensor, Tensor]:
    width, chosen = len(bias) // groups, []
    for row in (logits.sigmoid() + bias).tolist():
        merits = [sum(sorted(row[group * width :][:width])[-2:]) for group in range(groups)]
        best = sorted(range(groups), key=merits.__getitem__)[-kept:]
        allowed = [expert for expert in range(len(row)) if expert // width in best]
        chosen.append(sorted(allowed, key=row.__getitem__, reverse=True)[:count])
    experts = torch.tensor(chosen)
    return experts, scale * F.normalize(logits.gather(1, experts).sigmoid(), p=1)


@task(
    inputs={
        "logits": f32("T E", "clear_choices(bias, G, P, K)"),
        "bias": f32("E", "gaussian(0.1)"),
        "groups": "G",
        "kept": "P",
        "count": "K",
        "scale": 2.5,
    },
    outputs={"experts": i32("T K"), "weights": f32("T K")},
    timed=[{"T": tokens, "E": 256, "G": 8, "P": 4, "K": 8} for tokens in (32768, 16)],  # DeepSeek-V3
    small=[{"T": 131, "E": 35, "G": 5, "P": 2, "K": 3}, {"T": 37, "E": 264, "G": 8, "P": 3, "K": 9}],
    regimes="small large",
    also=[token_by_token],
)
def route_grouped(
    logits: Tensor, bias: Tensor, groups: int, kept: int, count: int, scale: float
) -> tuple[Tensor, Tensor]:
    """Choose the best groups of experts by biased sigmoid scores, and then the K best experts in them.

    The experts come best first, and their weights leave out the bias. Every comparison that decides the
    result has a margin of 10⁻⁵ or more.
    """
    scores = logits.sigmoid()
    experts = within_best_groups(scores + bias, groups, kept)[0].topk(count).indices
    weights = scores.gather(1, experts)
    return experts, scale * weights / weights.sum(-1, keepdim=True)


def router_autograd(d_weights: Tensor, weights: Tensor, experts: Tensor, total: int) -> Tensor:
    logits = weights.new_full((len(weights), total), -20).scatter(1, experts.long(), weights.log())
    return torch.autograd.functional.vjp(
        lambda logits: F.normalize(logits.softmax(-1).gather(1, experts.long()), p=1), logits, d_weights
    )[1]


@task(
    inputs={
        "d_weights": f32("T K"),
        "weights": f32("T K", "gaussian().softmax(-1)"),
        "experts": i32("T K", "choices(E)"),
        "total": "E",
    },
    outputs={"d_logits": bf16("T E")},
    timed=[{"T": 65536, "E": 128, "K": 8}, {"T": 8192, "E": 512, "K": 10}],  # Qwen3 30B; Qwen3-Next
    small=[{"T": 1031, "E": 7, "K": 2}, {"T": 263, "E": 131, "K": 9}],
    regimes="small large zeros hot",
    also=[router_autograd],
)
def route_backward(d_weights: Tensor, weights: Tensor, experts: Tensor, total: int) -> Tensor:
    """Give the gradient of a router's logits from that of its renormalized softmax weights.

    A token's experts are distinct, from 0 to E − 1, and their weights add up to 1.
    """
    d_chosen = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True))
    return weights.new_zeros(len(weights), total).scatter(1, experts.long(), d_chosen)


@task(
    inputs={"affinities": bf16("T E", "normal().softmax(-1)", stored=True), "capacity": "C"},
    outputs={"tokens": i32("E C"), "gates": bf16("E C", stored=True)},
    timed=[{"T": 32768, "E": 64, "C": 1024}, {"T": 4096, "E": 8, "C": 1024}],  # a language model; one image
    small=[{"T": 1031, "E": 7, "C": 294}, {"T": 67, "E": 35, "C": 3}],
    regimes="small shifted zeros",
)
def route_expert_choice(affinities: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    """Let each expert choose its C best tokens.

    The affinities are from 0 to 1, and many are equal.
    """
    gates, tokens = best_first(affinities.T, capacity)
    return tokens, gates


def in_turn(experts: Tensor, total: int, capacity: int) -> tuple[Tensor, Tensor]:
    counts, slots = [0] * total, []
    for expert in experts.T.flatten().tolist():
        slots.append(counts[expert] if counts[expert] < capacity else -1)
        counts[expert] = min(counts[expert] + 1, capacity)
    return torch.tensor(slots).view(-1, len(experts)).T, torch.tensor(counts)


@task(
    inputs={"experts": i32("T K", "choices(E)"), "total": "E", "capacity": "C"},
    outputs={"slots": i32("T K"), "counts": i32("E")},
    # Switch; GShard
    timed=[{"T": 65536, "E": 128, "K": 1, "C": 640}, {"T": 8192, "E": 64, "K": 2, "C": 320}],
    small=[{"T": 1031, "E": 7, "K": 2, "C": 301}, {"T": 37, "E": 131, "K": 9, "C": 3}],
    regimes="hot",
    also=[in_turn],
)
def route_capacity(experts: Tensor, total: int, capacity: int) -> tuple[Tensor, Tensor]:
    """Number each expert's tokens in order, and drop those beyond its capacity.

    A token's experts are distinct, from 0 to E − 1. All first choices come before all second ones. A dropped
    choice gets −1, and is not counted.
    """
    is_chosen = experts.T.flatten() == torch.arange(total, device=experts.device)[:, None]
    slots = (is_chosen.cumsum(1) * is_chosen).sum(0).view(-1, len(experts)).T - 1
    return slots.where(slots < capacity, -1), is_chosen.sum(1).clamp(max=capacity)


def routing_map(draw: Draw, count: int) -> Tensor:
    tokens, experts = draw.shape
    chosen = draw.of(tokens, count)
    nothing = torch.zeros(tokens, experts, dtype=torch.bool, device=draw.device)
    return nothing.scatter(1, choices(chosen, experts), chosen.flags(0.9))


def nonzero_static(mask: Tensor, room: int) -> tuple[Tensor, Tensor]:
    return torch.nonzero_static(mask.T, size=room, fill_value=-1)[:, 1], F.pad(mask.sum(0).cumsum(0), (1, 0))


@task(
    inputs={"mask": boolean("T E", "routing_map(K)"), "room": "T*K"},
    outputs={"tokens": i32("T*K"), "starts": i32("E+1")},
    timed=[{"T": 65536, "E": 128, "K": 8}, {"T": 4096, "E": 256, "K": 8}],  # Qwen3 30B; DeepSeek-V3
    small=SHAPES,
    regimes="hot lowest highest",
    peers=[nonzero_static],
)
def route_map_to_indices(mask: Tensor, room: int) -> tuple[Tensor, Tensor]:
    """Turn a token-by-expert mask into each expert's list of tokens, end to end, and where each list starts.

    A token has at most K experts. Each list rises, and after the last one comes −1.
    """
    is_set, places = best_first(mask.T.flatten().int(), room)
    return torch.where(is_set == 1, places % len(mask), -1), F.pad(mask.sum(0).cumsum(0), (1, 0))


def replica_table(draw: Draw, slots: int) -> Tensor:
    """Every expert has a slot, and the spare ones go to a few experts."""
    experts, most = draw.shape
    every = torch.arange(experts, device=draw.device)
    crowded = draw.of(experts).distinct(experts)[
        draw.of(slots - experts).integers((slots - experts + 1) // 2)
    ]
    is_own = torch.cat([every, crowded])[draw.of(slots).distinct(slots)] == every[:, None]
    is_real, places = best_first(is_own.int(), most)
    return places.where(is_real == 1, -1)


def counts_in(_: Draw, table: Tensor) -> Tensor:
    return (table >= 0).sum(1)


@task(
    inputs={
        "experts": i32("T K", "choices(E)"),
        "replicas": i32("E P-E+1", "replica_table(P)"),
        "replica_counts": i32("E", "counts_in(replicas)"),
    },
    outputs={"slots": i32("T K")},
    updates={"load": i32("P", "integers(1000)")},
    timed=[{"T": tokens, "K": 8, "E": 256, "P": 288} for tokens in (65536, 128)],  # DeepSeek-V3
    small=[{"T": 331, "K": 2, "E": 7, "P": 12}, {"T": 37, "K": 9, "E": 131, "P": 160}],
    regimes="hot",
    bytes="8*T*K + 8*E",  # of the tables, only what is used
)
def expert_replica_map(
    experts: Tensor, replicas: Tensor, replica_counts: Tensor, load: Tensor
) -> tuple[Tensor, Tensor]:
    """Send each choice to one of its expert's replicas, and add to each replica's load.

    The experts are from 0 to E − 1. A row of `replicas` holds one or more of the P slots, and then −1.
    """
    numbers = torch.arange(experts.numel(), device=experts.device).view_as(experts)
    slots = replicas[experts, numbers % replica_counts[experts]]
    return slots, load.index_add(0, slots.flatten(), torch.ones_like(slots).flatten())


def some_dropped(draw: Draw, experts: int) -> Tensor:
    return choices(draw, experts).where(draw.flags(0.95), -1)


def by_bincount(experts: Tensor, total: int, ranks: int) -> tuple[Tensor, ...]:
    goes_to = F.one_hot(experts // (total // ranks) + 1, ranks + 1)[..., 1:].any(1)
    return goes_to, goes_to.sum(0), experts[experts >= 0].bincount(minlength=total)


@task(
    inputs={"experts": i64("T K", "some_dropped(E)"), "total": "E", "ranks": "R"},
    outputs={"goes_to": boolean("T R"), "rank_counts": i32("R"), "expert_counts": i32("E")},
    timed=[{"T": 16384, "K": 8, "E": 256, "R": 64}, {"T": 128, "K": 8, "E": 256, "R": 8}],  # DeepSeek-V3
    small=[{"T": 331, "K": 2, "E": 6, "R": 3}, {"T": 37, "K": 9, "E": 133, "R": 19}],
    regimes="hot lowest highest",
    also=[by_bincount],
)
def dispatch_layout(experts: Tensor, total: int, ranks: int) -> tuple[Tensor, ...]:
    """Find the ranks that each token goes to, and count the tokens of each rank and each expert.

    A choice is from 0 to E − 1, or −1 for none, and a token chooses no expert twice. R divides E, and each
    rank holds a run of experts. A token goes to a rank once, however many of its experts are there.
    """
    is_chosen = (experts[..., None] == torch.arange(total, device=experts.device)).any(1)
    goes_to = is_chosen.unflatten(1, (ranks, -1)).any(-1)
    return goes_to, goes_to.sum(0), is_chosen.sum(0)


def skewed_logits(draw: Draw) -> Tensor:
    sequences, _, experts = draw.shape
    return draw.normal() + draw.of(sequences, 1, experts).normal()


def best_of(draw: Draw, logits: Tensor) -> Tensor:
    return logits.topk(draw.shape[-1]).indices


def by_one_hot(logits: Tensor, experts: Tensor) -> tuple[Tensor, Tensor]:
    shares = F.one_hot(experts.long(), logits.shape[2]).float().mean((1, 2))
    normalizers = logits.amax(-1) - logits.log_softmax(-1).amax(-1)
    return (logits.softmax(-1) @ shares[..., None]).mean((1, 2)) * logits.shape[2], normalizers.square().mean(
        1
    )


@task(
    inputs={"logits": bf16("B T E", "skewed_logits()"), "experts": i32("B T K", "best_of(logits)")},
    outputs={"balance": f32("B"), "z_loss": f32("B")},
    # DeepSeek-V3; OLMoE
    timed=[{"B": 32, "T": 4096, "E": 256, "K": 8}, {"B": 2, "T": 4096, "E": 64, "K": 8}],
    small=[{"B": 5, "T": 331, "E": 7, "K": 2}, {"B": 3, "T": 37, "E": 131, "K": 9}],
    regimes="small large shifted negative zeros",
    also=[by_one_hot],
)
def balance_loss(logits: Tensor, experts: Tensor) -> tuple[Tensor, Tensor]:
    """Give each sequence's load-balancing loss and its router's z-loss.

    The experts are those that were chosen, from 0 to E − 1. The balancing loss is a mean over a token's
    choices, so even routing gives 1.
    """
    chosen = experts.flatten(1).long()
    probabilities = logits.softmax(-1).mean(1)
    return logits.shape[2] * probabilities.gather(1, chosen).mean(1), logits.logsumexp(-1).square().mean(1)
