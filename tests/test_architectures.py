"""Whole models from transformers, built small."""

import runpy
from pathlib import Path

import pytest
import transformers
from oracle import assert_same, eager
from references import arrays_of

import tensmith
from benchmarks import zoo


@pytest.mark.parametrize("name", zoo.ARCHITECTURES)
@pytest.mark.sample(2)
def test_an_architecture_compiles_whole(name):
    model, inputs = zoo.load(name, small=True)
    results = arrays_of(tensmith.compile(model)(**inputs))
    references = eager(lambda: model(**inputs))
    assert references[0].eager.std() > 1e-3
    assert_same(results, references, tolerance=1e-4)


def test_the_example_that_goes_from_bytes_to_labels(tmp_path, capsys):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 9}
    transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes)).save_pretrained(
        tmp_path
    )
    settings = '{"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}'
    (tmp_path / "preprocessor_config.json").write_text(settings)
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "image_to_labels.py"))
    example["main"](str(tmp_path), tmp_path / "m.tsm")
    assert capsys.readouterr().out.count("LABEL_") == 5
