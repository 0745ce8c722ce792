"""Whole jobs, each run in a process of its own: python -m benchmarks.jobs NAME JSON"""

import json
import sys


def record(data, count, model=None, outputs=(), **options):
    import calispan

    dataset = calispan.open_dataset(data, limit=count)
    calispan.record(dataset, model, outputs, overwrite=True, **options)


def plan(data):
    import calispan

    assert calispan.plan(data).graph.dask


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
