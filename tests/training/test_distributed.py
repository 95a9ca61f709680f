import subprocess
import sys

import pytest
import torch

from tests.support import ROOT, environment, make_tiny
from tests.training.cases import CASES

pytestmark = pytest.mark.slow


def test_two_workers_match_one_for_every_trainer(tmp_path):
    make_tiny()
    for rank_count in (1, 2):
        command = [sys.executable, "-m", "tests.training.save_gradients", str(tmp_path)]
        variables = environment(GLOO_SOCKET_IFNAME="lo")
        processes = [
            subprocess.Popen([*command, str(rank), str(rank_count)], cwd=ROOT, env=variables)
            for rank in range(rank_count)
        ]
        assert [process.wait() for process in processes] == [0] * rank_count
    single, rank_0, rank_1 = (
        torch.load(tmp_path / f"{n}.pt") for n in ("0-of-1", "0-of-2", "1-of-2")
    )
    assert {name.split()[0] for name in single} == set(CASES)
    errors = {}
    for name, gradients in single.items():
        for expected, on_0, on_1 in zip(gradients, rank_0[name], rank_1[name], strict=True):
            assert torch.equal(on_0, on_1), name
            relative_error = float((on_0 - expected).norm() / expected.norm())
            errors[name] = max(relative_error, errors.get(name, 0))
    assert {name: error for name, error in errors.items() if not error < 2e-3} == {}
