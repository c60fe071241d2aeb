"""The scan of the gated delta rule and of Mamba-2, against one token at a time."""

import pytest
import torch
import torch.nn.functional as F

from hpu_specdec.ops import recurrence


def token_by_token(state, tokens):
    outputs, states = [], [state]
    for query, key, value, log_decay, *beta in zip(
        *(p.double().split(1, 2) for p in tokens if p is not None), strict=True
    ):
        state = state.double() * log_decay.exp()
        state = state + key.mT @ (beta[0] * (value - key @ state) if beta else value)
        outputs.append(query @ state)
        states.append(state.float())
    return torch.cat(outputs, 2).float(), states


def some_tokens(width, is_delta, alike=False):
    torch.manual_seed(width)
    queries, keys, values = torch.randn(3, 2, 3, width, 8)
    betas, rates = torch.rand(2, 2, 3, width, 1)
    if alike:
        keys, betas = keys[:, :, :1].expand_as(keys), 1 - betas / 100
    keys = F.normalize(keys, dim=3)
    tokens = recurrence.ScanInputs(queries, keys, values, -rates / 100, betas if is_delta else None)
    return torch.randn(2, 3, 8, 8), tokens


@pytest.mark.parametrize(("width", "alike"), [(1, False), (24, False), (150, False), (128, True)])
@pytest.mark.parametrize("is_delta", [True, False])
def test_chunks_equal_one_token_at_a_time(width, alike, is_delta):
    state, tokens = some_tokens(width, is_delta, alike)
    outputs, states = token_by_token(state, tokens)
    found = recurrence.chunked_scan(state, tokens)
    torch.testing.assert_close(found, (outputs, states[-1]), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("num_committed", range(10))
@pytest.mark.parametrize("is_delta", [True, False])
def test_a_verify_can_be_rolled_back_to_any_token(num_committed, is_delta):
    state, tokens = some_tokens(9, is_delta)
    outputs, states = token_by_token(state, tokens)
    found, updates = recurrence.deferred_scan(state, tokens)
    after = recurrence.apply_updates(
        state, updates, torch.tensor([num_committed, 9 - num_committed])
    )
    expected = torch.stack([states[num_committed][0], states[9 - num_committed][1]])
    torch.testing.assert_close((found, after), (outputs, expected), atol=1e-4, rtol=1e-4)
