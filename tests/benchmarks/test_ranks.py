"""The bytes that a simulated rank moves on the host are held to their bound. Times are not tested."""

import json
import sys

import pytest

from tests.ranks import Job


def simulate(rank):
    from benchmarks.ranks.__main__ import main

    sys.argv = ["ranks", "--json", "--layouts", "tensor 8, pipeline 8", "--set", "model.width=64"]
    main()


@pytest.mark.slow
def test_sixteen_times_the_ranks_cost_each_at_most_twice_the_bytes():
    with Job(program=simulate) as job:
        results = json.loads(job.wait(timeout=500).ok().out.splitlines()[-1])["results"]
    assert [result["rank"] for result in results] == [0, 32, 63, 0, 512, 1023]
    for few, many in zip(results[:3], results[3:], strict=True):
        moved = [sum(each[part]["bytes"] for part in ("start", "step", "save", "resume")) for each in (few, many)]
        assert 0 < moved[1] <= 2 * moved[0] and many["manifest_bytes"] < 1e6
