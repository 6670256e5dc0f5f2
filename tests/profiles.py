"""Reads what the profiler writes, without any of its code."""

import json
from pathlib import Path

import torch
from torch import nn

TIME = "time (ns)"


class Frame:
    def __init__(self, entry):
        self.name, self.metrics = entry["frame"]["name"], entry["metrics"]
        self.children = {x["frame"]["name"]: Frame(x) for x in entry["children"]}
        assert len(self.children) == len(entry["children"])

    def __getitem__(self, name):
        return self.children[name]

    def walk(self):
        return [self, *(x for child in self.children.values() for x in child.walk())]

    def total(self, metric=TIME):
        return sum(x.metrics.get(metric, 0) for x in self.walk())

    @property
    def steps(self):
        return [x for x in self.walk() if "operators" in x.metrics]


def read(name):
    tree, devices = json.loads(Path(f"{name}.hatchet").read_text())
    assert list(devices) == ["CPU"]
    return Frame(tree)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.squash = nn.Linear(32, 64), nn.Tanh()

    def forward(self, x):
        return self.squash(self.mix(x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = Block(), nn.Linear(64, 16, bias=False)
        self.requires_grad_(False)

    def forward(self, x):
        return self.head(self.block(x))


def rows(count=8):
    return torch.randn(count, 32)
