"""Start ONNX Runtime on one thread."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnxruntime

from calispan.tasks.backends.onnx.external_data import follow_links

_FATAL_ONLY = 4  # Failures are raised, and need not be logged as well.


def start_session(
    proto: Any,
    folder: Path,
    optimise: bool = True,
    files: Mapping[str, bytes] | None = None,
    fuse_qdq: bool = True,
    probed: bool = False,
    prepack: bool = True,
    profile: Path | None = None,
    varying: bool = False,
) -> Any:
    """External data is read from `files`, by their names, or else from the folder."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = _FATAL_ONLY
    # A plan is kept for every shape met, which grows without bound when lengths vary.
    options.enable_mem_pattern = not varying and not any(
        any(axis.dim_value <= 0 for axis in x.type.tensor_type.shape.dim[1:])
        for x in proto.graph.input
    )
    if probed:  # By default, reductions would run last, when their tensors have left the cache.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(Path() if files else follow_links(proto, folder)))
    if not fuse_qdq:  # An integer kernel would round the activations too.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    if not prepack:  # The weights then stay mapped, at some cost in speed.
        options.add_session_config_entry("session.disable_prepacking", "1")
    if files:
        lengths = list(map(len, files.values()))
        options.add_external_initializers_from_files_in_memory(
            list(files), list(files.values()), lengths
        )
    with runtime_errors():
        return onnxruntime.InferenceSession(
            proto.SerializeToString(),
            options,
            ["CPUExecutionProvider"],
            enable_fallback=False,
            # It would round differently, and only where a scaled tensor is not being read.
            disabled_optimizers=["MatMulScaleFusion"] if probed else None,
        )


@contextmanager
def runtime_errors() -> Iterator[None]:
    """ONNX Runtime's exceptions share no base class."""
    try:
        yield
    except Exception as error:
        raise RuntimeError(" ".join(str(error).split())) from error
