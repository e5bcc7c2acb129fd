"""NCCL's rules, on process groups that are really gloo's.

NCCL takes only contiguous tensors on the rank's GPU, and one rank to a GPU. It has no tags and compares nothing: the
n-th call of each rank on a communicator is one transfer, and calls that differ hang or corrupt memory. Here the ranks
first exchange a description of the call, and a difference is a fault.
"""

import functools
import json
import os
from collections import defaultdict
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from tests.simulated_cuda import ops, report
from tests.simulated_cuda.memory import gpu_of, memory_of, touch
from tests.simulated_cuda.streams import Stream, current, host_wait
from tests.simulated_cuda.transfers import Transfer, channel


class Collective(NamedTuple):
    kind: str
    in_place: bool = False
    """If so, the first argument is the tensors. If not, it is the outputs and the second is the inputs."""


# Every function of torch.distributed ends in one of these methods of a group, whose names vary with torch's version.
_METHODS = {
    Collective("all_reduce", in_place=True): ("allreduce", "allreduce_coalesced"),
    Collective("broadcast", in_place=True): ("broadcast",),
    Collective("reduce", in_place=True): ("reduce",),
    Collective("all_gather"): (
        *("allgather", "_allgather_base", "all_gather_single"),
        *("allgather_into_tensor_coalesced", "all_gather_single_coalesced"),
    ),
    Collective("reduce_scatter"): (
        *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
        *("reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced"),
    ),
    Collective("all_to_all"): ("alltoall", "alltoall_base", "all_to_all_single"),
    Collective("gather"): ("gather",),
    Collective("scatter"): ("scatter",),
}
_DESCRIPTION_BYTES = 512
_gloo_wait = dist.Work.wait
_gloo = {name: getattr(dist.ProcessGroup, name) for name in ("allgather", "send", "recv", "barrier")}
_backends = {}
"""What each group that stands in for NCCL was asked to be: "nccl", or a mix such as "cpu:gloo,cuda:nccl"."""
_streams = defaultdict(Stream)
_used = set()
"""The groups that have had a collective of tensors, and so know their GPU."""


class _Batching:
    size = 0
    """Messages in the batch that is being started."""


def _uses_nccl(group, tensors):
    if group not in _backends:
        return False
    return "gloo" not in _backends[group] or any(tensor.is_cuda for tensor in tensors)


def _start(kind, read, written, stream, channel, job):
    """Check and count a transfer, and put it on `stream`, behind what the current stream holds."""
    site, tensors = report.call_site(), read + written
    if current.stream.capture:
        raise report.fault(f"NCCL's {kind} is captured, which this device cannot replay, at {site}")
    ops.require_current_gpu(tensors, f"NCCL's {kind}")
    if not all(tensor.is_contiguous() for tensor in tensors):
        raise report.fault(f"a tensor that is not contiguous is given to NCCL's {kind} at {site}")
    key = f"{kind} {str(tensors[0].dtype).removeprefix('torch.')}" if tensors else kind
    report.count("collectives", key)
    report.count("collective_bytes", key, max(sum(x.nbytes for x in side) for side in (read, written)))
    stream.wait_stream(current.stream)
    stream.tick()
    for tensor in read:
        touch(tensor, stream, False, site)
    for tensor in written:
        touch(tensor, stream, True, site)
    return Transfer(stream, channel, job, [tensor.untyped_storage() for tensor in tensors])


def _describe(call):
    gpu = f"{os.environ.get('NCCL_HOSTID')}/{torch.cuda.get_device_properties().uuid}"  # NCCL compares within a host.
    fields = {"call": call, "gpu": gpu, "site": report.call_site()}
    return json.dumps(fields).encode().ljust(_DESCRIPTION_BYTES)


def _as_tensor(description):
    return torch.frombuffer(bytearray(description), dtype=torch.uint8)


def _compare(descriptions):
    ranks = [json.loads(bytes(description.tolist())) for description in descriptions]
    if len({rank["gpu"] for rank in ranks}) < len(ranks):
        raise report.fault("Duplicate GPU detected: two ranks of one NCCL group are on the same GPU")
    if len({rank["call"] for rank in ranks}) > 1:
        calls = sorted({f"{rank['call']} at {rank['site']}" for rank in ranks})
        raise report.fault(f"NCCL would hang or corrupt memory, as these calls meet: {'; '.join(calls)}")


def _agree(group, description):
    descriptions = [_as_tensor(description) for _ in range(group.size())]
    _gloo_wait(_gloo["allgather"](group, [descriptions], [_as_tensor(description)]))
    _compare(descriptions)


def _splits(group, arguments):
    """The elements that an all-to-all expects from each rank, and those that it sends to each."""
    if isinstance(arguments[0], list):
        return [[tensor.numel() for tensor in side] for side in arguments[:2]]
    return [
        [rows * tensor.shape[1:].numel() for rows in splits or [len(tensor) // group.size()] * group.size()]
        for tensor, splits in zip(arguments[:2], arguments[2:4], strict=True)
    ]


def _agree_on_splits(group, splits, site):
    everyone = [torch.tensor(splits) for _ in range(group.size())]
    _gloo_wait(_gloo["allgather"](group, [everyone], [torch.tensor(splits)]))
    expected, sent = torch.stack(everyone).unbind(1)
    if not expected.equal(sent.T):
        raise report.fault(f"NCCL would hang or corrupt memory, as ranks expect other sizes than are sent at {site}")


def _aliases(arguments):
    """The same memory, safe from a later `.data = ...` and of no concern to autograd."""
    with ops.unobserved():
        return tree_map_only(torch.Tensor, lambda tensor: tensor.data, arguments)


def _collective(collective, method):
    def call(group, *arguments):
        options = arguments[-1]
        written = ops.tensors_in(arguments[:1])
        read = written if collective.in_place else ops.tensors_in(arguments[1:2])
        if not _uses_nccl(group, read + written):
            if any(gpu_of(tensor) is not None for tensor in read + written):
                host_wait()  # gloo copies device tensors to the host.
            return method(group, *arguments)
        _used.add(group)
        root = getattr(options, "rootRank", None)
        if collective.kind == "broadcast" and root == group.rank():
            written = []
        alike = written if collective.kind == "scatter" else read
        size = "any number" if collective.kind == "all_to_all" else sum(tensor.numel() for tensor in alike)
        details = [f"{collective.kind} of {size} {alike[0].dtype}"]
        if root is not None:
            details.append(f"root {root}")
        if hasattr(options, "reduceOp"):
            details.append(options.reduceOp.op.name)
        description, aliases = _describe(", ".join(details)), _aliases(arguments)
        splits = collective.kind == "all_to_all" and (_splits(group, aliases), report.call_site())

        def job():
            _agree(group, description)
            if splits:
                _agree_on_splits(group, *splits)
            _gloo_wait(method(group, *aliases))

        stream = _streams[group] if options.asyncOp else current.stream
        transfer = _start(collective.kind, read, written, stream, channel(group), job)
        if options.asyncOp:
            return transfer
        transfer.wait()
        return None

    return call


def _barrier(group, opts):
    """The one collective that blocks the host."""
    if group not in _backends:
        return _gloo["barrier"](group, opts=opts)
    guess = dist.get_rank() % torch.cuda.device_count()
    if group not in _used and not opts.device_ids and guess != current.gpu:
        raise report.fault(f"a barrier would guess GPU {guess}, and not {current.gpu}, at {report.call_site()}")
    job = functools.partial(_agree, group, _describe("barrier"))
    transfer = _start("barrier", [], [], current.stream, channel(group), job)
    host_wait()
    return transfer


def _message(kind):
    """`send` or `recv`. Two ranks' messages share one stream, whatever their direction, unless batched together."""

    def call(group, tensors, peer, tag):
        if not _uses_nccl(group, tensors):
            return _gloo[kind](group, tensors, peer, tag)
        (tensor,) = tensors
        source, target = (group.rank(), peer) if kind == "send" else (peer, group.rank())
        description = _describe(f"a message of {tensor.numel()} {tensor.dtype} from {source} to {target}")
        if _Batching.size > 1:
            stream, gloo_tag = _streams[group], 1 if source < target else 2
        elif _Batching.size:
            stream, gloo_tag = _streams[group], 0
        else:
            report.count("unbatched_messages", report.call_site())
            stream, gloo_tag = _streams[group, peer], 0
        aliases = _aliases(tensors)

        def job():
            ours, theirs = _as_tensor(description), _as_tensor(description)
            for work in (_gloo["recv"](group, [theirs], peer, gloo_tag), _gloo["send"](group, [ours], peer, gloo_tag)):
                _gloo_wait(work)
            _compare([ours, theirs])
            _gloo_wait(_gloo[kind](group, aliases, peer, gloo_tag))

        read, written = (tensors, []) if kind == "send" else ([], tensors)
        transfer = _start(kind, read, written, stream, channel(group, peer, gloo_tag), job)
        memory_of(tensor).recorded_streams.add(stream)
        return transfer

    return call


def _batch_isend_irecv(messages):
    _Batching.size = len(messages)
    try:
        return [message.op(message.tensor, message.peer, group=message.group, tag=message.tag) for message in messages]
    finally:
        _Batching.size = 0


def _install_groups(carrier):
    real_init, real_new_group, real_backend = dist.init_process_group, dist.new_group, dist.get_backend
    c10d = dist.distributed_c10d
    real_object_device = c10d._get_object_coll_device

    def init_process_group(backend=None, *args, device_id=None, pg_options=None, **options):
        real_init(carrier, *args, **options)
        backend = "nccl" if backend == "fake" else backend or "cpu:gloo,cuda:nccl"
        if "nccl" in backend:
            _backends[dist.group.WORLD] = backend

    def new_group(ranks=None, timeout=None, backend=None, *, device_id=None, pg_options=None, **options):
        group = real_new_group(ranks, timeout, carrier, **options)
        backend = backend or get_backend()
        if "nccl" in backend and isinstance(group, dist.ProcessGroup):
            _backends[group] = backend
        return group

    def get_backend(group=None):
        return _backends.get(group or dist.group.WORLD) or real_backend(group)

    vars(dist).update(
        init_process_group=init_process_group,
        new_group=new_group,
        get_backend=get_backend,
        is_nccl_available=lambda: True,
        batch_isend_irecv=_batch_isend_irecv,
    )
    c10d._get_object_coll_device = lambda group: "cuda" if get_backend(group) == "nccl" else real_object_device(group)


def install(patience, dry):
    Transfer.patience, Transfer.dry = patience, dry
    _install_groups("fake" if dry else "gloo")
    torch._C._distributed_c10d._dump_nccl_trace = lambda **options: b"the flight recorder"
    group = dist.ProcessGroup
    for collective, names in _METHODS.items():
        for name in filter(functools.partial(hasattr, group), names):
            setattr(group, name, _collective(collective, getattr(group, name)))
    group.barrier, group.send, group.recv = _barrier, _message("send"), _message("recv")
