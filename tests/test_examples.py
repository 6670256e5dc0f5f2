"""The programs in `examples/`, and the Python in the README and the manual."""

import re
import runpy
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import soundfile
import torch
import transformers
from hub import skipping_without_hub
from networks import Convnet, Encoder, images, relative, sentences
from oracle import assert_same, eager
from PIL import Image

import tensmith
from tensmith.profiler.hatchet import read_hatchet

ROOT = Path(__file__).parents[1]


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_streaming_fp8():
    error, peak = example("streaming_fp8")["main"]()
    assert 0.01 < error < 0.06 and peak == pytest.approx(1, abs=0.05)


def test_ordering_pass(capsys):
    example("ordering_pass")["main"]()
    assert capsys.readouterr().out.splitlines() == [
        "free: aten.mm.default | aten.add.Tensor aten.mul.Tensor",
        "ordered: aten.add.Tensor | aten.mm.default | aten.mul.Tensor",
    ]


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/kernels/*.py")), ids=lambda x: x.stem)
def test_kernels(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert "agrees with PyTorch" in capsys.readouterr().out


def ship(name, path, data, *arguments):
    """Builds with an example, and gives what it prints when it runs where there is no PyTorch."""
    with skipping_without_hub():
        example(name)["build"](path, *data)
    script = "import runpy, sys; sys.modules['torch'] = None; del sys.argv[0]; "
    script += "runpy.run_path(sys.argv[0], run_name='__main__')"
    command = [sys.executable, "-c", script, ROOT / "examples" / f"{name}.py", "run", path]
    printed = subprocess.check_output([*command, *arguments], text=True)
    assert any("int8#" in x.name for x in read_hatchet(path.with_suffix(".hatchet")).root.walk())
    return printed.splitlines()


@pytest.mark.long
def test_shipping_a_resnet(tmp_path):
    rows, columns = np.indices((300, 400))
    paths = [tmp_path / f"{side}.png" for side in (20, 25, 30, 35)]
    for path in paths:
        side = int(path.stem)
        Image.fromarray((rows // side + columns // side) % 2 == 0).save(path)
    (line,) = ship("ship_resnet", tmp_path / "resnet.tsm", paths, paths[0])
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    logits = model(torch.from_numpy(example("ship_resnet")["pixels_of"](paths[0]))).logits
    assert line.partition(": ")[2] in [
        model.config.id2label[n] for n in logits[0].topk(2)[1].tolist()
    ]


@pytest.mark.long
def test_shipping_a_sentence_encoder(tmp_path):
    corpus, texts = tmp_path / "corpus.txt", ["Shares fell today.", "Knead it, and heat the oven."]
    corpus.write_text("\n".join(" ".join(x.split()[:30]) for x in [*topics.values()][:16]), "utf-8")
    lines = ship("ship_sentence_encoder", tmp_path / "e.tsm", [corpus], "How to bake bread", *texts)
    assert [line.split(maxsplit=1)[1] for line in lines] == texts[::-1]


def python_in(path):
    return re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.S)


PAGES, TUTORIAL = (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))), ROOT / "docs/tutorial.md"
BLOCKS = {
    f"{path.stem}-{number}": code
    for path in PAGES
    for number, code in enumerate(python_in(path))
    if path != TUTORIAL and path.stem not in ("generation", "onnx")  # which have their own tests
    if not re.search(r"tensmith.tasks|trainer.tsm|train_step", code)
}
# Relative errors, for the blocks that leave float32. The rest are judged element by element.
NARROW = {"gpu-0": 0.01, "npu-0": 0.015, "precision-0": 0.02}


def surroundings(code):
    """The names that a block takes for granted."""
    ids, mask = sentences(2)
    batches = [images(1) for _ in range(4)]
    model = Encoder() if "(ids, mask)" in code else Convnet()
    names = {"model": model, "x": images(1), "ids": ids, "mask": mask, "data": None}
    names |= {"loader": batches, "batches": batches, "decode": lambda _: batches[0]}
    if "fast =" not in code and "fast(" in code:
        names["fast"] = tensmith.compile(model, batches[:1])
    return names | {"tensmith": tensmith, "torch": torch}


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.gpu] * (".cuda()" in code)) for x, code in BLOCKS.items()],
)
def test_the_python_in_the_manual(name, tmp_path, monkeypatch, capsys):
    code, script = BLOCKS[name], tmp_path / "manual.py"
    monkeypatch.chdir(tmp_path)
    script.write_text(code, "utf-8")
    names = runpy.run_path(str(script), surroundings(code))
    if name.startswith(("builder", "kernels")):
        assert f"# {capsys.readouterr().out}" in code
        return
    if "profiler" in code:
        assert read_hatchet(tmp_path / "serve.hatchet").root.children["request"].children
    model, fast = names["model"], names["fast"]
    calls = [(names["ids"], names["mask"]), sentences(3, 7)] if "(ids" in code else [(names["x"],)]
    for arguments in calls:
        results = [fast(*arguments), *([names["y"]] if "y" in names else [])]
        for result in results:
            if name in NARROW:
                assert relative(result.cpu(), model(*arguments).cpu()) < NARROW[name]
            else:
                assert_same([np.asarray(result)], eager(model, *arguments))


@pytest.mark.long
def test_the_tasks_in_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (300, 200), "teal").save("cat.jpg")
    soundfile.write("talk.mp3", np.zeros(44_100), 44_100)
    for page in ("README.md", "docs/tasks.md"):
        Path("manual.py").write_text("\n".join(x for x in python_in(ROOT / page) if ".tasks" in x))
        names = runpy.run_path("manual.py")
        assert names["vectors"].shape == (2, 384) and names["scores"][0] > names["scores"][1]
        assert names["label"] and 0 < names["score"] < 1 and names["subtitles"] == ""


def test_the_training_in_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("manual.py").write_text("\n".join(python_in(ROOT / "docs/training.md")), "utf-8")
    names = runpy.run_path("manual.py")
    assert names["model"].weight[0, 0].item() == pytest.approx(3, abs=0.1)
    assert Path("model.safetensors").exists()
    (headline,) = (x for x in python_in(ROOT / "README.md") if "train_step" in x)
    Path("manual.py").write_text(headline, "utf-8")
    names = runpy.run_path("manual.py", names | {"labels": names["x"][:, :1] * 3})
    assert names["loss"] < 0.01


def test_the_tutorial_is_one_program_that_checks_itself(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tutorial.py").write_text("\n".join(python_in(TUTORIAL)), "utf-8")
    assert runpy.run_path("tutorial.py")["second"].state["count"] == 3


def test_the_manual_names_all_of_the_language():
    text = (ROOT / "docs" / "kernels.md").read_text("utf-8")
    assert [name for name in tensmith.language.__all__ if f"`{name}`" not in text] == []
