"""The references of samplers, routers and quantizers, against other libraries' code."""

from types import SimpleNamespace

import pytest
import torch
from task_draws import DOUBLE, SINGLE, assert_agrees, draws, from_transformers, modeling


def warped(name, scores, settings):
    """Each row has a setting of its own."""
    warper = getattr(from_transformers("generation.logits_process"), f"{name}LogitsWarper")
    rows = zip(scores.split(1), settings.tolist(), strict=True)
    return torch.cat([warper(setting)(None, row) for row, setting in rows])


def nucleus_with_ties(scores, top_p):
    """The library's top-p cuts between equal tokens. The tasks promise to keep them, as its top-k does."""
    return warped("TopK", scores, warped("TopP", scores, top_p).isfinite().sum(-1))


def token_at(probs, uniforms):
    return (probs.cumsum(-1) <= uniforms[..., None]).sum(-1)


def test_top_p_renormalize_is_the_warper_of_transformers_with_its_ties():
    for given, kept in draws("top-p-renormalize"):
        library = nucleus_with_ties(given.probs.log(), given.top_p).softmax(-1)
        assert torch.equal(kept > 0, library > 0)
        assert_agrees(kept, library, SINGLE)


def test_sample_top_k_top_p_draws_from_the_warpers_of_transformers():
    for given, tokens in draws("sample-top-k-top-p"):
        scores = warped("TopK", warped("Temperature", given.logits, given.temperatures), given.top_k)
        probs = nucleus_with_ties(scores, given.top_p).softmax(-1)
        assert tokens.tolist() == token_at(probs, given.uniforms).tolist()


def test_sample_categorical_is_the_quantile_of_scipy():
    discrete = pytest.importorskip("scipy.stats").rv_discrete
    for given, tokens in draws("sample-categorical"):
        probs = warped("Temperature", given.logits, given.temperatures).softmax(-1)
        for token, row, uniform in zip(tokens.tolist(), probs.numpy(), given.uniforms.tolist(), strict=True):
            assert token == discrete(values=(range(len(row)), row)).ppf(uniform)


def test_speculative_accept_is_the_speculative_sampling_of_transformers(monkeypatch):
    sample = from_transformers("generation.utils")._speculative_sampling
    for given, (tokens, counts) in draws("speculative-accept"):
        for row, count in enumerate(counts.tolist()):
            proposed, draft, target = (x[row, None] for x in (given.proposed, given.draft, given.target))
            coins, uniform = given.coins[row], given.uniforms[row, None]
            with monkeypatch.context() as patch:  # the task's random numbers replace the library's
                patch.setattr(torch, "rand_like", lambda _, coins=coins: coins)
                patch.setattr(torch, "multinomial", lambda p, at=uniform, **_: token_at(p, at)[:, None])
                library, _ = sample(proposed.long(), draft.log(), proposed.shape[1], target.log())
            assert tokens[row, :count].tolist() == library[0].tolist()


def test_route_grouped_is_the_router_of_deepseek_v3():
    deepseek = modeling("deepseek_v3")
    for given, (experts, weights) in draws("route-grouped"):
        total = len(given.bias)
        config = SimpleNamespace(
            hidden_size=total,
            num_local_experts=total,
            num_experts_per_tok=given.count,
            n_group=given.groups,
            topk_group=given.kept,
            routed_scaling_factor=given.scale,
            norm_topk_prob=True,
        )
        router = deepseek.DeepseekV3TopkRouter(config)
        torch.nn.init.eye_(router.weight)
        router.e_score_correction_bias.copy_(given.bias)
        _, shares, chosen = router(given.logits)
        (experts, order), (chosen, library_order) = experts.sort(), chosen.sort()  # it leaves them unsorted
        assert experts.tolist() == chosen.tolist()
        assert_agrees(weights.gather(1, order), shares.gather(1, library_order), SINGLE)


def test_route_softmax_is_the_router_of_mixtral():
    # It ranks probabilities, which large logits would round to zero.
    for given, (experts, weights) in draws("route-softmax", without=["large"]):
        total = given.logits.shape[1]
        config = SimpleNamespace(hidden_size=total, num_local_experts=total, num_experts_per_tok=given.count)
        router = modeling("mixtral").MixtralTopKRouter(config)
        torch.nn.init.eye_(router.weight)
        _, shares, chosen = router(given.logits.float())
        # Of equal logits it may choose any.
        assert torch.equal(given.logits.gather(1, experts.long()), given.logits.gather(1, chosen))
        assert_agrees(weights, shares, SINGLE)


def test_balance_loss_is_that_of_switch_transformers():
    switch = modeling("switch_transformers")
    for given, (balance, z_loss) in draws("balance-loss"):
        for sequence, (logits, experts) in enumerate(zip(given.logits, given.experts, strict=True)):
            # Switch takes one expert for each token, so the task's loss is the mean over its K choices.
            losses = [
                switch.load_balancing_loss_func(logits.softmax(-1)[None], one[None]) for one in experts.T
            ]
            assert_agrees(balance[sequence], torch.stack(losses).mean(), SINGLE)
            assert_agrees(z_loss[sequence], switch.router_z_loss_func(logits[None]), SINGLE)


def test_vector_quantize_is_the_residual_quantizer_of_encodec():
    for given, codes in draws("vector-quantize"):
        stages, size, width = given.codebooks.shape
        config = SimpleNamespace(num_quantizers=stages, codebook_size=size, codebook_dim=width, frame_rate=1)
        quantizer = modeling("encodec").EncodecResidualVectorQuantizer(config)
        for layer, book in zip(quantizer.layers, given.codebooks, strict=True):
            layer.codebook.embed = book
        assert codes.tolist() == quantizer.encode(given.x.T[None])[:, 0].T.tolist()


@pytest.mark.parametrize(
    ("task", "block"),
    [("quantize-tensor", (None, None)), ("quantize-token", (1, None)), ("quantize-tile", (128, 128))],
)
def test_a_cast_to_fp8_is_that_of_transformers(task, block):
    quantizer = from_transformers("integrations.finegrained_fp8").Fp8Quantize
    # The tasks give the largest magnitude a floor, where the library gives zeros a scale of 1.
    for given, (codes, scales) in draws(task, without=["tiny", "zeros"]):
        rows, columns = given.x.shape
        height, width = block[0] or rows, block[1] or columns
        config = SimpleNamespace(weight_block_size=(height, width), scale_fmt="float")
        whole_blocks = torch.nn.functional.pad(given.x, (0, -columns % width, 0, -rows % height))
        library = quantizer(SimpleNamespace(quantization_config=config)).convert({"x": whole_blocks})
        assert_agrees(scales.flatten(), library["x_scale_inv"].flatten(), SINGLE)
        steps = codes.view(torch.uint8).int() - library["x"].view(torch.uint8)[:rows, :columns]
        # It multiplies by a reciprocal, so a tie may round the other way.
        assert steps.abs().max() <= 1
        assert steps.count_nonzero() <= 0.01 * steps.numel()


def test_gemv_microscaled_reads_weights_as_transformers_unpacks_mxfp4():
    unpack = from_transformers("integrations.mxfp4").convert_moe_packed_tensors
    for given, y in draws("gemv-microscaled"):
        weight = unpack(given.codes[None], given.scales[None], dtype=torch.float64)[0]
        assert_agrees(y, given.x @ weight, DOUBLE)


def test_quantize_nvfp4_rounds_as_kolibri_does():
    unpack = from_transformers("integrations.mxfp4").convert_moe_packed_tensors
    for given, (codes, scales) in draws("quantize-nvfp4"):
        values = unpack(codes.view(torch.uint8)[None], torch.full(scales.shape, 127)[None])[0].T
        restored = values.view_as(given.x) * scales.double()[..., None]
        library = modeling("kolibri1_1").nvfp4_fake_quantize(given.x / given.global_scale)
        assert_agrees(restored, library, DOUBLE)
