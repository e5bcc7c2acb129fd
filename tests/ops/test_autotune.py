"""Choosing attention's kernels: what is offered, which is taken, the cache, and the ranks' agreement."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from maskwork import ops
from maskwork.batch import Example, Pattern, Tokens
from maskwork.collation import collate, find_pattern
from maskwork.config.training import AttentionName
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError
from maskwork.ops import OpShapes, Visibility, backends, reference
from maskwork.ops.cases import Case, Cases, disagreement
from maskwork.ops.triton.attention import autotune, timing, torch_kernels, trials
from maskwork.ops.triton.attention.autotune import AttentionTuner
from maskwork.ops.triton.attention.candidates import CANDIDATES, KINDS, RoutedAttention, kind_of, offered

CPU = torch.device("cpu")
PLAIN = OpShapes(heads=3, head_size=16, seq_len=24, position_terms=("none",), dropout=0)
WITH_DROPOUT = replace(PLAIN, dropout=0.1)
MODERN = replace(WITH_DROPOUT, score_dropout=False, group=3, windows=(None, 2), rotary=True, qk_norm=True)
OURS = ["triton", "triton_wide", "triton_deep"]
TIMES = {"triton": 6, "triton_wide": 4, "triton_deep": 5, "flash": 2, "cudnn": 1, "varlen": 3}


@pytest.fixture(scope="module")
def flash_on_the_host():
    """The two CUDA kernels under torch's `varlen_attn`, as their documentation has them. The rest is torch's own."""

    def band(length, causal, window_size_left, window_size_right, **paging):
        left, right = (length if size < 0 else size for size in (window_size_left, window_size_right))
        return torch.ones(length, length, dtype=torch.bool).triu(-left).tril(0 if causal else right)

    def attend(q, k, v, starts, longest, causal, scale, window):
        lengths = starts.diff().tolist()
        assert starts.dtype == torch.int32 and starts[0] == 0 and max(lengths) == longest
        runs = zip(*(x.transpose(0, 1).split(lengths, 1) for x in (q, k, v)), strict=True)
        outputs = [
            F.scaled_dot_product_attention(*run, band(length, causal, **window), scale=scale, enable_gqa=True)
            for run, length in zip(runs, lengths, strict=True)
        ]
        return torch.cat(outputs, 1).transpose(0, 1)

    def forward(q, k, v, starts, _, longest, __, dropout, causal, debug, *, scale, **window):
        return attend(q, k, v, starts, longest, causal, scale, window), *(torch.zeros(1) for _ in range(4))

    def backward(grad, q, k, v, out, lse, starts, _, longest, __, dropout, causal, *state, scale, **window):
        # Kernels run with autograd turned off, for their own thread.
        def gradients():
            inputs = [x.detach().requires_grad_() for x in (q, k, v)]
            return torch.autograd.grad(attend(*inputs, starts, longest, causal, scale, window), inputs, grad)

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(gradients).result()

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield


tokens = st.lists(st.tuples(st.integers(-1, 2), st.integers(0, 1)), min_size=6, max_size=6)


@given(st.lists(tokens, min_size=1, max_size=2), st.booleans(), st.sampled_from(["one", "rising", "any"]))
def test_torch_is_offered_rows_only_where_it_matches_the_reference(flash_on_the_host, rows, in_order, ranks):
    document, rank = np.array(rows, np.int32).transpose(2, 0, 1)
    document = np.sort(document) if in_order else document
    rank = {"one": 0 * rank, "rising": np.cumsum(rank + 1, 1, np.int32), "any": rank}[ranks]
    pattern = find_pattern(document, rank)
    assert pattern or not in_order or ranks == "any"
    visibility = Visibility(*(torch.tensor(x) for x in 2 * (document, rank)), pattern)
    arguments = Cases().attention(len(rows), 6, 6, p=0).arguments | {"visibility": visibility, "scale": 0.3}
    for name in set(offered(kind_of(visibility, None, None), torch.bfloat16, 16)) & {"flash", "varlen"}:
        assert disagreement(CANDIDATES[name].attention, Case("attention", arguments)) is None


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("name", "kind"), [("flash", "whole"), ("varlen", "packed"), ("varlen", "banded")])
def test_torch_takes_grouped_heads_and_windows(flash_on_the_host, name, kind, causal):
    case = trials.layer(kind, Cases(), replace(MODERN, causal=causal), rows=2)
    assert disagreement(CANDIDATES[name].attention, case) is None


@pytest.mark.parametrize(("position", "kind"), [([0, 1, 2, 0, 1], "banded"), ([0, 1, 5, 0, 1], "window")])
def test_torch_takes_a_window_only_where_positions_count_tokens(position, kind):
    none = np.zeros(0, int)
    rows = [Tokens(np.zeros(5, int), 0, np.array([0, 0, 0, 1, 1]), 0, np.array(position)), Tokens(np.zeros(2, int))]
    batch = collate([Example(row, none, none) for row in rows], 0).inputs
    window = ops.Window(1, batch.position, batch.position)
    assert kind_of(Visibility(*2 * (batch.document, batch.rank), batch.pattern, window), None, None) == kind


@pytest.mark.parametrize(
    ("rows", "pattern", "names"),
    [
        ([([0, 0, 0], 0), ([4, 4, 4], 7)], Pattern(False, (3, 3), False), ["flash", "cudnn", "varlen"]),
        ([([0, 0, 0], [0, 1, 5])], Pattern(True, (3,), False), ["flash", "cudnn", "varlen"]),
        ([([0, 0, 1], [0, 1, 0]), ([0, 1, 1], [0, 1, 2])], Pattern(True, (2, 1, 1, 2), False), ["varlen"]),
        ([([0, 0, 0], 0), ([0], 0)], Pattern(False, (3, 1, 2), True), ["varlen"]),
        ([([0, 0], 0), ([-1, -1], 0)], Pattern(False, (2, 2), True), ["varlen"]),
        ([([0, -1, 0], 0)], None, []),  # A document in two runs.
        ([([0, 0, 0], [0, 0, 1])], None, []),  # A prefix.
        ([([0, 0, 0], [2, 1, 0])], None, []),  # From right to left.
        ([([0, 0], 0), ([0, 0], [0, 1])], None, []),  # One row of each pattern.
    ],
)
def test_the_candidates_for_a_batch(rows, pattern, names):
    none = np.zeros(0, int)
    inputs = [Tokens(np.zeros(len(document), int), np.array(rank), np.array(document)) for document, rank in rows]
    batch = collate([Example(row, none, none) for row in inputs], 0).inputs
    visibility = Visibility(batch.document, batch.rank, batch.document, batch.rank, batch.pattern)
    assert batch.pattern == (pattern and replace(pattern, consecutive=True))
    assert offered(kind_of(visibility, None, None), torch.float16, 64) == OURS + names
    assert offered(kind_of(visibility, None, None), torch.float32, 64) == ["triton"]
    for terms, p in (("none", 0.1), ("offset", 0), ("relative", 0), ("segments", 0)):
        call = Cases().attention(terms=terms, p=p).arguments
        assert offered(kind_of(visibility, call["terms"], call["drop"]), torch.float16, 64) == OURS


def test_a_row_of_one_token_is_not_given_to_cudnn():
    attention = RoutedAttention()
    attention.use({"whole": "cudnn"})  # It would raise here, as it does on a GPU for such a row.
    case = trials.layer("whole", Cases(dtype=torch.float16), OpShapes(seq_len=1), 2)
    assert disagreement(attention, case) is None


def test_the_setting_names_every_candidate():
    assert get_args(AttentionName) == ("auto", *CANDIDATES)


@pytest.mark.parametrize("kind", KINDS)
def test_trials_are_of_their_kind_and_the_timed_one_of_the_real_size(kind):
    shapes = replace(MODERN, memory=8 * (kind == "segments"))
    layer = trials.layer(kind, Cases(), shapes, rows=5)
    assert (layer.arguments["q"].shape, layer.arguments["k"].shape[1]) == ((5, 24, 3, 16), 24 + shapes.memory)
    for case in (layer, *trials.checks(kind, Cases(), shapes)):
        assert kind_of(*(case.arguments[name] for name in ("visibility", "terms", "drop"))) == kind


class Gpus:
    """Stand-ins for the candidates, which run the reference, and a timer that looks their times up."""

    def __init__(self, monkeypatch):
        self.times, self.wrong, self.timed, self.ran = {0: TIMES, 1: TIMES}, set(), [], []
        self.local = threading.local()
        self.local.rank = 0
        for name, candidate in CANDIDATES.items():
            monkeypatch.setitem(CANDIDATES, name, candidate._replace(attention=self._stand_in(name)))

    def _stand_in(self, name):
        def attention(*arguments, **named):
            self.local.last = name
            self.ran.append(name)
            return reference.attention(*arguments, **named) + ((self.local.rank, name) in self.wrong)

        return attention

    def timer(self, work):
        work()
        self.timed.append((self.local.rank, self.local.last))
        return 1.0 * self.times[self.local.rank][self.local.last]

    def start(self, shapes=PLAIN, rows=2, names=("A100",), dtype=torch.float16):
        """The choice of ranks with GPUs of these names, each in a thread."""
        self.timed.clear()
        self.ran.clear()
        barrier, values = threading.Barrier(len(names), timeout=30), {}

        def gather(value):
            values[self.local.rank] = value
            barrier.wait()
            gathered = [values[rank] for rank in range(len(names))]
            barrier.wait()
            return gathered

        def choose(rank):
            self.local.rank = rank
            tuner = AttentionTuner(CPU, dtype, shapes, rows, Collective(rank, len(names), gather))
            return tuner.fastest(names[rank], self.timer)

        with ThreadPoolExecutor(len(names)) as pool:
            first, *others = pool.map(choose, range(len(names)))
        assert all(other == first for other in others)
        return first


@pytest.fixture
def gpus(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "maskwork")
    return Gpus(monkeypatch)


def test_the_fastest_is_taken_for_each_kind_of_call_and_logged(gpus, caplog):
    assert gpus.start() == {"whole": "cudnn", "packed": "varlen", "none": "triton_wide"}
    assert "Attention on packed rows: varlen." in caplog.text and "varlen 3, triton_wide 4," in caplog.text
    assert gpus.start(WITH_DROPOUT) == {"none": "triton_wide"} and set(gpus.ran) == set(OURS)
    assert gpus.start(replace(PLAIN, position_terms=("none", "offset"))).keys() == {"none", "offset"}
    assert gpus.start(MODERN) == gpus.start() | {"banded": "varlen", "window": "triton_wide"}
    assert gpus.start(replace(WITH_DROPOUT, windows=(2,))) == {"window": "triton_wide"}
    assert gpus.start(dtype=torch.float32) == {} and not gpus.ran


def test_on_hopper_what_never_wins_is_not_even_compiled(gpus):
    choice = gpus.start(names=["NVIDIA H100 80GB HBM3"])
    assert choice == {"whole": "cudnn", "packed": "triton_deep", "none": "triton_deep"}
    assert set(gpus.ran) == {"triton", "triton_deep", "cudnn"}
    assert gpus.start(names=["NVIDIA H100 80GB HBM3", "A100"])["packed"] == "varlen"


def test_for_wide_heads_all_of_torchs_kernels_are_timed_even_on_hopper(gpus):
    choice = gpus.start(replace(PLAIN, head_size=256), names=["NVIDIA H100 80GB HBM3"])
    assert choice == {"whole": "cudnn", "packed": "varlen"}
    assert set(gpus.ran) == {"triton", "flash", "cudnn", "varlen"}


def test_a_tie_goes_to_the_default(gpus):
    gpus.times = {0: {"triton": 1.0, "triton_wide": 0.98, "triton_deep": 1.0}}
    assert gpus.start(WITH_DROPOUT) == gpus.start(WITH_DROPOUT) == {"none": "triton"}


def test_grouped_heads_need_no_keyword_that_torch_lacks(flash_on_the_host, monkeypatch):
    from torch.nn.attention import varlen

    def of_torch_2_11(*tensors, scale, window_size):
        return newer(*tensors, scale=scale, window_size=window_size)

    newer = torch_kernels._varlen_attn()
    monkeypatch.setattr(varlen, "varlen_attn", of_torch_2_11)
    monkeypatch.setattr(torch_kernels, "_varlen_attn", torch_kernels._varlen_attn.__wrapped__)
    assert disagreement(torch_kernels.varlen, trials.layer("packed", Cases(), MODERN, rows=2)) is None


def test_the_time_is_the_kernels_however_slow_the_host(monkeypatch):
    """A model of a queue: the device starts each item once it is free and the host has launched it."""
    clock = SimpleNamespace(host=0.0, device=0.0)

    def launch(on_host, on_device):
        clock.host += on_host
        clock.device = max(clock.device, clock.host) + on_device

    class Event(SimpleNamespace):
        def record(self):
            launch(0, 0)
            self.at = clock.device

        def query(self):
            return self.at <= clock.host

        def synchronize(self):
            clock.host = max(clock.host, self.at)

        def elapsed_time(self, end):
            return end.at - self.at

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: SimpleNamespace(zero_=lambda: launch(0.01, 0.1)))
    assert timing.device_milliseconds(lambda: [launch(1, 0.02) for _ in range(3)]) == pytest.approx(0.06)


def test_a_candidate_that_is_wrong_or_refuses_the_real_size_is_left_out(gpus, caplog):
    gpus.wrong = {(0, "cudnn")}
    gpus.times = {0: {name: time for name, time in TIMES.items() if name != "flash"}}
    assert gpus.start()["whole"] == "varlen" and (0, "cudnn") not in gpus.timed
    assert "cannot use cudnn: on rank 0, output 0 is off by" in caplog.text
    assert "cannot use flash: on rank 0, KeyError" in caplog.text


def test_the_next_start_times_nothing_but_checks_the_winner(gpus):
    first = gpus.start(WITH_DROPOUT)
    gpus.times = {0: TIMES | {"triton_deep": 1}}
    assert gpus.start(WITH_DROPOUT) == first and not gpus.timed and set(gpus.ran) == {"triton_wide"}
    for changed in ({"rows": 3}, {"names": ["L40S"]}, {"dtype": torch.bfloat16}):
        assert gpus.start(WITH_DROPOUT, **changed) == {"none": "triton_deep"}
    assert gpus.start(replace(WITH_DROPOUT, seq_len=25)) == {"none": "triton_deep"}
    gpus.wrong = {(0, "triton_wide")}
    assert gpus.start(WITH_DROPOUT) == {"none": "triton_deep"} and not gpus.timed


@pytest.mark.parametrize("content", ["", '{"triton": "fast"}', '{"triton": -1}', "[]"])
def test_a_spoilt_cache_is_made_again(content, gpus, tmp_path, caplog):
    first = gpus.start(WITH_DROPOUT)
    [file] = tmp_path.rglob("*.json")
    file.write_text(content)
    assert gpus.start(WITH_DROPOUT) == first and len(gpus.timed) == 3 and f"Cannot read {file}" in caplog.text
    assert gpus.start(WITH_DROPOUT) == first and not gpus.timed


def test_a_cache_that_cannot_be_written_does_not_end_the_run(gpus, tmp_path, caplog):
    (tmp_path / "cache").touch()
    assert gpus.start(WITH_DROPOUT) == {"none": "triton_wide"} and "Cannot write" in caplog.text


def test_ranks_agree_on_what_is_fastest_for_the_slowest_and_right_on_all(gpus):
    gpus.times = {0: TIMES | {"flash": 9}, 1: TIMES | {"varlen": 9}}
    gpus.wrong = {(1, "cudnn")}
    assert set(gpus.start(names=("A100", "A100")).values()) == {"triton_wide"}


def test_ranks_agree_when_only_some_have_a_cache(gpus):
    assert gpus.start(WITH_DROPOUT) == {"none": "triton_wide"}
    gpus.times[1] = TIMES | {"triton_wide": 9}
    assert gpus.start(WITH_DROPOUT, names=("A100", "L40S")) == {"none": "triton_deep"}
    assert {rank for rank, _ in gpus.timed} == {1}


@pytest.fixture
def choose(gpus, monkeypatch):
    """`ops.choose_attention`, as if the Triton back end had been selected."""
    monkeypatch.setattr(backends, "_selected", {"cpu": {"attention": RoutedAttention()}})
    monkeypatch.setattr(autotune, "device_milliseconds", gpus.timer)
    return lambda force, shapes=PLAIN, dtype=torch.float16: ops.choose_attention(
        CPU, dtype, force, shapes, 2, Collective()
    )


@pytest.mark.parametrize(
    ("force", "routes"),
    [("flash", ["flash"] + 6 * ["triton"]), ("varlen", 3 * ["varlen"] + 4 * ["triton"])]
    + [(name, 7 * [name]) for name in OURS],
)
def test_a_forced_candidate_gets_the_calls_that_it_computes(force, routes, choose, gpus):
    choose(force)
    gpus.ran.clear()
    for kind in KINDS:
        trials.layer(kind, Cases(dtype=torch.float16), MODERN, 1).call(ops.attention)
    assert gpus.ran == routes and not gpus.timed


@pytest.mark.parametrize(
    ("force", "arguments", "message"),
    [
        ("flash", {"shapes": WITH_DROPOUT}, "needs model.dropout=0"),
        ("varlen", {"shapes": replace(PLAIN, position_terms=("segments",))}, "without relative positions"),
        ("flash", {"shapes": replace(PLAIN, windows=(2,))}, "takes no sliding window"),
        ("triton_wide", {"dtype": torch.float32}, "needs train.precision=bf16 or fp16"),
        ("triton", {"shapes": replace(PLAIN, head_size=288)}, "heads of at most 256, not 288"),
        ("triton", {"shapes": replace(PLAIN, attends=False)}, "needs a model with attention"),
        ("cudnn", {}, "fails its self-check: on rank 0, output 0 is off"),
    ],
)
def test_forcing_what_cannot_work_is_an_error(force, arguments, message, choose, gpus):
    gpus.wrong = {(0, "cudnn")}
    with pytest.raises(UserError, match=message):
        choose(force, **arguments)
