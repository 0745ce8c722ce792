"""Where recording's time goes, on one thread: python -m benchmarks.breakdown [WORKLOAD...]

Each column adds one more thing to bare inference, in milliseconds for each sample.
"""

import sys
import time
import warnings

import numpy as np
from tabulate import tabulate

import calispan
from benchmarks.limit import WORKLOADS, bare_settings
from calispan.tasks.backends import open_session, read_graph, with_content
from calispan.tasks.backends.protocol import Probes
from calispan.tasks.inference.probe import Probe
from calispan.tasks.statistics import statistic_named

_SAMPLES, _ROUNDS = 6, 15


def recorder(loaded, name):
    kind = statistic_named(name)
    collector = kind.collector(loaded.model.tensors, lambda: read_graph(loaded))
    probe = Probe(loaded, frozenset(collector.reads), kind.reads_derived)
    return lambda tensors: probe.observe(tensors, collector.add)


def measure(name):
    path, data = WORKLOADS[name]()
    loaded = with_content(model := calispan.load_model(path))
    samples = [x.tensors for x in calispan.open_dataset(data, model, limit=_SAMPLES).load()]
    every = frozenset(range(len(model.tensors)))
    shown = open_session(loaded, Probes(every, reduce=True))
    runs = {
        "bare": bare_settings(path)[0][0],
        "reduced": open_session(loaded, Probes(reduce=True)).run,
        # The least that any design would cost which finds the extremes outside the graph.
        "exposed instead": open_session(loaded, Probes(every - shown.repeats.steady)).run,
        "both": shown.run,
        "and counted": recorder(loaded, "histograms"),
        "or summed by channel": recorder(loaded, "per_channel"),
    }
    seconds = {label: [] for label in runs}
    for _ in range(_ROUNDS):
        for label, run in runs.items():
            run(samples[0])  # Its weights return to the cache.
            start = time.perf_counter()
            for tensors in samples:
                run(tensors)
            seconds[label].append((time.perf_counter() - start) / len(samples))
    values = sum(shown.tensor(column).size for column in every - shown.repeats.steady)
    times = {label: 1000 * np.median(own) for label, own in seconds.items()}
    return {"workload": name, "million values": values / 1e6, **times}


if __name__ == "__main__":
    warnings.simplefilter("ignore", calispan.CalispanWarning)
    print(tabulate(map(measure, sys.argv[1:] or WORKLOADS), "keys", "github", floatfmt=".1f"))
