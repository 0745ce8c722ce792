"""What runs in a checker's own process. It imports nothing but the toolchain that it calls."""

import csv
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Samples = Sequence[Sequence[Any]]
_ARENA_BYTES = 2**28


def vela(content: bytes) -> dict[str, str] | None:
    """Its summary, for its default NPU."""
    from ethosu.vela.vela import main

    Path("m.tflite").write_bytes(content)
    if main(["m.tflite", "--output-dir", "compiled", "--show-cpu-operations"]):
        return None
    (summary,) = Path("compiled").glob("*summary*.csv")
    return next(csv.DictReader(summary.read_text().splitlines()))


def micro(content: bytes, samples: Samples) -> Samples:
    from tflite_micro.python.tflite_micro import runtime

    interpreter = runtime.Interpreter.from_bytes(content, arena_size=_ARENA_BYTES)
    count, found = len(runtime.convert_bytearray_to_object(content).subgraphs[0].outputs), []
    for sample in samples:
        for position, values in enumerate(sample):
            interpreter.set_input(values, position)
        interpreter.invoke()
        found.append([interpreter.get_output(position).copy() for position in range(count)])
        interpreter.reset()
    interpreter.print_allocations()
    return found


def onert(content: bytes, samples: Samples) -> Samples:
    from onert import infer

    Path("m.circle").write_bytes(content)
    session = infer.session("m.circle", "cpu")
    return [[values.copy() for values in session.infer(list(sample))] for sample in samples]


def openvino(path: str, samples: Samples) -> Samples:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # So that it sends nothing.
    from openvino import Core

    compiled = Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return [[values.copy() for values in compiled(list(x)).to_tuple()] for x in samples]


def qnn(path: str) -> list[tuple[str, str, str]]:
    """The type, the name and the output of each node that the NPU does not take."""
    import onnx
    import onnxruntime
    import onnxruntime_qnn as plugin

    onnxruntime.register_execution_provider_library(plugin.EP_NAME, plugin.get_library_path())
    devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == plugin.EP_NAME]
    settings = {"backend_path": plugin.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
    options = onnxruntime.SessionOptions()
    options.add_provider_for_devices(devices, settings)
    options.add_session_config_entry("ep.context_enable", "1")
    options.add_session_config_entry("ep.context_file_path", "compiled.onnx")
    onnxruntime.InferenceSession(path, options, enable_fallback=False)
    compiled = Path("compiled.onnx")  # There is none if the NPU takes nothing.
    nodes = onnx.load(compiled if compiled.exists() else path, load_external_data=False).graph.node
    return [(x.op_type, x.name, x.output[0]) for x in nodes if x.op_type != "EPContext"]
