"""The counts that a GPU step is held to. Times are not tested."""

import functools
import json

import pytest

from benchmarks.gpu_budget.one_rank import prepare_corpus
from tests.ranks import Job

LAUNCHES = {"bert-base": 500, "t5-base": 950, "xlnet-base": 700, "gpt-small": 500}
# These are deeper than BERT and GPT, and get those two's budget for every 12 layers.
LAUNCHES |= {"modernbert-base": 500 * 22 // 12, "smollm2-135m": 500 * 30 // 12}


def print_counts(presets, corpus, rank):
    from benchmarks.gpu_budget.counts import count

    print(json.dumps(count(presets, corpus)))


@pytest.mark.slow
def test_the_base_presets_keep_to_their_budgets(tmp_path):
    with Job(program=functools.partial(print_counts, list(LAUNCHES), prepare_corpus(tmp_path))) as job:
        ended = job.wait(timeout=900).ok()
    counted = json.loads(ended.out.splitlines()[-1])
    for preset, most in LAUNCHES.items():
        figures = counted[preset]
        assert most / 2 < figures["launches_per_micro_batch"] <= most, preset
        assert 0 < figures["optimizer_launches"] <= 40, preset
        assert 0 < figures["syncs_per_step"] <= 2, preset
        assert figures["misaligned_products"] == 0, preset
        assert figures["micro_size"] >= 32, preset
        assert figures["peak_mib"] <= figures["planned_mib"] <= 1.5 * figures["peak_mib"], preset
        assert figures["collectives_per_step"]["reduce_scatter float32"] > 4, "gradients leave by buckets, in fp32"
