"""Which matrices get 8 bits: those whose rounding does most harm for the bytes that it saves."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

_SHARE_IN_8_BITS = 1 / 8
_WORTH_RAISING = 0.5
"""The least harm for each byte, as a share of the mean."""


class Option(NamedTuple):
    harm: float
    """To the outputs, if this matrix alone has 4 bits."""
    cost: int
    """The bytes that 8 bits add."""
    is_end: bool
    """Whether it is an embedding or a head."""


def by_default(options: Mapping[str, Option]) -> set[str]:
    """The file is then no larger than usual: with float32 scales, and its ends in plain 8 bits.

    Float16 scales save what an eighth of the layers cost in 8 bits. An end's scales take some back.
    """
    inner = {name: option for name, option in options.items() if not option.is_end}
    basis = (inner or options).values()
    mean = sum(x.harm for x in basis) / max(1, sum(x.cost for x in basis))
    worthy = {x: y for x, y in options.items() if y.harm > _WORTH_RAISING * mean * y.cost}
    ends = worthy.keys() - inner.keys()
    room = sum(x.cost for x in inner.values()) - sum(options[name].cost for name in ends)
    return ends | within(
        {x: y for x, y in worthy.items() if x in inner}, int(_SHARE_IN_8_BITS * room)
    )


def within(options: Mapping[str, Option], room: int) -> set[str]:
    """A large one that just misses its turn can be worth more than all that took its room."""

    def filled(order: list[str]) -> set[str]:
        chosen, left = set(), room
        for name in order:
            if options[name].cost <= left:
                chosen.add(name)
                left -= options[name].cost
        return chosen

    ranked = _ranked(options)
    worst = sorted(ranked, key=lambda name: -options[name].harm)[:1]
    tried = filled(ranked), filled([*worst, *(x for x in ranked if x not in worst)])
    return max(tried, key=lambda chosen: sum(options[name].harm for name in sorted(chosen)))


def with_less_harm(
    options: Mapping[str, Option], raised: Collection[str], share: float
) -> set[str]:
    """These and at least one more, so that only that share of the present harm is left."""
    chosen, others = set(raised), [name for name in _ranked(options) if name not in raised]
    left = sum(options[name].harm for name in others)
    allowed = share * left
    for name in others:
        chosen.add(name)
        if (left := left - options[name].harm) <= allowed:
            break
    return chosen


def _ranked(options: Mapping[str, Option]) -> list[str]:
    return sorted(options, key=lambda name: -options[name].harm / max(1, options[name].cost))
