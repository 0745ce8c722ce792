"""Each target's real compiler or runtime, called as its users would, in a process of its own."""

import importlib.util
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.helpers import missing
from tests.references import run_onert

_MICRO = """
from tflite_micro.python.tflite_micro.runtime import Interpreter
model = Interpreter.from_file(path, arena_size=2**24)
def run(x):
    model.set_input(x, 0)
    model.invoke()
    return model.get_output(0)
"""
_OPENVINO = """
sys.modules["openvino_telemetry"] = None
import openvino
model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
run = lambda x: model([x])[0]
"""
_QNN = """
import onnxruntime as ort, onnxruntime_qnn as qnn
ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
options = ort.SessionOptions()
options.add_provider_for_devices(
    [x for x in ort.get_ep_devices() if x.ep_name == qnn.EP_NAME],
    {"backend_path": qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0"},
)
options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
ort.InferenceSession(path, options, enable_fallback=False)
"""
_VELA = """
from ethosu.vela import vela
assert not vela.main([path, "--output-dir", "."])
"""
_SCRIPTS = {"tflite-micro": _MICRO, "openvino": _OPENVINO, "qnn": _QNN, "ethos-u": _VELA}
_PACKAGES = {"tflite-micro": "tflite_micro", "qnn": "onnxruntime_qnn", "ethos-u": "ethosu"}
COMPILERS = ("qnn", "ethos-u")


def need(target):
    if not importlib.util.find_spec(_PACKAGES.get(target, target)):
        missing(f"the extra {target} is not installed")


def accepted_by(target, path, samples):
    """The first output for each sample. A compiler gives none, and leaves nothing on the CPU."""
    if target == "onert":
        return np.array([outputs[0] for outputs in run_onert(path, samples, dump=False)[0]])
    script = f"import pickle, sys\npath = sys.argv[1]\n{_SCRIPTS[target]}\n"
    script += "pickle.dump([run(x).copy() for x in pickle.load(sys.stdin.buffer)], open('y', 'wb'))"
    with tempfile.TemporaryDirectory() as folder:
        given = pickle.dumps([] if target in COMPILERS else list(samples))
        command = [sys.executable, "-c", script, Path(path).absolute()]
        done = subprocess.run(command, input=given, cwd=folder, capture_output=True)
        assert not done.returncode, done.stderr[-2000:]
        assert target != "ethos-u" or b"CPU operators = 0 " in done.stdout, done.stdout
        return np.array(pickle.loads(Path(folder, "y").read_bytes()))
