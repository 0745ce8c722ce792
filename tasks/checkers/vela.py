"""Vela, Arm's compiler for Ethos-U: nothing may be left on the CPU."""

import re

from calispan.tasks.checkers import programs
from calispan.tasks.checkers.apart import call_apart
from calispan.tasks.checkers.verdict import COMPILED, Fault, Verdict
from calispan.tasks.models.files import ModelFiles

_REFUSED = re.compile(r"operator: (\w+), ofm: '(.*)'\nReason: (.*)")
_LEFT = re.compile(r"^ +CPU: (\w+) = (.*?)(?: \(outputs .*)?$", re.MULTILINE)


def check(files: ModelFiles, samples: object) -> Verdict:
    (ran,) = call_apart(programs.vela, [(files.content,)])
    if not (row := ran.result):
        return Verdict(COMPILED, "Vela", [Fault("", "", ran.last_words)])
    left = [Fault(name, kind, "it is left on the CPU") for kind, name in _LEFT.findall(ran.printed)]
    refused = _REFUSED.findall(ran.printed) if left else []
    faults = [Fault(name, kind, f"it is left on the CPU ({why})") for kind, name, why in refused]
    figures = (
        f"On an {row['accelerator_configuration'].replace('_', '-')}, it expects "
        f"{int(float(row['cycles_total'])):,} cycles, "
        f"{float(row['sram_memory_used']):.0f} KiB of SRAM "
        f"and {float(row['off_chip_flash_memory_used']):.0f} KiB of flash."
    )
    return Verdict(COMPILED, "Vela", faults or left, figures)
