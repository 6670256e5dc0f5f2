"""Saves a classifier with its resizing, normalisation and top-k as one file.

    python examples/image_to_labels.py [MODEL] [classifier.tsm]

MODEL is a transformers classifier of 224-pixel images, by default microsoft/resnet-50. The file
takes a decoded photograph of any size, height x width x 3 bytes, and needs only NumPy to run.
"""

import sys

import torch
import torch.nn.functional as F
import transformers
from torch.export import Dim

import tensmith


class Labeller(torch.nn.Module):
    def __init__(self, classifier, mean, deviation):
        super().__init__()
        self.classifier = classifier
        self.register_buffer("mean", torch.tensor(mean)[:, None, None])
        self.register_buffer("deviation", torch.tensor(deviation)[:, None, None])

    def forward(self, photograph):
        pixels = F.interpolate(photograph.permute(2, 0, 1)[None] / 255, (224, 224), mode="bilinear")
        logits = self.classifier((pixels - self.mean) / self.deviation).logits[0]
        chances, classes = logits.softmax(0).topk(5)
        return {"classes": classes, "chances": chances}


def main(name="microsoft/resnet-50", path="classifier.tsm"):
    classifier = transformers.AutoModelForImageClassification.from_pretrained(name)
    settings, _ = transformers.BaseImageProcessor.get_image_processor_dict(name)
    model = Labeller(classifier, settings["image_mean"], settings["image_std"]).eval()
    sides = {0: Dim("height", max=8192), 1: Dim("width", max=8192)}
    example = torch.randint(256, (480, 640, 3), dtype=torch.uint8)
    tensmith.compile(model, (example,), dynamic_shapes=(sides,)).save(path)

    other = torch.randint(256, (333, 500, 3), dtype=torch.uint8)
    labels = tensmith.load(path)(other.numpy())
    with torch.no_grad():
        torch.testing.assert_close(torch.from_numpy(labels["chances"]), model(other)["chances"])
    for number, chance in zip(labels["classes"], labels["chances"], strict=True):
        print(f"{chance:6.1%}  {classifier.config.id2label[int(number)]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
