"""From logits to tokens. Random numbers are inputs, so that results can be compared."""

import torch
from torch import Tensor
from torch.nn import functional

from nearlight.spec import bf16, f32, i32, task
from nearlight_child.draws import Draw

BATCHES = [{"N": 512, "V": 128256}, {"N": 8, "V": 151936}]  # Llama 3, Qwen3
ROWS = [{"N": 131, "V": 24}, {"N": 17, "V": 1031}, {"N": 3, "V": 8200}]
TOP_K_BATCHES = [case | {"K": 64} for case in BATCHES]
TOP_K_ROWS = [case | {"K": most} for case, most in zip(ROWS, (24, 7, 300), strict=True)]

LOGITS = bf16("N V", "model_logits()")
TEMPERATURES = f32("N", "uniform(0.5, 1.2)")
TOP_K = i32("N", "integers(K).add(1)")


def model_logits(draw: Draw) -> Tensor:
    """As peaked as a language model's, and in steps of 1/16."""
    return draw.normal().mul(64).round().div(16)


def clear_of_edges(draw: Draw, probs: Tensor, least: float = 0.001) -> Tensor:
    """For each row a number at least 1e-4 from all its running sums, so that rounding decides nothing."""
    probs = probs.double()
    likely = probs.where(probs >= 4e-4, 0).cumsum(-1)
    token = torch.searchsorted(likely, draw.uniform(least, 0.999)[:, None] * likely[:, -1:])
    end, width = probs.cumsum(-1).gather(1, token)[:, 0], probs.gather(1, token)[:, 0]
    return end - width * draw.uniform(0.3, 0.7)


def nucleus_masses(draw: Draw, probs: Tensor) -> Tensor:
    return clear_of_edges(draw, probs.sort(descending=True).values, 0.5)


def tempered(logits: Tensor, temperatures: Tensor) -> Tensor:
    return (logits / temperatures[:, None]).softmax(-1)


def drawn(probs: Tensor, uniforms: Tensor) -> Tensor:
    """The first token whose running sum of probabilities exceeds the row's number."""
    return torch.searchsorted(probs.cumsum(-1), uniforms[:, None], right=True)[:, 0]


def normalized(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True)


def best_only(logits: Tensor, top_k: Tensor, most: int) -> Tensor:
    cutoff = logits.topk(most).values.gather(1, top_k[:, None].long() - 1)
    return logits.masked_fill(logits < cutoff, -torch.inf)


def top_k_probs(logits: Tensor, temperatures: Tensor, top_k: Tensor, most: int) -> Tensor:
    return tempered(best_only(logits, top_k, most), temperatures)


def nucleus(probs: Tensor, top_p: Tensor) -> Tensor:
    ranked = probs.sort(descending=True).values
    cutoff = ranked.gather(1, torch.searchsorted(ranked.cumsum(-1), top_p[:, None]))
    return normalized(probs.masked_fill(probs < cutoff, 0))


def torch_argmax(logits: Tensor) -> Tensor:
    return torch.argmax(logits, -1)


@task(
    inputs={"logits": bf16("N V", "scores()")},
    outputs={"tokens": i32("N")},
    # Llama 3, Gemma 3, Qwen3
    timed=[{"N": 1024, "V": 128256}, {"N": 256, "V": 262144}, {"N": 1, "V": 151936}],
    small=[{"N": 131, "V": 24}, {"N": 17, "V": 1031}, {"N": 5, "V": 8200}],
    regimes="tiny huge shifted negative zeros equal sorted reversed",
    peers=[torch_argmax],
)
def greedy_token(logits: Tensor) -> Tensor:
    """Find the first largest logit of each row.

    The logits are finite, and many are equal. 0 and −0 are equal.
    """
    return logits.argmax(-1)


@task(
    inputs={
        "logits": LOGITS,
        "temperatures": TEMPERATURES,
        "uniforms": f32("N", "clear_of_edges(tempered(logits.double(), temperatures))"),
    },
    outputs={"tokens": i32("N")},
    timed=BATCHES,
    small=ROWS,
    regimes="large shifted negative",
)
def sample_categorical(logits: Tensor, temperatures: Tensor, uniforms: Tensor) -> Tensor:
    """Draw a token for each row, by inverting its cumulative distribution at a given number.

    Temperatures are positive. Each number is between 0 and 1, and at least 1e-4 from every running sum.
    """
    return drawn(tempered(logits, temperatures), uniforms)


def with_gumbel_noise(logits: Tensor, temperatures: Tensor, seeds: Tensor) -> Tensor:
    """The hash is in unsigned 32-bit arithmetic."""
    counters = torch.arange(logits.shape[1], device=logits.device)
    bits = (seeds[:, None] - counters * 0x61C88647) & 0xFFFFFFFF
    bits = ((bits ^ (bits >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
    bits = ((bits ^ (bits >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    uniforms = (bits >> 8).to(logits.dtype) / 2**24
    return logits / temperatures[:, None] - (-uniforms.log()).log()


def gumbel_shortfall(logits: Tensor, temperatures: Tensor, seeds: Tensor, tokens: Tensor) -> Tensor:
    scores = with_gumbel_noise(logits, temperatures, seeds)
    is_chosen = tokens[:, None] == torch.arange(logits.shape[1], device=logits.device)
    return (scores.amax(-1) - scores.where(is_chosen, -1e9).amax(-1)).max()


@task(
    inputs={"logits": LOGITS, "temperatures": TEMPERATURES, "seeds": i32("N", "integers(2**31)")},
    outputs={"tokens": i32("N", compare=False)},
    timed=BATCHES,
    small=ROWS,
    regimes="small shifted negative zeros highest",
    check=gumbel_shortfall,
    measures={"shortfall": 2e-4},
)
def sample_gumbel(logits: Tensor, temperatures: Tensor, seeds: Tensor) -> Tensor:
    """Draw a token for each row, as the largest of logit over temperature plus counter-based Gumbel noise.

    Temperatures are positive, and no seed is negative. A uniform number of 0 gives a score of −inf. The
    winners' numbers are often near 1, where a fast logarithm is too coarse.
    """
    return with_gumbel_noise(logits, temperatures, seeds).argmax(-1)


def transformers_top_k(logits: Tensor, top_k: Tensor, most: int) -> Tensor:
    from transformers import TopKLogitsWarper

    rows = zip(logits.split(1), top_k.tolist(), strict=True)
    return torch.cat([TopKLogitsWarper(k)(None, row) for row, k in rows])


@task(
    inputs={"logits": bf16("N V", stored=True), "top_k": TOP_K, "most": "K"},
    outputs={"masked": bf16("N V", stored=True)},
    timed=TOP_K_BATCHES,
    small=TOP_K_ROWS,
    regimes="tiny huge shifted negative zeros lowest highest",
    also=[transformers_top_k],
)
def top_k_mask(logits: Tensor, top_k: Tensor, most: int) -> Tensor:
    """Hide all but each row's own number of best logits.

    `top_k` is from 1 to `most`. The logits are finite, and all that equal the k-th best stay.
    """
    return best_only(logits, top_k, most)


@task(
    inputs={"probs": f32("N V", "model_logits().softmax(-1)"), "top_p": f32("N", "nucleus_masses(probs)")},
    outputs={"kept": f32("N V")},
    timed=[{"N": 256, "V": 128256}, {"N": 8, "V": 151936}],  # Llama 3, Qwen3
    small=ROWS,
    regimes="shifted",
)
def top_p_renormalize(probs: Tensor, top_p: Tensor) -> Tensor:
    """Keep the smallest set of likeliest tokens that holds the mass `top_p`, and rescale it to a sum of 1.

    Each row sums to 1. All tokens that tie with the set's last one stay. `top_p` is between 0 and 1, and at
    least 1e-4 from every running sum of the sorted row.
    """
    return nucleus(probs, top_p)


@task(
    inputs={
        "logits": LOGITS,
        "temperatures": TEMPERATURES,
        "top_k": TOP_K,
        "most": "K",
        "top_p": f32("N", "nucleus_masses(top_k_probs(logits.double(), temperatures, top_k, K))"),
        "uniforms": f32(
            "N",
            "clear_of_edges(nucleus(top_k_probs(logits.double(), temperatures, top_k, K), top_p))",
        ),
    },
    outputs={"tokens": i32("N")},
    timed=TOP_K_BATCHES,
    small=TOP_K_ROWS,
    regimes="large shifted negative lowest highest",
)
def sample_top_k_top_p(
    logits: Tensor, temperatures: Tensor, top_k: Tensor, most: int, top_p: Tensor, uniforms: Tensor
) -> Tensor:
    """Keep each row's k best tokens, then the likeliest of those that hold the mass p, and draw one.

    Temperatures are positive, and `top_k` is from 1 to `most`. Both filters keep all that tie with their last
    token. `top_p` and `uniforms` are between 0 and 1, and at least 1e-4 from every running sum that they are
    compared with. The draw's sums run in the order of the vocabulary.
    """
    return drawn(nucleus(top_k_probs(logits, temperatures, top_k, most), top_p), uniforms)


def shares_between_logits(draw: Draw, temperatures: Tensor) -> Tensor:
    """Each puts the threshold halfway between two of the logits' steps, or on the best logit."""
    return ((0.5 - draw.integers(64)) / 16 / temperatures).exp().clamp(max=1)


def likely_only(probs: Tensor, min_p: Tensor) -> Tensor:
    return normalized(probs.masked_fill(probs < min_p[:, None] * probs.amax(-1, keepdim=True), 0))


def transformers_min_p(logits: Tensor, temperatures: Tensor, min_p: Tensor, uniforms: Tensor) -> Tensor:
    from transformers import MinPLogitsWarper

    rows = zip((logits / temperatures[:, None]).split(1), min_p.tolist(), strict=True)
    kept = [MinPLogitsWarper(share)(None, row) for row, share in rows]  # type: ignore[arg-type]
    return (torch.cat(kept).softmax(-1).cumsum(-1) <= uniforms[:, None]).sum(-1)


@task(
    inputs={
        "logits": LOGITS,
        "temperatures": TEMPERATURES,
        "min_p": f32("N", "shares_between_logits(temperatures)"),
        "uniforms": f32("N", "clear_of_edges(likely_only(tempered(logits.double(), temperatures), min_p))"),
    },
    outputs={"tokens": i32("N")},
    timed=BATCHES,
    small=ROWS,
    regimes="large shifted negative lowest highest",
    also=[transformers_min_p],
)
def sample_min_p(logits: Tensor, temperatures: Tensor, min_p: Tensor, uniforms: Tensor) -> Tensor:
    """Draw among the tokens that reach a share of the best one's probability.

    Temperatures are positive. `min_p` is 1, which keeps the best tokens only, or else a positive share whose
    threshold is at least 1% from every probability. `uniforms` are between 0 and 1, and at least 1e-4 from
    every running sum.
    """
    return drawn(likely_only(tempered(logits, temperatures), min_p), uniforms)


def draft_of(draw: Draw, target: Tensor) -> Tensor:
    return normalized(target[:, :-1] * draw.gaussian(0.5).exp())


def sampled(draw: Draw, probs: Tensor) -> Tensor:
    return (probs / -draw.of(*probs.shape).uniform(0, 0.999999).log()).argmax(-1)


def ratios_of(target: Tensor, draft: Tensor, proposed: Tensor) -> Tensor:
    chosen = proposed[..., None].long()
    return (target.gather(2, chosen) / draft.gather(2, chosen))[..., 0]


def clear_of_ratios(draw: Draw, ratios: Tensor) -> Tensor:
    coins = draw.uniform()
    return coins.where((coins / ratios - 1).abs() > 2e-3, coins / 2)


def verdict(target: Tensor, draft: Tensor, proposed: Tensor, coins: Tensor) -> tuple[Tensor, Tensor]:
    """How many tokens are accepted, and the distribution of the one that follows them."""
    accepted = (coins < ratios_of(target, draft, proposed)).cumprod(-1).sum(-1)
    rows = torch.arange(len(target), device=target.device)
    excess = target[rows, accepted] - functional.pad(draft, (0, 0, 0, 1))[rows, accepted]
    return accepted, normalized(excess.clamp(min=0))


@task(
    inputs={
        "target": f32("B K+1 V", "model_logits().softmax(-1)"),
        "draft": f32("B K V", "draft_of(target)"),
        "proposed": i32("B K", "sampled(draft)"),
        "coins": f32("B K", "clear_of_ratios(ratios_of(target, draft, proposed))"),
        "uniforms": f32("B", "clear_of_edges(verdict(target, draft, proposed, coins)[1])"),
    },
    outputs={"tokens": i32("B K+1"), "counts": i32("B")},
    timed=[{"B": 192, "K": 4, "V": 128256}, {"B": 8, "K": 3, "V": 129280}],  # Llama 3, DeepSeek-V3
    small=[{"B": 67, "K": 5, "V": 24}, {"B": 17, "K": 1, "V": 1031}, {"B": 3, "K": 3, "V": 4100}],
    regimes="shifted",
    bytes="4*B*V + 20*B*K",  # only the position of the last draw needs whole rows
    harmless={"<= in coins < ratios_of(target, draft, proposed)": "no coin is near its ratio"},
)
def speculative_accept(
    target: Tensor, draft: Tensor, proposed: Tensor, coins: Tensor, uniforms: Tensor
) -> tuple[Tensor, Tensor]:
    """Accept draft tokens by their probability ratios, and draw one more at the first refusal or the end.

    The rows of `target` and `draft` sum to 1. Proposed tokens are from 0 to V − 1, and have a positive
    probability in `draft`. `coins` and `uniforms` are between 0 and 1. No coin is within 0.1% of its ratio,
    and no uniform number within 1e-4 of a running sum. After its count of tokens a row holds −1.
    """
    accepted, probs = verdict(target, draft, proposed, coins)
    places = torch.arange(target.shape[1], device=target.device)
    tokens = functional.pad(proposed, (0, 1)).where(
        places != accepted[:, None], drawn(probs, uniforms)[:, None]
    )
    return tokens.where(places <= accepted[:, None], -1), accepted + 1
