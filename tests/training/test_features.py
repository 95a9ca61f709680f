import psutil
import torch

from surg.training.features import FeatureCache


def test_spilled_chunks_are_whole_and_hold_no_file_open(home):
    maps = torch.randn(2, 3, 4, 5).bfloat16().contiguous(memory_format=torch.channels_last)
    chunk = (maps, torch.arange(7), torch.empty(2, 0, 4))  # replay has no pastes
    cache, open_before = FeatureCache(0), psutil.Process().num_fds()
    stored = [cache.get(number, lambda: chunk) for number in range(200)]
    assert psutil.Process().num_fds() < open_before + 20
    assert cache.resident_bytes == 0 and not list((home / "scratch").iterdir())
    for spilled in stored:
        torch.testing.assert_close(spilled, chunk, rtol=0, atol=0, check_stride=True)
