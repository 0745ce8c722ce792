"""One model's way through `quantize` in blocks: measure, choose the bits, round and verify."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from calispan.pipeline.blockwise.cut_model import CutModel
from calispan.pipeline.blockwise.packing import Packing
from calispan.pipeline.blockwise.result import Attempt, summarise
from calispan.pipeline.blockwise.rounding import round_blocks
from calispan.pipeline.blockwise.space import check_room, sample_size, saved_bytes
from calispan.pipeline.blockwise.survey import measure_harms
from calispan.pipeline.blockwise.walk import Walk
from calispan.pipeline.execution.executor import execute
from calispan.pipeline.execution.job import token_of
from calispan.pipeline.execution.schedulers import open_scheduler
from calispan.pipeline.measuring.scoring import scoring_job
from calispan.pipeline.measuring.timing import speed_and_fault
from calispan.pipeline.quantizing.advice import warn_if_poor
from calispan.pipeline.quantizing.calibrating import FEWEST_TO_HOLD_OUT, divide
from calispan.pipeline.quantizing.feeds import Feed
from calispan.pipeline.quantizing.flow import Made, Place, check_measure, holds_out
from calispan.pipeline.quantizing.request import Request
from calispan.tasks.backends import derived, exported, prepare, with_content, working_copy
from calispan.tasks.blockwise import precision
from calispan.tasks.core.goal import Goal
from calispan.tasks.core.scores import Scores
from calispan.tasks.datasets.variety import distinct_samples
from calispan.tasks.graph.lineage import Lineage
from calispan.tasks.graph.parts import output_parts
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.models.model import Model
from calispan.tasks.models.roles import BRANCH, roles_of
from calispan.tasks.search.acceptance import NoWorkingModelError
from calispan.tasks.storage.paths import is_remote
from calispan.tasks.support.errors import CalispanError, file_errors, listing, log, plural, warn
from calispan.tasks.support.memory import release_memory
from calispan.tasks.work.score import Criteria

_LAYOUT = 1
_HELD_OUT_SHARE, _MOST_HELD_OUT = 8, 32
_SURVEYED_SHARE, _SURVEYED_TOKENS, _FEWEST_SURVEYED, _MOST_SURVEYED = 16, 512, 2, 32
_TOKENS_IN_A_CHUNK, _MOST_IN_A_CHUNK = 1024, 256
_STREAMS_ON_DISK, _SURVEYED_STREAMS_ON_DISK = 4, 20
_TRIES, _MARGIN_DB, _METRIC_STEP_DB = 3, 1, 5


def make_packed_model(
    request: Request, packing: Packing, feed: Feed, criteria: Criteria, place: Place
) -> Made:
    model, goal = request.model, request.goal
    calibration, scoring = _split(request, feed)
    held_out, calibration = scoring is not calibration, _prompts(request.model, calibration)
    files = feed.into(_float_files(request, place))
    cut = CutModel(files, packing, criteria.language)
    in_float = request.orders(Lineage(cut.graph, cut.graph)).in_float
    cut.cut(in_float)
    criteria = criteria._replace(parts=output_parts(cut.graph, files.model.entry))
    job = _Job(request, cut, calibration, scoring, criteria, place)
    check_measure(request, criteria, lambda: job.score(files), len(feed.dataset))
    job.check_sizes()
    options = job.options()
    if packing.max_size is None:
        raised = precision.by_default(options)
    else:
        raised = precision.within(options, packing.max_size - cut.size(cut.formats(())))
    attempts = [job.attempt(raised)]
    while shortfalls := goal.shortfalls(attempts[-1].scores):
        if packing.max_size is not None:
            raise NoWorkingModelError(
                f"{listing(shortfalls, 3)}. Raise --max-size, or ask for less."
            )
        if raised >= options.keys():
            remedy = "Ask for less." if goal.asks_more else "--no-repair writes the model as it is."
            raise NoWorkingModelError(f"even in 8 bits, {listing(shortfalls, 3)}. {remedy}")
        log.info(f"Giving more layers 8 bits, since {listing(shortfalls, 3)}.")
        share = _share_to_keep(goal, attempts[-1].scores) if len(attempts) < _TRIES else -1
        raised = precision.with_less_harm(options, raised, share)
        attempts[-1].files.discard(files)
        attempts.append(job.attempt(raised))
    best = attempts[-1]
    if (goal.sound or goal.asks_more) and (blind := goal.without_metric().blind_spots(best.scores)):
        raise NoWorkingModelError(f"{listing(blind)}.")
    release_memory()
    speed, fault = speed_and_fault(files, best.files, feed.dataset, best.scores, request.target)
    if fault and goal.sound:
        raise NoWorkingModelError(f"{fault}. --no-repair writes the model as it is.")
    warn_if_poor(goal, best.scores)
    written = exported(best.files, model, request.output)
    size = sum(len(piece) for pieces in written.values() for piece in pieces)
    if packing.max_size is not None and size > packing.max_size:
        raise NoWorkingModelError(f"it has {size:,} bytes. Give another --max-size.")
    return Made(
        summarise(
            request, cut, attempts, options, in_float, (size, speed), feed, scoring, held_out
        ),
        written,
        b"",
    )


def _float_files(request: Request, place: Place) -> ModelFiles:
    files = with_content(request.model)
    if files.model.format != "onnx":
        return prepare(files, request.target.scheme)
    if is_remote(files.model.path) and files.model.weight_files:
        return working_copy(files, place.scratch)
    # So that a session leaves its weights mapped.
    return files._replace(model=replace(files.model, scratch=place.scratch))


def _split(request: Request, feed: Feed) -> tuple[Feed, Feed]:
    """The held-out samples choose nothing, so a few do, unless there is a bar to confirm."""
    distinct = feed.only(distinct_samples(feed.dataset, FEWEST_TO_HOLD_OUT)).dataset
    if request.goal.asks_more and holds_out(request, distinct, None):
        return divide(feed)
    if len(distinct) < _HELD_OUT_SHARE:
        count = plural(len(distinct), "distinct sample")
        warn(f"With {count}, none can be held out, so the score is too good. Give more.")
        return feed, feed
    return divide(feed, min(len(feed.dataset) // _HELD_OUT_SHARE, _MOST_HELD_OUT))


def _prompts(model: Model, feed: Feed) -> Feed:
    """A merged decoder's branches have the same weights, so the one without a cache will do."""
    if BRANCH not in (roles := roles_of(model.inputs)):
        return feed
    samples = zip(feed.dataset.samples, feed.dataset.load(), strict=True)
    if chosen := [index for index, x in samples if not x.tensors[roles.index(BRANCH)].any()]:
        return feed.only(chosen)
    raise CalispanError(
        f"{feed.dataset.source.label}: every sample sets use_cache_branch. Give some that start a "
        "text too."
    )


def _share_to_keep(goal: Goal, scores: Scores) -> float:
    """Of the noise, for the goal to be met."""
    slack = min(map(goal.slack, scores.parts), default=0)
    return float(10 ** ((slack - _MARGIN_DB if slack < 0 else -_METRIC_STEP_DB) / 10))


@dataclass
class _Job:
    request: Request
    cut: CutModel
    calibration: Feed
    scoring: Feed
    criteria: Criteria
    place: Place

    def __post_init__(self) -> None:
        self._size, count = sample_size(self.cut, self.calibration), len(self.calibration.dataset)
        enough = min(count / _SURVEYED_SHARE, _SURVEYED_TOKENS / self._size.tokens, _MOST_SURVEYED)
        self._surveyed = self.calibration.some(max(_FEWEST_SURVEYED, round(enough)))

    def check_sizes(self) -> None:
        cut, kept, most = self.cut, self.place.kept, self.cut.packing.max_size
        assert kept
        least, largest = (cut.size(cut.formats(x)) for x in ((), [x.name for x in cut.matrices]))
        if most is not None and most < least:
            raise CalispanError(
                f"{cut.files.model.label}: takes {least / 1e6 + 0.0005:,.3f} MB with every layer "
                f"in 4 bits, which is over the {most:,} bytes of --max-size. Raise that, or "
                "--block-size."
            )
        size = min(most, largest) if most else least + (largest - least) // 3
        self._check_room(kept.folder, size)

    def _check_room(self, store: Path, size: int) -> None:
        """For a model of that size. What `store` holds already counts as done."""
        streams = max(
            _STREAMS_ON_DISK * len(self.calibration.dataset),
            _SURVEYED_STREAMS_ON_DISK * len(self._surveyed.dataset),
        )
        widest = 4 * max(x.shape[1] for x in self.cut.matrices) * self._size.tokens
        work = size + streams * self._size.nbytes + widest * len(self.calibration.dataset)
        work -= saved_bytes(store)
        check_room([(store, work), (self.place.scratch, size), (self.request.output.parent, size)])

    def options(self) -> dict[str, precision.Option]:
        """The matrices that can have more bits than they get at first."""
        cut = self.cut
        low, high = cut.formats(()), cut.formats([x.name for x in cut.matrices])
        if not (own := [x for x in cut.matrices if low[x.name] != high[x.name]]):
            return {}
        harms = measure_harms(self._walk("survey", self._surveyed, 1, low))
        return {
            x.name: precision.Option(
                harms.get(x.name, 0),
                high[x.name].size(*x.shape) - low[x.name].size(*x.shape),
                cut.is_end(x),
            )
            for x in own
        }

    def attempt(self, raised: Collection[str]) -> Attempt:
        cut, scratch, formats = self.cut, self.place.scratch, self.cut.formats(raised)
        size = max(1, min(round(_TOKENS_IN_A_CHUNK / self._size.tokens), _MOST_IN_A_CHUNK))
        walk = self._walk("blocks", self.calibration, size, formats)
        self._check_room(walk.folder, cut.size(formats))  # The store keeps every attempt.
        rounded = round_blocks(walk, formats)
        with file_errors(scratch, "write"):
            content = cut.packer.packed(cut.files, rounded, scratch, cut.packing.rounds_inputs)
        release_memory()
        moved = replace(cut.files.model, path=scratch / cut.files.model.path.name, scratch=scratch)
        files = derived(moved, content, f"{moved.label} in {cut.packing.bits} bits")
        return Attempt(formats, files, self.score(files))

    def score(self, files: ModelFiles) -> Scores:
        """No worker of a cluster ever gets the whole model, so there this machine does it."""
        where, dataset = self.place.where, self.scoring.dataset
        with open_scheduler("threads", None if where.is_remote else where.workers) as here:
            job = scoring_job(dataset, self.cut.files, [files], self.criteria, here)
            (scores,) = execute(job, here, self.place.progress)
        if isinstance(scores, CalispanError):
            raise NoWorkingModelError(str(scores))
        return scores

    def _walk(self, name: str, feed: Feed, size: int, formats: Mapping[str, object]) -> Walk:
        place, samples = self.place, tuple(feed.dataset.samples)
        assert place.kept
        token = token_of(samples, size, formats, len(self.cut.blocks))
        folder, label = place.kept.place(f"{name}-{_LAYOUT}-{token}"), str(place.kept.output.path)
        tokens = self._size.tokens * len(samples)
        return Walk(
            self.cut, feed.dataset, size, tokens, folder, label, place.where, place.progress
        )
