"""Time a quantized model beside its float model. This is only reported, and decides nothing."""

import time

from calispan.pipeline.measuring.language import try_cache
from calispan.pipeline.report.account import SLOWER
from calispan.tasks.backends import open_session, runtime_for
from calispan.tasks.backends.protocol import Probes
from calispan.tasks.core.scores import Scores
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.support.errors import warn
from calispan.tasks.support.processor import has_int8_products
from calispan.tasks.support.text_table import Row
from calispan.tasks.targets import faster_flags
from calispan.tasks.targets.target import Target

_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 3, 200, 0.25
_SLOWEST = 10
_BRIEFEST_SECONDS = 2.5e-4  # Briefer runs are too noisy to warn about.


def _seconds(
    float_model: ModelFiles, quantized: ModelFiles, dataset: Dataset
) -> tuple[float, float]:
    """For one sample on one thread, by the quickest of alternating runs."""
    (sample,) = dataset.chunk(dataset.samples[:1]).load()
    floats = [i for i, tensor in enumerate(sample.tensors) if tensor.dtype.kind == "f"]
    runtime = runtime_for(float_model.model.format)
    sessions = [
        open_session(runtime.float_view(x, floats, ()).loaded, Probes(as_stored=x is quantized))
        for x in (float_model, quantized)
    ]
    quickest, deadline = [float("inf")] * 2, time.perf_counter() + _SECONDS
    for run in range(_MOST_RUNS):
        if run > _FEWEST_RUNS and time.perf_counter() > deadline:
            break
        for position, session in enumerate(sessions):
            start = time.perf_counter()
            session.run(sample.tensors)
            quickest[position] = min(quickest[position], time.perf_counter() - start)
    return quickest[0], quickest[1]


def measure_speed(
    float_model: ModelFiles, quantized: ModelFiles, dataset: Dataset, target: Target | None = None
) -> float:
    """As a multiple of the float model's. It warns if that is clearly below 1, and matters."""
    exact, own = _seconds(float_model, quantized, dataset)
    if (not target or target.is_here) and exact / own < SLOWER and own > _BRIEFEST_SECONDS:
        flags = " ".join(faster_flags(target)) if target else ""
        remedy = f" With {flags}, a model is as small, and runs as float does." if flags else ""
        cause = (
            "Its layers are too small to repay the rounding of their inputs."
            if has_int8_products()
            else "The processor lacks VNNI, so its int8 products are hardly faster than float ones."
        )
        warn(
            f"On this processor, the quantized model is slower than the float one: it runs at "
            f"{exact / own:.2f} times its speed. {cause} Time it on the hardware that it is for."
            + remedy
        )
    return exact / own


def speed_and_fault(
    float_model: ModelFiles,
    quantized: ModelFiles,
    dataset: Dataset,
    scores: Scores,
    target: Target | None,
) -> tuple[float, str]:
    """A decoder is timed token by token. That also shows any fault in the use of its cache."""
    language = scores.language
    speed, fault = try_cache(float_model, quantized, dataset, language.kl) if language else (0, "")
    return speed or measure_speed(float_model, quantized, dataset, target), fault


def slowest_operators(quantized: ModelFiles, dataset: Dataset) -> list[Row]:
    (sample,) = dataset.chunk(dataset.samples[:1]).load()
    times = runtime_for(quantized.model.format).operator_times(quantized, sample.tensors)
    total = sum(each.seconds for each in times) or 1
    return [
        {"name": name, "kernel": kernel, "milliseconds": 1000 * seconds, "share": seconds / total}
        for name, kernel, seconds in sorted(times, key=lambda each: -each.seconds)[:_SLOWEST]
    ]
