"""The references of recurrent layers, against the code of transformers."""

import pytest
import torch
from task_draws import DOUBLE, SINGLE, assert_agrees, draws, modeling


@pytest.mark.parametrize(
    ("task", "model", "function"),
    [
        ("gated-delta-rule", "qwen3_next", "torch_recurrent_gated_delta_rule"),
        ("kimi-delta-attention", "kimi_linear", "recurrent_kimi_delta_attention"),
    ],
)
def test_a_delta_rule_is_that_of_its_model(task, model, function):
    rule = getattr(modeling(model), function)
    for given, (out, last_state) in draws(task):
        tokens = (x.transpose(0, 1)[None] for x in (given.q, given.k, given.v, given.log_decay, given.beta))
        library, state = rule(*tokens, initial_state=given.state[None], output_final_state=True)
        assert_agrees(out, library[0].transpose(0, 1), SINGLE)
        assert_agrees(last_state, state[0], SINGLE)


def test_gated_delta_step_is_one_token_of_qwen3_next():
    rule = modeling("qwen3_next").torch_recurrent_gated_delta_rule
    for given, (out, states) in draws("gated-delta-step"):
        token = (x[:, None] for x in (given.q, given.k, given.v, given.log_decay, given.beta))
        library, state = rule(*token, initial_state=given.states[given.slots], output_final_state=True)
        assert_agrees(out, library[:, 0], SINGLE)
        assert_agrees(states[given.slots], state, SINGLE)


def test_mlstm_is_the_recurrence_of_xlstm():
    recur = modeling("xlstm").mlstm_recurrent_sequence_native
    for given, out in draws("mlstm"):
        tokens = (x[None] for x in (given.q, given.k, given.v, given.input_gate, given.forget_gate))
        assert_agrees(out, recur(*tokens, eps=0, dtype_state=torch.float64)[0], 1e-11)


def test_linear_recurrence_is_the_scan_of_recurrent_gemma():
    scan = modeling("recurrent_gemma").RecurrentGemmaRglru._rnn_scan
    for given, h in draws("linear-recurrence"):
        library, _ = scan(None, given.x, given.a, torch.tensor(False), given.first, torch.float64)
        assert_agrees(h, library, DOUBLE)


def mamba_scan(x, dt, a, b, c, skip):
    return modeling("mamba").mamba_selective_scan(x.mT, dt.mT, a, b.mT, c.mT, skip).mT


def test_selective_scan_is_that_of_mamba():
    for given, y in draws("selective-scan"):
        assert_agrees(y, mamba_scan(**vars(given)), DOUBLE)


def test_selective_scan_backward_is_the_gradient_of_mamba():
    for given, gradients in draws("selective-scan-backward"):
        inputs = given.x, given.dt, given.a, given.b, given.c, given.skip
        _, expected = torch.autograd.functional.vjp(mamba_scan, inputs, given.d_y)
        for gradient, library in zip(gradients, expected, strict=True):
            assert_agrees(gradient, library, SINGLE)


def test_selective_state_step_is_that_of_mamba_2():
    update = modeling("mamba2").mamba2_selective_state_update
    for given, (y, states) in draws("selective-state-step"):
        state, dt, a = given.states[given.slots], given.dt[..., None], given.a[:, None, None]
        skip, bias = given.skip[:, None], given.dt_bias[:, None]
        assert_agrees(y, update(state, given.x, dt, a, given.b, given.c, skip, bias, True), SINGLE)
        assert_agrees(states[given.slots], state, SINGLE)


def mamba_2_chunks(given, c, **options):
    """Each chunk is a sequence, with the rate from which the task drew its running sums."""
    rates = given.logs[0, :, 0] / given.dt[0, :, 0]
    return modeling("mamba2").mamba2_chunk_scan(
        given.x, given.dt.mT, rates, given.b, c, given.x.shape[1], return_final_states=True, **options
    )


def test_ssd_chunk_state_is_that_of_mamba_2():
    for given, states in draws("ssd-chunk-state"):
        assert_agrees(states, mamba_2_chunks(given, given.b)[1], SINGLE)


def test_ssd_chunk_output_is_that_of_mamba_2():
    for given, y in draws("ssd-chunk-output"):
        assert_agrees(y, mamba_2_chunks(given, given.c, D=given.skip, initial_states=given.states)[0], SINGLE)
