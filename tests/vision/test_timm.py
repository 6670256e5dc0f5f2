"""timm's models, by their names on the hub."""

import numpy as np
import pytest
import timm
import torch
from hub import skipping_without_hub
from PIL import Image

from tensmith.cli import main
from tensmith.tasks import Classifier

NAME = "timm/resnet18.a1_in1k"


@pytest.mark.parametrize("is_command", [False, True])
def test_a_timm_model_classifies_as_timm_does(is_command, tmp_path):
    with skipping_without_hub():
        model = timm.create_model(f"hf_hub:{NAME}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8)
    images = [Image.fromarray(pixels).resize(size) for size in ((333, 517), (401, 230))]
    with torch.no_grad():
        wanted = model(torch.stack(list(map(prepare, images)))).softmax(1).numpy()
    if is_command:
        assert main(["compile", NAME, "-o", str(tmp_path / "resnet.tsm")]) == 0
    ours = Classifier(tmp_path / "resnet.tsm" if is_command else NAME)
    np.testing.assert_allclose(ours.scores(images), wanted, atol=1e-5)
    assert ours.labels[0].startswith("tench")
