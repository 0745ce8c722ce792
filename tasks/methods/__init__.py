"""Ways to turn runs into one range per tensor. Each is a value that holds its options."""

from dataclasses import dataclass, fields
from typing import ClassVar, TypedDict

from calispan.tasks.schemes import DEFAULT_DTYPE
from calispan.tasks.support.errors import CalispanError, at_least, one_of

_NO_SUCH_OPTION = "Options for the data go to open_dataset, as in preprocessing=Preprocessing(...)."


class ClippingOptions(TypedDict, total=False):
    """The keyword arguments that tune a method. None stands for its default."""

    min_percentile: float | None
    max_percentile: float | None
    moving_avg_batch: int | None
    moving_avg_const: float | None
    symmetric: bool | None


class MethodOptions(ClippingOptions, total=False):
    dtype: str | None


@dataclass(frozen=True)
class MinMax:
    name: ClassVar = "minmax"


@dataclass(frozen=True)
class Percentile:
    name: ClassVar = "percentile"
    min_percentile: float = 1.0
    max_percentile: float = 99.0

    def __post_init__(self) -> None:
        _up_to(100, min_percentile=self.min_percentile, max_percentile=self.max_percentile)


@dataclass(frozen=True)
class MovingAverage:
    name: ClassVar = "moving-average"
    moving_avg_batch: int = 16
    moving_avg_const: float = 0.1

    def __post_init__(self) -> None:
        at_least(1, moving_avg_batch=self.moving_avg_batch)
        _up_to(1, moving_avg_const=self.moving_avg_const)


@dataclass(frozen=True)
class Search:
    """Finds the best range for one target type."""

    name: ClassVar[str]
    dtype: str = DEFAULT_DTYPE
    symmetric: bool | None = None

    def __post_init__(self) -> None:
        from calispan.tasks.schemes.scheme import ACTIVATIONS  # It needs NumPy.

        one_of("dtype", self.dtype, ACTIVATIONS)
        if self.symmetric is None:
            object.__setattr__(self, "symmetric", ACTIVATIONS[self.dtype].symmetric)


class LeastError(Search):
    name = "mse"


class LeastDivergence(Search):
    name = "entropy"


@dataclass(frozen=True)
class ValuePercentile(Percentile):
    name: ClassVar = "value-percentile"
    min_percentile: float = 0.01
    max_percentile: float = 99.99


Method = MinMax | Percentile | MovingAverage | Search
_ALL = (MinMax, Percentile, MovingAverage, LeastError, LeastDivergence, ValuePercentile)
METHODS: dict[str, type[Method]] = {method.name: method for method in _ALL}
HISTOGRAM_METHODS = (LeastError.name, LeastDivergence.name, ValuePercentile.name)


def choose_method(name: str, options: ClippingOptions) -> Method:
    one_of("method", name, METHODS)
    # Options end up in JSON, which cannot hold NumPy's scalars.
    given = {k: v.item() if hasattr(v, "item") else v for k, v in options.items() if v is not None}
    for option in given:
        owners = owners_of(option)
        if name not in owners:
            hint = f"Choose the method {' or '.join(owners)}." if owners else _NO_SUCH_OPTION
            raise CalispanError(f"The method {name} has no option {option}. {hint}")
    return METHODS[name](**given)  # type: ignore[arg-type]


def owners_of(option: str) -> list[str]:
    return [method.name for method in _ALL if option in (field.name for field in fields(method))]


def statistics_for(*names: str) -> tuple[str, ...]:
    """What must be recorded for these methods, beyond the extremes."""
    return ("histograms",) if set(names) & set(HISTOGRAM_METHODS) else ()


def _up_to(most: int, **options: float) -> None:
    for name, value in options.items():
        if not 0 <= value <= most:
            raise CalispanError(f"{name} must be from 0 to {most}, not {value}.")
