"""Each way of resizing beside the library that it imitates."""

import cv2
import numpy as np
import pytest
from PIL import Image

import calispan
from tests import models

PIXELS = np.random.default_rng(0).integers(256, size=(45, 70, 3), dtype=np.uint8)


def read(tmp_path, size, **options):
    Image.fromarray(PIXELS).save("a.png")
    model = models.chain(tmp_path / "m.tflite", shape=(1, *size, 3))
    return calispan.open_dataset(
        "a.png", model, preprocessing=calispan.Preprocessing(std=1, **options)
    ).read(0)[0]


@pytest.mark.parametrize("size", [(12, 16), (100, 90)])
def test_plain_bilinear_is_opencvs(size, tmp_path):
    wanted = cv2.resize(PIXELS.astype("f4"), size[::-1], interpolation=cv2.INTER_LINEAR)
    np.testing.assert_allclose(
        read(tmp_path, size, interpolation="plain-bilinear"), wanted, atol=0.01
    )


@pytest.mark.parametrize("kind", ["bilinear", "bicubic", "lanczos", "nearest"])
def test_the_shorter_side_is_set_before_the_centre_is_cut_out(kind, tmp_path):
    wanted = (
        Image.fromarray(PIXELS)
        .resize((31, 20), Image.Resampling[kind.upper()])
        .crop((8, 2, 24, 18))
    )
    np.testing.assert_array_equal(
        read(tmp_path, (16, 16), resize_to=20, interpolation=kind), wanted
    )
