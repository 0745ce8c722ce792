"""Recognise a language model, and try it as it is used: token by token, with its cache."""

import numpy as np

from calispan.tasks.backends import read_graph, with_content
from calispan.tasks.core.divergence import token_sums
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.graph import Graph, Kind
from calispan.tasks.inference.decoding import Decoded, decode
from calispan.tasks.inference.sampling import running
from calispan.tasks.inference.viewer import Viewer
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.models.model import Model
from calispan.tasks.models.roles import CACHE, IDS, MASK, Language, presents_among, roles_of
from calispan.tasks.support.errors import one_line

_SAMPLES_TO_SEE, _DECODED_TOKENS = 8, 12
# So few tokens differ much from the mean of all. A fault in the cache costs several nats.
_TIMES_THE_SCORE, _LEAST_FAULT = 4, 0.5


def language_of(dataset: Dataset, model: Model) -> Language | None:
    """It scores each word of its vocabulary at each place, from the earlier tokens alone."""
    roles, ranks = roles_of(model.inputs), {tensor.name: tensor.rank for tensor in model.tensors}
    if roles.count(IDS) != 1 or not any(ranks.get(name) in (3, -1) for name in model.outputs):
        return None
    files = with_content(model)
    graph, presents = read_graph(files), presents_among(model.outputs)
    mask = roles.index(MASK) if MASK in roles else None
    if mask is not None and len(model.inputs[mask].shape) > 2:
        mask = None
    scope = graph.scopes[model.entry]
    sizes = _vocabularies(graph, scope.inputs[roles.index(IDS)])
    for place, name in enumerate(scope.outputs):
        shape = graph.type_of(name).shape or (None,) * 3
        if len(shape) == 3 and (shape[-1] in sizes or (presents and name == "logits")):
            language = Language(place, roles.index(IDS), mask, presents)
            return language if presents or _is_causal(files, dataset, language) else None
    return None


def _vocabularies(graph: Graph, ids: str) -> set[int | None]:
    """The lengths of the tables that the ids are looked up in."""
    reached, found = {ids}, set[int | None]()
    for operator in graph.operators:
        if operator.kind is not Kind.MEASURE and not reached.isdisjoint(operator.inputs):
            reached.update(set(operator.outputs).difference(graph.floats(operator.outputs)))
            if operator.kind is Kind.LOOKUP and (layer := graph.layer(operator)):
                found.update((graph.type_of(operator.inputs[layer.weights]).shape or ())[:1])
    return found - {None}


def _is_causal(files: ModelFiles, dataset: Dataset, language: Language) -> bool:
    """Whether another second token leaves the first one's logits as they were."""
    viewer = Viewer(files, ())
    few = dataset.chunk(dataset.samples[:_SAMPLES_TO_SEE])
    for index, (tensors, *_) in zip(few.samples, few.load(), strict=True):
        ids = tensors[language.ids].copy()
        real = np.flatnonzero(
            np.ones(ids.size) if language.mask is None else tensors[language.mask]
        )
        if len(real) < 2 or real[1] >= ids.shape[-1]:
            continue
        ids.flat[real[1]] = abs(ids.flat[real[1]] - 1)
        found = []
        for given in (tensors, [*tensors[: language.ids], ids, *tensors[language.ids + 1 :]]):
            with running(files.model, dataset, index):
                viewer.run(given)
            found.append(viewer.outputs()[language.logits][0].copy())
        if len(found[0]) != ids.shape[-1]:
            return len(found[0]) == 1  # Only the last token's are given.
        earlier, changed = np.abs(found[0] - found[1])[real[:2]].max(axis=1)
        return bool(earlier < 1e-4 * changed)
    return False


def decoded_by_both(
    exact: ModelFiles, quantized: ModelFiles, dataset: Dataset
) -> tuple[Decoded, Decoded] | None:
    """The end of the longest of a few samples. None if the float model cannot decode so.

    Raises RuntimeError if only the quantized one cannot.
    """
    roles = roles_of(exact.model.inputs)
    if IDS not in roles or not 0 < roles.count(CACHE) == len(presents_among(exact.model.outputs)):
        return None
    few = (x.tensors for x in dataset.chunk(dataset.samples[:_SAMPLES_TO_SEE]).load())
    tensors = max(few, key=lambda each: each[roles.index(IDS)].size)
    named = dict(zip((spec.name for spec in exact.model.inputs), tensors, strict=True))
    try:
        wanted = decode(exact, named, _DECODED_TOKENS)
    except (RuntimeError, ValueError):
        return None
    return wanted, decode(quantized, named, _DECODED_TOKENS)


def try_cache(
    exact: ModelFiles, quantized: ModelFiles, dataset: Dataset, kl: float
) -> tuple[float | None, str]:
    """The speed of decoding, as a multiple of the float model's, and any fault in words."""
    try:
        both = decoded_by_both(exact, quantized, dataset)
    except (RuntimeError, ValueError, KeyError) as error:
        return None, f"it fails with its cache in use ({one_line(error)})"
    if not both:
        return None, ""
    sums = token_sums(both[0].logits, both[1].logits)
    found = sums.divergence / sums.tokens
    fault = f"with its cache in use, its KL divergence is {found:.3g}"
    is_sound = found <= max(_TIMES_THE_SCORE * kl, _LEAST_FAULT)
    return both[0].seconds / both[1].seconds, "" if is_sound else fault
