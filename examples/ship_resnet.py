"""From a published ResNet-50 to an int8 file that classifies photographs without PyTorch.

    python examples/ship_resnet.py build resnet.tsm photos/*.jpg   # needs the hf extra
    python examples/ship_resnet.py run resnet.tsm cat.jpg          # needs only the images extra
    tensmith view resnet.hatchet

Calibrate on a few dozen photographs like those that the model will see.
"""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import tensmith
from tensmith import profiler

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def pixels_of(photograph):
    """As the model was trained: the middle 224 pixels of 256."""
    upright = ImageOps.exif_transpose(Image.open(photograph))
    if upright.mode.startswith(("I", "F")):  # Pillow would clip its values to a byte.
        sys.exit(f"{photograph} has more than 8 bits in a pixel")
    image = ImageOps.fit(upright.convert("RGB"), (256, 256))
    middle = np.asarray(image, np.float32)[16:240, 16:240] / 255
    return ((middle - MEAN) / DEVIATION).transpose(2, 0, 1)[None]


def build(path, *photographs):
    import torch
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    batches = [torch.from_numpy(pixels_of(photograph)) for photograph in photographs]
    fast = tensmith.compile(model, batches[:1], precision="int8", calibration=batches)
    print(fast.report())
    fast.save(path)
    Path(path).with_suffix(".json").write_text(json.dumps(model.config.id2label))


def run(path, *photographs):
    model, labels = tensmith.load(path), json.loads(Path(path).with_suffix(".json").read_text())
    model(pixels_of(photographs[0]))  # A first call also reads the file.
    profiler.start(Path(path).with_suffix(""))
    for photograph in photographs:
        with profiler.scope("decode"):
            pixels = pixels_of(photograph)
        with profiler.scope("classify"):
            logits = model(pixels)["logits"]
        print(f"{photograph}: {labels[str(logits.argmax())]}")
    profiler.finalize()


if __name__ == "__main__":
    if len(sys.argv) < 4 or sys.argv[1] not in ("build", "run"):
        sys.exit(__doc__)
    (build if sys.argv[1] == "build" else run)(*sys.argv[2:])
