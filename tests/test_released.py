"""What earlier releases offered and stored must keep working."""

import dataclasses
import inspect
import json
import os
import shutil
from functools import reduce
from pathlib import Path

import pytest
import xarray

import calispan
from calispan.pipeline.cli import cli as program
from calispan.pipeline.cli import one_programs
from tests.helpers import ROOT, snapshot

RELEASED = ROOT / "tests/released"
SURFACE = json.loads((RELEASED / "surface-63f0ea5.json").read_text())
COMMANDS = {
    **program.commands,
    "calispan-record-minmax": one_programs.record_minmax,
    "calispan-minmax-embedder": one_programs.minmax_embedder,
}


@pytest.mark.parametrize("name", SURFACE["functions"])
def test_a_released_function_takes_the_same_arguments(name):
    today = inspect.signature(reduce(getattr, name.split("."), calispan)).parameters
    today = {key: parameter for key, parameter in today.items() if key != "self"}
    for position, (argument, kind, *default) in enumerate(SURFACE["functions"][name]):
        parameter = today.pop(argument)
        assert parameter.kind.name == kind
        assert not default or [repr(parameter.default)] == default
        if kind == "POSITIONAL_OR_KEYWORD":
            assert positional(name)[position] == argument
    assert all(added.default is not added.empty for added in today.values())


def positional(name):
    names = inspect.signature(reduce(getattr, name.split("."), calispan)).parameters
    return [argument for argument in names if argument != "self"]


@pytest.mark.parametrize("name", SURFACE["members"])
def test_a_released_class_has_the_same_members(name):
    value = getattr(calispan, name)
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    assert set(SURFACE["members"][name]) <= {*dir(value), *(field.name for field in fields)}


@pytest.mark.parametrize("name", SURFACE["commands"])
def test_a_released_command_takes_the_same_flags(name):
    today = {flag: p for p in COMMANDS[name].params for flag in p.opts + p.secondary_opts}
    for flag, choices in SURFACE["commands"][name].items():
        assert set(choices) <= set(getattr(today[flag].type, "choices", ()))


@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="needs Linux's /proc/self/cwd")
def test_an_unfinished_job_on_images_resumes(cli):
    shutil.copytree(RELEASED / "images-v1-unfinished", ".", dirs_exist_ok=True)
    # The fingerprint holds each file's path and time, so both must be the same in any checkout.
    for image in Path("photos").iterdir():
        os.utime(image, ns=(0, 0))
    command = ["record", "/proc/self/cwd/photos", "--model", "model.tflite", "--resize", "crop"]
    command += ["--mean", "1,2,3", "--channels", "bgr", "--std"]
    assert "in its preprocessing." in cli(*command, 63, "-o", "runs.zarr", status=1).err
    assert "Resuming: 4 of 6" in cli(*command, 64, "-o", "runs.zarr").err
    cli(*command, 64, "-o", "whole.zarr")
    assert snapshot("runs.zarr") == snapshot("whole.zarr")


@pytest.mark.parametrize(("name", "histograms"), [("runs-v1", False), ("runs-v1-histograms", True)])
def test_a_new_store_has_the_released_arrays_and_attributes(name, histograms, calib):
    calispan.record(calib, None, "new.zarr", histograms=histograms)
    old, new = (
        xarray.open_zarr(x, consolidated=False) for x in (RELEASED / f"{name}.zarr", "new.zarr")
    )
    assert (set(new.coords), set(new.attrs)) == (set(old.coords), {*old.attrs, "recordings"})
    assert {k: (v.dims, v.dtype) for k, v in new.variables.items()} == {
        k: (v.dims, v.dtype) for k, v in old.variables.items()
    }
