"""The references of activations, attention, rotations and losses, against other libraries' code."""

from types import SimpleNamespace

import pytest
import torch
from task_draws import DOUBLE, SINGLE, assert_agrees, draws, from_transformers, modeling
from torch import nn


def test_clamped_swiglu_is_the_gate_of_gpt_oss():
    gate = modeling("gpt_oss").GptOssExperts._apply_gate
    for given, y in draws("clamped-swiglu"):
        experts = SimpleNamespace(alpha=given.alpha, limit=given.limit)
        assert_agrees(y, gate(experts, given.x.flatten(1)), DOUBLE)


def test_snake_is_the_activation_of_dac():
    for given, y in draws("snake"):
        snake = modeling("dac").Snake1d(len(given.alpha))
        snake.alpha.data = given.alpha[None, :, None]
        assert_agrees(y, snake(given.x), 1e-8)  # it divides by α + 1e-9


def test_squared_relu_is_that_of_transformers():
    activation = from_transformers("activations").ReLUSquaredActivation()
    for given, y in draws("squared-relu"):
        assert_agrees(y, activation(given.x), DOUBLE)


def test_squeeze_excite_scale_is_the_last_step_of_torchvision():
    block = pytest.importorskip("torchvision.ops").SqueezeExcitation(1, 1)
    block.avgpool = block.fc1 = block.activation = block.fc2 = nn.Identity()
    for given, y in draws("squeeze-excite-scale"):
        with block.fc2.register_forward_hook(lambda *_, gate=given.gate: gate[..., None]):
            assert_agrees(y, block(given.x.mT).mT, DOUBLE)


def test_timestep_embedding_is_that_of_pocket_tts():
    for given, embedding in draws("timestep-embedding"):
        sizes = {"frequency_embedding_size": 2 * given.frequencies, "hidden_size": 1}
        config = SimpleNamespace(**sizes, max_period=given.period, hidden_act="linear", rms_norm_eps=0)
        layer = modeling("pocket_tts").PocketTTSTimestepEmbedding(config)
        layer.fc1 = layer.fc2 = layer.norm = nn.Identity()
        # Its frequencies are in float32, and times of up to 1,000 multiply their error.
        assert_agrees(embedding.flatten(1), layer(given.times[:, None]), 5e-5)


def test_sinkhorn_is_that_of_deepseek_v4():
    for given, mixing in draws("sinkhorn"):
        streams = given.logits.shape[1]
        sizes = {"hc_mult": streams, "hidden_size": streams + 2, "hc_sinkhorn_iters": given.rounds}
        layer = modeling("deepseek_v4").DeepseekV4HyperConnection(
            SimpleNamespace(**sizes, hc_eps=given.eps, rms_norm_eps=0)
        )
        layer.input_norm = nn.Identity()
        nn.init.eye_(layer.fn)
        nn.init.zeros_(layer.base)
        nn.init.ones_(layer.scale)
        hidden = nn.functional.pad(given.logits, (0, 0, 2, 0)).view(1, -1, streams, streams + 2)
        assert_agrees(mixing, layer(hidden)[1][0], SINGLE)


def test_rope_table_is_yarn_with_unrounded_ends():
    yarn = from_transformers("modeling_rope_utils").ROPE_INIT_FUNCTIONS["yarn"]
    for given, table in draws("rope-table"):
        parameters = {
            "rope_type": "yarn",
            "rope_theta": given.base,
            "factor": given.stretch,
            "original_max_position_embeddings": given.trained,
            "truncate": False,
        }
        config = modeling("gpt_oss").GptOssConfig(head_dim=2 * given.pairs, rope_parameters=parameters)
        frequencies, scale = yarn(config)
        angles = given.at[:, None] * frequencies.double()
        errors = (torch.complex(*table.double().unbind(1)) - scale * (1j * angles).exp()).abs()
        # Its frequencies are in float32, so an angle's error grows with the angle.
        assert (errors <= SINGLE * (1 + angles)).all()


def llama_rotated(q, k, angles):
    """Heads and angles have their two halves side by side."""
    cos, sin = (half.repeat(1, 2) for half in angles.chunk(2, -1))
    return modeling("llama").apply_rotary_pos_emb(q, k, cos, sin)


def test_rope_is_the_rotation_of_llama():
    for given, results in draws("rope"):
        rotated = llama_rotated(given.q.flatten(2), given.k.flatten(2), given.table[given.at].flatten(1))
        for result, library in zip(results, rotated, strict=True):
            assert_agrees(result.flatten(2), library, DOUBLE)


def test_rope_append_stores_the_keys_that_llama_rotates():
    for given, (new_q, cache) in draws("rope-append"):
        q, k, _ = given.qkv.flatten(2).split([new_q.shape[1], cache.shape[2], cache.shape[2]], 1)
        q, k = llama_rotated(q, k, given.table[given.at].flatten(1))
        assert_agrees(new_q.flatten(2), q, DOUBLE)
        assert_agrees(cache[0, given.slots].flatten(2), k.to(cache.dtype), DOUBLE)


def test_qk_norm_rope_is_the_norm_and_rotation_of_qwen3():
    for given, results in draws("qk-norm-rope"):
        norm = modeling("qwen3").Qwen3RMSNorm(given.q.shape[-1], given.eps)
        q, k = (
            torch.func.functional_call(norm, {"weight": weight}, heads)
            for weight, heads in ((given.q_weight, given.q), (given.k_weight, given.k))
        )
        for result, library in zip(results, llama_rotated(q, k, given.table[given.at]), strict=True):
            assert_agrees(result, library, SINGLE)


def test_rope_multimodal_has_the_sections_of_qwen2_vl():
    qwen = modeling("qwen2_vl")
    for given, results in draws("rope-multimodal"):
        columns = given.q.shape[-1] - given.times - given.rows
        rotary = SimpleNamespace(mrope_section=[given.times, given.rows, columns])
        cos, sin = (
            qwen.Qwen2VLRotaryEmbedding.recomposition_frequencies(rotary, half[given.at])
            for half in given.table.unbind(1)
        )
        rotated = qwen.apply_rotary_pos_emb(given.q.flatten(2), given.k.flatten(2), cos, sin)
        for result, library in zip(results, rotated, strict=True):
            assert_agrees(result.flatten(2), library, DOUBLE)


def eager_attention(model, given, **options):
    heads, tokens, width = given.q.shape
    layer = SimpleNamespace(**vars(given), num_key_value_groups=heads // len(given.k), training=False)
    causal = given.q.new_full((tokens, tokens), -torch.inf).triu(1)
    out, _ = modeling(model).eager_attention_forward(
        layer, given.q[None], given.k[None], given.v[None], causal, scaling=width**-0.5, **options
    )
    return out[0].transpose(0, 1)


def test_attention_sinks_is_the_attention_of_gpt_oss():
    for given, out in draws("attention-sinks"):
        assert_agrees(out, eager_attention("gpt_oss", given), DOUBLE)


def test_attention_softcap_is_the_attention_of_gemma_2():
    for given, out in draws("attention-softcap"):
        assert_agrees(out, eager_attention("gemma2", given, softcap=given.cap), SINGLE)


def test_deformable_attention_is_that_of_deformable_detr():
    attend = modeling("deformable_detr").MultiScaleDeformableAttention()
    for given, out in draws("deformable-attention"):
        shapes = [(given.height * scale, given.width * scale) for scale in (8, 4, 2, 1)]
        library = attend(given.values, None, shapes, None, given.places, given.weights, None)
        assert_agrees(out.flatten(2), library, DOUBLE)


def test_indexer_scores_are_those_of_deepseek_v4():
    score = modeling("deepseek_v4").DeepseekV4IndexerScorer.forward
    unscaled = SimpleNamespace(softmax_scale=1, weights_scaling=1, weights_proj=nn.Identity())
    for given, scores in draws("indexer-scores"):
        assert_agrees(scores, score(unscaled, given.q[None], given.k[None], given.weights[None])[0], SINGLE)


def test_repeat_heads_has_the_order_of_llama():
    for given, repeated in draws("repeat-heads"):
        assert torch.equal(repeated.double(), modeling("llama").repeat_kv(given.heads, given.group))


def test_dice_loss_is_that_of_detr():
    dice = from_transformers("loss.loss_for_object_detection").dice_loss
    for given, (loss, gradient) in draws("dice-loss"):
        total = dice(given.logits.requires_grad_(), given.masks, 1)
        assert_agrees(loss.double().sum(), total, SINGLE)
        assert_agrees(gradient, torch.autograd.grad(total, given.logits)[0], DOUBLE)
