"""How numbers are stored. The command line reads these names, and must start without NumPy."""

DEFAULT_DTYPE = "int8"
DTYPES = (DEFAULT_DTYPE, "int16", "uint8")
IO_TYPES = (DEFAULT_DTYPE, "uint8", "float32")
DYNAMIC, WEIGHTS_ONLY = HYBRIDS = ("dynamic", "weights")
TARGET_NAMES = (
    *("cpu", "litert", "ethos-u", "tflite-micro", "onert", "one", "openvino", "qnn", "tensorrt"),
)
