"""Small models that return their loss, and their training in eager."""

import copy

import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close


class Classifier(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x, labels):
        logits = self.layers(x)
        return logits, F.cross_entropy(logits, labels)


def perceptron(*between):
    return Classifier(nn.Linear(6, 20), *between, nn.Tanh(), nn.Linear(20, 3))


def rows(count=8):
    return torch.randn(count, 6), torch.randint(3, (count,))


def convolutional():
    return Classifier(
        *(nn.Conv2d(3, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.MaxPool2d(3, 2, 1), nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.Conv2d(16, 24, 1)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 3)),
    )


def images(count=4):
    return torch.randn(count, 3, 17, 16), torch.randint(3, (count,))


def published(kind, **changes):
    """One of transformers' architectures, and a function of the batch's size for its arguments."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    sizes |= {"num_hidden_layers": 1, **changes}
    if kind == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    elif kind == "vit":
        config = transformers.ViTConfig(image_size=32, patch_size=8, **sizes)
    elif kind == "bert":
        config = transformers.BertConfig(vocab_size=50, max_position_embeddings=32, **sizes)
    else:
        config = transformers.LlamaConfig(
            vocab_size=50, num_key_value_heads=2, tie_word_embeddings=True, use_cache=False, **sizes
        )
    heads = {"bert": transformers.AutoModelForMaskedLM, "llama": transformers.AutoModelForCausalLM}

    def arguments(count):
        if kind not in heads:
            labels = torch.randint(2, (count,))
            return {"pixel_values": torch.randn(count, 3, 32, 32), "labels": labels}
        ids, mask = torch.randint(1, 50, (count, 9)), torch.ones(count, 9, dtype=torch.int64)
        mask[0, 6:] = 0
        return {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask == 1, -100)}

    head = heads.get(kind, transformers.AutoModelForImageClassification)
    return head.from_config(config).train(), arguments


def loss_of(result):
    return result["loss"] if isinstance(result, dict) else result[-1]


class Twin:
    """A copy of a model and its optimiser, which eager trains."""

    def __init__(self, model, optimizer, max_grad_norm=None, accumulation_steps=1):
        self._theirs = model, optimizer
        self.model, self.optimizer = copy.deepcopy(self._theirs)
        self._limit, self._count, self._calls = max_grad_norm, accumulation_steps, 0

    def __call__(self, *args, **kwargs):
        loss = loss_of(self.model(*args, **kwargs))
        (loss / self._count).backward()
        self._calls += 1
        if self._calls % self._count == 0:
            if self._limit:
                nn.utils.clip_grad_norm_(self.model.parameters(), self._limit)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss.detach()

    def follow(self, step, *args, **kwargs):
        """One step of each, after which all state must agree."""
        assert_close(loss_of(step(*args, **kwargs)), self(*args, **kwargs), rtol=1e-5, atol=1e-5)
        model, optimizer = self._theirs
        assert_close(model.state_dict(), self.model.state_dict(), rtol=1e-4, atol=1e-5)
        ours, theirs = (x.state_dict()["state"] for x in (optimizer, self.optimizer))
        assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
