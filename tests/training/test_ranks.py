import subprocess
import sys

import torch

from tests.support import ROOT, environment, make_tiny
from tests.training.cases import CASES


def test_two_workers_match_one_for_every_trainer(tmp_path):
    make_tiny()
    for ranks in (1, 2):
        command = [sys.executable, "-m", "tests.training.two_ranks", str(tmp_path)]
        variables = environment(GLOO_SOCKET_IFNAME="lo")
        processes = [
            subprocess.Popen([*command, str(rank), str(ranks)], cwd=ROOT, env=variables)
            for rank in range(ranks)
        ]
        assert [process.wait() for process in processes] == [0] * ranks
    alone, first, second = (
        torch.load(tmp_path / f"{n}.pt") for n in ("0-of-1", "0-of-2", "1-of-2")
    )
    assert {name.split()[0] for name in alone} == set(CASES)
    errors = {}
    for name, gradients in alone.items():
        for single, ours, theirs in zip(gradients, first[name], second[name], strict=True):
            assert torch.equal(ours, theirs), name
            errors[name] = max(float((ours - single).norm() / single.norm()), errors.get(name, 0))
    assert {name: error for name, error in errors.items() if not error < 2e-3} == {}
