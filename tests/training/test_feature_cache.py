from functools import partial

import psutil
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from surg.errors import UserError
from surg.training.feature_cache import BUDGET_VARIABLE, FeatureCache, default_budget


def test_spilled_chunks_are_intact_and_hold_no_file_open(home):
    maps = torch.randn(2, 3, 4, 5).bfloat16().contiguous(memory_format=torch.channels_last)
    chunk = (maps, torch.arange(7), torch.empty(2, 0, 4))  # replay has no pastes
    cache, open_before = FeatureCache(0), psutil.Process().num_fds()
    stored = [cache.get(number, lambda: chunk) for number in range(200)]
    assert psutil.Process().num_fds() < open_before + 20
    assert cache.resident_bytes == 0 and not list((home / "scratch").iterdir())
    for spilled in stored:
        torch.testing.assert_close(spilled, chunk, rtol=0, atol=0, check_stride=True)


@settings(derandomize=True, max_examples=20, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.integers(0, 3000), st.lists(st.lists(st.integers(0, 9), max_size=12), max_size=4))
def test_features_stay_within_their_budget_and_come_back_unchanged(budget, stages):
    def chunk(key):
        maps = torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(key))
        return (maps.bfloat16().contiguous(memory_format=torch.channels_last), maps.argmax(1))

    def compute(key):
        computed.append(key)
        return chunk(key)

    cache = FeatureCache(budget)
    for keys in stages:
        cache.begin_stage()
        computed = []
        for key in keys:
            found = cache.get(key, partial(compute, key))
            for cached, fresh in zip(found, chunk(key), strict=True):
                assert torch.equal(cached, fresh) and cached.stride() == fresh.stride()
            assert cache.resident_bytes <= budget
        assert len(computed) == len(set(computed))


@pytest.mark.parametrize("value", ["lots", "nan", "inf"])
def test_a_budget_that_is_not_a_finite_number_is_refused(monkeypatch, value):
    monkeypatch.setenv(BUDGET_VARIABLE, value)
    with pytest.raises(UserError, match=BUDGET_VARIABLE):
        default_budget(torch.device("cpu"))
