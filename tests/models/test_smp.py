import sys

import pytest
from pydantic import ValidationError

from surg.errors import UserError
from surg.models.settings import ModelSettings
from surg.recipes.model_recipe import check_model


def test_a_misspelt_decoder_is_refused():
    with pytest.raises(ValidationError, match=r"Did you mean 'smp\.unet'"):
        ModelSettings(decoder="smp.unt")


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "segmentation_models_pytorch", None)
    with pytest.raises(UserError, match=r"smp\.fpn needs .* install segmentation-models-pytorch"):
        check_model(ModelSettings(decoder="smp.fpn"), (32, 32), {})


def test_its_deeplabs_take_three_rates():
    with pytest.raises(UserError, match=r"model\.aspp_rates: .* three"):
        check_model(ModelSettings(decoder="smp.deeplabv3", aspp_rates=(2, 4)), (32, 32), {})
