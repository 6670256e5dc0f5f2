"""Arrays, images and folders give the model's real inputs, or a message."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from cli.tiny import LFS_POINTER
from PIL import Image

import tensmith
from tensmith import TensmithError
from tensmith.cli.calibration.data import read_batches
from tensmith.cli.calibration.selection import Selection
from tensmith.models.subject import Inputs, Subject

pytestmark = [pytest.mark.usefixtures("cli"), pytest.mark.filterwarnings("ignore::UserWarning")]

EXAMPLE = torch.ones(1, 3, 4, 4)
DATA = np.random.default_rng(0).random((5, 3, 4, 4), np.float32)


def read(source, subject=None, **selection):
    subject = subject or Subject(lambda x: x, Inputs((EXAMPLE,), {}), load_image_settings=plain)
    batches = read_batches(Selection(source, **selection), subject, False)
    return np.concatenate([named.batch["x"] for named in batches])


def plain():
    return {"do_normalize": False}


@pytest.mark.parametrize("names", [("input", "target"), ("x", "y"), ("trainImages", "trainLabels")])
def test_targets_are_no_samples(names):
    np.savez("d.npz", **{names[1]: DATA * 100, names[0]: DATA, "mean": DATA[0]})
    np.testing.assert_array_equal(read("d.npz"), DATA)


@pytest.mark.parametrize("noisy", [DATA, DATA.transpose(0, 2, 3, 1)])
def test_arrays_that_could_each_be_the_input_are_refused(noisy):
    np.savez("d.npz", noisy=noisy, clean=DATA)
    with pytest.raises(TensmithError, match=r"'noisy', 'clean'\.\n.*--calibration-field noisy"):
        read("d.npz")


def test_arrays_are_chosen_by_name_or_pattern():
    np.savez("d.npz", DATA, DATA + 1)
    np.testing.assert_array_equal(read("d.npz", fields=("arr_1",)), DATA + 1)
    assert len(read("d.npz", fields=("*",))) == 10
    two = Subject(lambda w, x: x, Inputs((EXAMPLE, EXAMPLE), {}))
    np.testing.assert_array_equal(read("d.npz", two, fields=("arr_1", "arr_0")), DATA)


def save_each(folder, arrays, prefix=""):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, array in enumerate(arrays):
        np.save(f"{folder}/{prefix}{number}.npy", array[None])


@pytest.mark.parametrize(
    ("inputs", "targets", "pattern"),
    [(("d/images", ""), ("d/masks", ""), "images/*"), (("d", "x_"), ("d", "y_"), "X_*")],
)
def test_a_folder_with_targets_needs_a_pattern(inputs, targets, pattern):
    save_each(inputs[0], DATA, inputs[1])
    save_each(targets[0], DATA * 100, targets[1])
    with pytest.raises(TensmithError, match=r"seems to hold targets.*\n.*--calibration-files"):
        read("d")
    np.testing.assert_array_equal(read("d", files=pattern), DATA)


def test_links_are_followed_once_and_never_in_a_circle():
    save_each("d/cats", DATA[:2])
    save_each("store/dogs", DATA[2:])
    save_each("unrelated", DATA)
    for link, target in ("dogs", "../store/dogs"), ("same", "cats"), ("cats/up", "../.."):
        Path("d", link).symlink_to(target)
    np.testing.assert_array_equal(read("d"), DATA)
    Path("d/owls").symlink_to("../unmounted")
    with pytest.raises(TensmithError, match="'d/owls' is broken"):
        read("d")


def save_colour_png(path, values):
    """Pillow writes no colours of 16 bits."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = chunk(b"IHDR", header), chunk(b"IDAT", rows), chunk(b"IEND", b"")
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


@pytest.mark.parametrize("name", ["grey.png", "grey.TIF", "grey.pgm", "colour.png"])
@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_the_depth_of_a_16_bit_image_is_never_guessed(name, bits):
    white = 2**bits - 1
    values = (DATA[0].transpose(1, 2, 0) * white).astype(np.uint16)
    if name.startswith("grey"):
        values[...] = values[..., :1]
        Image.fromarray(values[..., 0]).save(name)
    else:
        save_colour_png(name, values)
    if bits < 16:
        with pytest.raises(TensmithError, match=f"nearly black.\n.*--pixel-max {white} for {bits}"):
            read(name)
    pixels = read(name, pixel_max=white if bits < 16 else None)
    np.testing.assert_allclose(pixels[0], values.transpose(2, 0, 1) / white, atol=1e-6)


def test_values_that_would_be_clipped_are_refused():
    for values, message in (
        (DATA[0, 0] * 255, "values up to 2.*--pixel-max"),
        (DATA[0, 0] - 0.5, "negative values"),
        (np.int32(DATA[0, 0] * 4000 - 1000), "negative values"),
        (DATA[0, 0] * np.nan, "a NaN"),
    ):
        Image.fromarray(values).save("i.tif")
        with pytest.raises(TensmithError, match=message):
            read("i.tif")
    Image.fromarray(DATA[0, 0] * 255).save("i.tif")
    np.testing.assert_allclose(read("i.tif", pixel_max=255)[0, 0], DATA[0, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"do_flip_channel_order": True}, [0.2, 0, 1]),
        ({"image_mean": [0, 0, 0], "image_std": [2] * 3, "include_top": True}, [0.25, 0, 0.05]),
        ({"do_normalize": False, "rescale_offset": True, "rescale_factor": 2 / 255}, [1, -1, -0.6]),
    ],
)
def test_images_are_prepared_as_the_models_files_say(settings, expected):
    Image.new("RGB", (4, 4), (255, 0, 51)).save("i.png")
    subject = Subject(lambda x: x, Inputs((EXAMPLE,), {}), load_image_settings=lambda: settings)
    np.testing.assert_allclose(read("i.png", subject)[0, :, 0, 0], expected, atol=1e-6)


def test_no_input_is_calibrated_on_the_example_alone():
    Image.new("RGB", (4, 4)).save("i.png")
    with pytest.raises(TensmithError, match="nothing for input 'depth'"):
        read("i.png", Subject(lambda x, depth: x, Inputs((EXAMPLE, EXAMPLE), {})))


def test_a_pointer_among_images_is_named():
    Path("d").mkdir()
    Image.new("RGB", (4, 4)).save("d/a.png")
    Path("d/b.png").write_text(LFS_POINTER)
    with pytest.raises(TensmithError, match=r"'d/b\.png' is a Git LFS pointer"):
        read("d")


def test_integers_do_not_wrap_around():
    layer, x = torch.nn.Linear(4, 4), torch.ones(1, 4, dtype=torch.uint8)
    with pytest.raises(TensmithError, match=r"values that uint8 cannot hold"):
        tensmith.compile(
            lambda x: layer(x / 255), x, precision="int8", calibration=[x.long() * 4095]
        )


def test_options_that_would_have_no_effect_are_refused(cli):
    np.save("d.npy", DATA)
    command = "compile", "example:mobilenetv2", "--precision=int8"
    assert "need files as --calibration" in cli.fails(*command, "--pixel-max=4095")
    assert "needs a folder" in cli.fails(*command, "--calibration=d.npy", "--calibration-files=*")
    with pytest.raises(TensmithError, match="are for images"):
        read("d.npy", pixel_max=4095)
