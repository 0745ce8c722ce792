from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import calispan
from tests import models
from tests.helpers import refused

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


@pytest.fixture(autouse=True)
def photos(in_scratch_folder):
    Path("photos/cats").mkdir(parents=True)
    Image.fromarray(PIXELS).save("photos/1.png")


def load(shape, **options):
    model = models.chain(Path("m.tflite"), shape=shape)
    dataset = calispan.open_dataset(
        "photos", model, preprocessing=calispan.Preprocessing(**{"std": 1, **options})
    )
    return calispan.lazy_array(dataset).compute()


def test_ordinary_oddities():
    grey = PIXELS[:, :, 0]
    Image.fromarray(grey).save("photos/2.PNG")
    Image.fromarray(np.dstack([PIXELS, grey])).save("photos/3.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save("photos/10.png", exif=exif)
    Image.fromarray(grey.astype("u2") * 257).save("photos/cats/deep.png")
    for stray in ("labels.csv", "._1.png", "Thumbs.db"):
        Path("photos", stray).write_text("not an image")
    greys = np.dstack([grey] * 3)
    np.testing.assert_array_equal(load((1, 4, 6, 3))[:, 0], [PIXELS, greys, PIXELS, PIXELS, greys])


def test_normalising_channels_and_layout():
    found = load((1, 3, 4, 6), mean=[1, 2, 3], std=2, channels="bgr")
    np.testing.assert_array_equal(
        found[0, 0], ((PIXELS[:, :, ::-1] - [1.0, 2, 3]) / 2).transpose(2, 0, 1)
    )


def test_resizing():
    stretched = Image.fromarray(PIXELS).resize((2, 8), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(load((8, 2, 3))[0], stretched)
    np.testing.assert_array_equal(load((1, 4, 4, 3), resize="crop")[0, 0], PIXELS[:, 1:5])
    assert load((1, None, None, 1)).shape == (1, 1, 4, 6, 1)


def test_an_ambiguous_layout_must_be_named():
    with refused("layout="):
        load((1, 3, 4, 3))
    assert load((1, 3, 4, 3), layout="nchw").shape == (1, 1, 3, 4, 3)


def test_the_command_prints_its_preprocessing(cli, cnn, calib):
    flags = ["--model", cnn, "--mean", "127.5", "--std", "127.5, 127.5, 127.5", "--channels", "BGR"]
    said = cli("record", "photos", *flags, "-o", "r.bin").err
    assert "bilinear stretch to 8x8, BGR, NHWC, (pixel - 127.5) / 127.5,127.5,127.5" in said
    assert "from -1 to 1" in said
    assert "not made of images" in cli("record", calib, *flags, "-o", "s.bin", status=1).err
    assert "std must not be 0" in cli("inspect", "photos", "--std", 0, status=1).err


def test_a_broken_image_is_named_and_can_be_excluded(cnn):
    Path("photos/0.png").write_bytes(Path("photos/1.png").read_bytes()[:60])
    raw = calispan.Preprocessing(std=1)
    with refused(r"0\.png\): cannot decode .* exclude=.0"):
        calispan.record(calispan.open_dataset("photos", preprocessing=raw), cnn)
    rest = calispan.open_dataset("photos", exclude=[0], preprocessing=raw)
    assert len(calispan.record(rest, cnn)) == 1
