from pathlib import Path

import numpy as np
import pytest
import torch
from networks import images, relative
from PIL import ExifTags, Image

import tensmith
from tensmith.cli.calibration.data import read_batches
from tensmith.cli.calibration.selection import Selection
from tensmith.models.subject import Inputs, Subject

pytestmark = pytest.mark.usefixtures("cli")

COMPILE = ("compile", "net.py:build", "--precision", "int8", "--calibration")


@pytest.fixture
def model(write):
    text = """
        def build():
            torch.manual_seed(0)
            layers = torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Conv2d(8, 4, 1)
            return torch.nn.Sequential(*layers), torch.randn(1, 3, 16, 16)
    """
    write("net.py", text)
    scope = {}
    exec(Path("net.py").read_text(), scope)
    return scope["build"]()[0]


def result_on(x):
    return tensmith.load("net.tsm")(x.numpy())


def test_arrays_in_any_arrangement_give_one_model(cli, model):
    data, x = images(9, 16).numpy(), images(1, 16)
    np.save("all.npy", data)
    np.save("stacked.npy", data[:, None].astype(float))
    np.savez("labelled.npz", labels=np.arange(9), pictures=data)
    Path("folder").mkdir()
    for number, image in enumerate(data):
        np.save(f"folder/{number}.npy", image)
    results = []
    for source in ("all.npy", "stacked.npy", "labelled.npz", "folder"):
        assert "on 1 sample kept from calibration" in cli.succeeds(*COMPILE, source)
        results.append(result_on(x))
    assert relative(results[0], model(x)) < 0.03
    assert all(np.array_equal(results[0], other) for other in results)


def test_random_data_warns_and_the_report_ranks_modules(cli, model):
    out = cli.succeeds(*COMPILE, "random", "--report", "--verify", "--keep-float", "0")
    assert "accuracy will suffer" in out
    assert "int8  2" in out and "int8  0" not in out and "Verified in float32" in out


def test_precisions_that_need_no_data(cli, model):
    out = cli.succeeds("bench", "net.py:build", "--precision", "bf16", "--report")
    assert "on the example" in out and "bf16  2" in out


def test_max_error_is_met_or_nothing_is_written(cli, model):
    assert "the closest" in cli.fails(*COMPILE, "random", "--max-error", "1e-9")
    cli.succeeds("compile", "net.py:build", "--calibration", "random", "--max-error", "0.005")
    x = torch.randn(1, 3, 16, 16)
    assert relative(result_on(x), model(x)) < 0.006


def test_bad_data_names_its_file(cli, model):
    with_nan = np.ones((4, 3, 16, 16), np.float32)
    with_nan[2, 0, 0, 0] = np.nan
    np.save("nan.npy", with_nan)
    np.save("none.npy", with_nan[:0])
    np.save("small.npy", with_nan[:2, :, :8])
    np.savez("none.npz")
    Path("cut.npy").write_bytes(Path("nan.npy").read_bytes()[:300])
    Path("notes.txt").write_text("words")
    Path("empty").mkdir()
    Path("broken").mkdir()
    Path("broken/a.jpg").write_text("words")
    for source, message in {
        "nan.npy": "'nan.npy', row 2: input 'input' holds a NaN",
        "none.npy": "'none.npy' is empty",
        "none.npz": "'none.npz' is empty",
        "small.npy": "'small.npy' has the shape 2x3x8x16, but input 'input' takes 1x3x16x16",
        "cut.npy": "'cut.npy': it is damaged",
        "notes.txt": "'notes.txt' is not an .npy",
        "empty": "'empty' has no images",
        "broken": "broken/a.jpg",
        "missing": "no file or folder 'missing'",
    }.items():
        assert message in cli.fails(*COMPILE, source)
    assert "need a lower precision" in cli.fails("compile", "net.py:build", "--report")


def batches_of(subject, source, **options):
    return [named.batch for named in read_batches(Selection(source, **options), subject, False)]


def test_images_are_read_as_they_look(cli, model):
    """Each shows black above grey, once it is upright and cut to a square."""
    grey = np.zeros((40, 40), np.uint8)
    grey[20:] = 128
    image, folder = Image.fromarray(grey), Path("photos")
    (folder / "trip").mkdir(parents=True)
    image.save(folder / "grey.PNG")
    image.convert("P").save(folder / "palette.gif")
    image.convert("CMYK").resize((99, 99)).save(folder / "trip" / "print.JPG", quality=99)
    Image.fromarray(grey.astype(np.uint16) * 257).save(folder / "deep.png")
    Image.fromarray(np.pad(grey, [(0, 0), (30, 30)], constant_values=255)).save(folder / "wide.bmp")
    Image.merge("RGBA", [image.point(lambda _: 0)] * 3 + [image.point(lambda x: 255 - x)]).save(
        folder / "alpha.webp", lossless=True
    )
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.rotate(90).save(folder / "turned.jpeg", exif=exif, quality=99)
    for name in ("Thumbs.db", ".DS_Store", "._grey.PNG", "cut.jpg"):
        (folder / name).write_text("no image")

    subject = Subject(model, Inputs((torch.ones(1, 3, 16, 16),), {}))
    with pytest.warns(UserWarning):
        batches = batches_of(subject, "photos", pixel_mean=(0.5,), pixel_std=(0.25,))
    assert len(batches) == 7
    for batch in batches:
        np.testing.assert_allclose(batch["input"][0, :, :7, 1:-1], -2, atol=0.05)
        np.testing.assert_allclose(batch["input"][0, :, 9:, 1:-1], 0, atol=0.05)
    out = cli.succeeds(*COMPILE, "photos")
    assert "Thumbs.db" in out and "cut.jpg" in out and "--pixel-mean 0.485,0.456,0.406" in out
