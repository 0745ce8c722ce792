from pathlib import Path

import pytest

import calispan
from calispan.tasks.backends import (
    with_content,
)
from tests import models


@pytest.fixture(params=["m.tflite", "m.circle", "m.onnx"])
def chain(request):
    return lambda *arguments, **options: models.chain(Path(request.param), *arguments, **options)


@pytest.fixture(params=[".tflite", ".circle", ".onnx"])
def network(request):
    build = models.onnx_cnn if request.param == ".onnx" else models.small_cnn
    return with_content(calispan.load_model(build(Path(f"m{request.param}"))))
