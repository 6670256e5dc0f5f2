"""Draws the README's chart from the files that `python -m benchmarks --json` writes."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

ENGINES = {
    "tensmith": ("Tensmith", "#c2410c"),
    "openvino": ("OpenVINO", "#475569"),
    "onnxruntime": ("ONNX Runtime", "#94a3b8"),
    "xnnpack": ("XNNPACK", "#cbd5e1"),
}
NAMES = {
    "mobilenetv2": "MobileNetV2",
    "resnet50": "ResNet-50",
    "minilm": "MiniLM",
    "vit": "ViT-B/16",
    "regnet": "RegNetY-4GF",
    "dinov2": "DINOv2-small",
    "detector": "YOLO-style detector",
    "unet": "U-Net",
    "efficientnet": "EfficientNet-B0",
    "swin": "Swin-T",
    "segformer": "SegFormer-B0",
    "distilbert": "DistilBERT",
    "modernbert": "ModernBERT",
    "lstm": "LSTM",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE.json")
    parser.add_argument("-o", "--output", type=Path, default=Path("docs/speed.svg"))
    arguments, panels = parser.parse_args(), defaultdict(list)
    for path in arguments.files:
        for row in json.loads(path.read_text())["models"]:
            panels[row["precision"]].append(row)

    figure = Figure(figsize=(9, 1.4 + 0.36 * max(map(len, panels.values()))), layout="constrained")
    grid = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (precision, rows) in zip(grid, panels.items(), strict=True):
        for place, (engine, (label, colour)) in enumerate(ENGINES.items()):
            speeds = {
                number + 0.2 * place - 0.3: row["engines"][row["fastest_peer"]]["seconds"]
                / x["seconds"]
                for number, row in enumerate(rows)
                if (x := row["engines"].get(engine)) and not x["failure"]
            }
            bars = axes.barh([*speeds], [*speeds.values()], 0.2, color=colour, label=label)
            if engine == "tensmith":
                axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        axes.set_yticks(range(len(rows)), [NAMES.get(x["model"], x["model"]) for x in rows])
        axes.axvline(1, color="black", linewidth=0.5)
        axes.set(title=precision, ylim=(len(rows) - 0.5, -0.5), xmargin=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *grid[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    figure.supxlabel("Speed, with the fastest peer at 1", fontsize=10)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tensmith"}):
        figure.savefig(arguments.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
