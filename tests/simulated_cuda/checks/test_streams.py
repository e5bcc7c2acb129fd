"""Each planted race is caught, and the same program passes once it has the wait that it lacked."""

import functools

import pytest
import torch

from tests.simulated_cuda.checks.support import assert_fault, run_clean


def read_too_early(careful):
    x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    if careful:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    torch.cuda.synchronize()


def overwrite_too_early(careful):
    x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        early = side.record_event()
        x.sum()
        late = side.record_event()
    (late if careful else early).wait()
    x.zero_()


def write_overlapping_parts(careful):
    x = torch.ones(4, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        x[:2].zero_()
    x[2 if careful else 1 :].zero_()


def read_a_download_too_early(careful):
    host = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    if careful:
        event = torch.cuda.current_stream().record_event()
        while not event.query():
            pass
    host.numpy()


def refill_an_upload_too_early(careful):
    host = torch.ones(4).pin_memory()
    host.to("cuda", non_blocking=not careful)
    host.zero_()


def free_too_early(careful):
    x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    if careful:
        x.record_stream(side)
    del x
    torch.zeros(4, device="cuda")


def free_after_a_chain_of_waits(careful):
    """The careful form is how ZeRO-3 drops weights that it has prefetched in vain."""
    x, first, second = torch.ones(4, device="cuda"), torch.cuda.Stream(), torch.cuda.Stream()
    first.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(first):
        x.sum()
    if careful:
        second.wait_stream(first)
    x.record_stream(second)
    del x
    torch.zeros(4, device="cuda")


def allocate_before_the_stream_has_waited(careful):
    """The careful form is how ZeRO-1 and 2 treat the gradient buffer that they allocate on their reduction stream."""
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        gradients = torch.ones(4, device="cuda")
    main.wait_stream(side)
    gradients.sum()
    del gradients
    if careful:
        side.wait_stream(main)
    with torch.cuda.stream(side):
        torch.ones(4, device="cuda")


def fill_a_used_block_from_another_stream(careful):
    side = torch.cuda.Stream()
    torch.ones(4, device="cuda").sum()
    x = torch.empty(4, device="cuda")
    if careful:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.zero_()


def time_unfinished_work(careful):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    torch.ones(4, device="cuda")
    end.record()
    if careful:
        end.synchronize()
    start.elapsed_time(end)


RACES = {
    read_too_early: "a race between checks/test_streams.py",
    overwrite_too_early: "a race between",
    write_overlapping_parts: "a race between",
    read_a_download_too_early: "a race between",
    refill_an_upload_too_early: "a race between",
    free_too_early: "memory that was freed while in use",
    free_after_a_chain_of_waits: "memory that was freed while in use",
    allocate_before_the_stream_has_waited: "memory that was freed while in use",
    fill_a_used_block_from_another_stream: "memory that was freed while in use",
    time_unfinished_work: "the time of an event",
}


def carelessly(program, rank):
    program(careful=False)


def all_carefully(rank):
    for program in RACES:
        program(careful=True)
        torch.cuda.synchronize()


@pytest.mark.parametrize("program", RACES)
def test_a_planted_race_is_caught(program):
    assert_fault(functools.partial(carelessly, program), RACES[program])


def test_the_same_programs_pass_with_their_waits():
    assert run_clean(all_carefully)["faults"] == {}
