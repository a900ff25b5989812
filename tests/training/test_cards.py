import os
from pathlib import Path

import pytest
import torch

from ablations import UserError, load_config
from ablations.training.cards import Card, may_use_gpus, trouble_with
from ablations.training.hardware import Hardware

V100, H100 = Card("Tesla V100", 580, 7.0), Card("H100", 580, 9.0)


@pytest.mark.parametrize(
    ("card", "cuda", "is_available", "cause", "wheels"),
    [
        (V100, "13.0", True, "has dropped cards of that age", "cu126"),
        (H100._replace(driver=550), "13.0", False, "needs driver 580, not 550", "cu126"),
        (Card("P100", 470, None), "13.0", False, "needs driver 580, not 470", "cu126"),
        (H100, None, False, "for the CPU alone", "cu130"),
        (Card("B200", 570, 10.0), "12.6", True, "update the driver to 580 and run", "cu130"),
    ],
)
def test_a_card_that_torch_cannot_use_gets_its_cause_and_cure(
    card, cuda, is_available, cause, wheels
):
    trouble = trouble_with(card, "2.13.0+local", cuda, is_available)
    assert cause in trouble
    assert trouble.endswith(f"torch==2.13.0 --index-url https://download.pytorch.org/whl/{wheels}")


@pytest.mark.parametrize(("card", "cuda"), [(H100, "13.0"), (V100._replace(driver=550), "12.6")])
def test_a_card_that_works_is_no_trouble(card, cuda):
    assert trouble_with(card, "2.13.0", cuda, True) is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this machine's card")
def test_the_cpu_is_not_chosen_silently_beside_a_card(workdir, monkeypatch, caplog):
    Path("nvidia-smi").write_text("#!/bin/sh\necho 'Tesla V100-SXM2-16GB, 535.104.05, 7.0'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{workdir}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not may_use_gpus("auto")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert (may_use_gpus("cpu"), caplog.text) == (False, "")
    assert not may_use_gpus("auto")
    assert "using the CPU: torch cannot use this machine's Tesla V100-SXM2-16GB" in caplog.text
    with pytest.raises(UserError, match=r"pip install .*cu126"):
        may_use_gpus("cuda")
    with pytest.raises(UserError, match=r"pip install .*cu126"):  # as on a cluster's node
        Hardware.set_up(load_config("toy"), "cuda", 1)
