"""Process groups that wait for nobody, whichever back end the script asks for.

CUDA tensors go through torch's real NCCL group, so its checks and its buffers are the real ones,
down to `../cuda/nccl.c`. Tensors on the host go to torch's fake group.
"""

import inspect
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from .findings import Findings

_ON_HOST = "dry"
_NCCL_ID_BYTES = 128
_NO_PEER = "The script waited for Python objects from another rank, and kept those that it had."
_stores: list[dist.Store] = []  # C++ holds a store without keeping its Python object alive


class LoneStore(dist.Store):
    """A store for one rank alone: a key that only another rank would set is there at once."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self._values: dict[str, bytes] = {}
        _stores.append(self)

    def set(self, key: str, value: Any) -> None:
        self._values[key] = value.encode() if isinstance(value, str) else bytes(value)

    def get(self, key: str) -> bytes:
        return self._values.get(key, bytes(_NCCL_ID_BYTES))

    def add(self, key: str, value: int) -> int:
        self.set(key, str(total := int(self._values.get(key, b"0")) + value))
        return total

    def compare_set(self, key: str, expected: Any, wanted: Any) -> bytes:
        self.set(key, wanted)
        return self.get(key)

    def check(self, keys: Sequence[str]) -> bool:
        return all(key in self._values for key in keys)

    def delete_key(self, key: str) -> bool:
        return self._values.pop(key, None) is not None

    def num_keys(self) -> int:
        return len(self._values)

    def wait(self, *args: Any) -> None:
        pass

    def clone(self) -> "LoneStore":
        return self


def wait_for_nobody(findings: Findings) -> None:
    """Patch `torch.distributed` so that no call blocks on another rank."""
    # NCCL's monitor would poll the store from a thread of its own, even while Python exits.
    os.environ.update(TORCH_NCCL_ENABLE_MONITORING="0", TORCH_NCCL_DUMP_ON_TIMEOUT="0")
    os.environ.pop("TORCH_DISTRIBUTED_DEBUG", None)  # which compares each collective over gloo
    dist.set_debug_level(dist.DebugLevel.OFF)
    for module in (dist, sys.modules["torch.distributed.rendezvous"]):
        vars(module).update(TCPStore=LoneStore, FileStore=LoneStore)
    dist.Backend.register_backend(_ON_HOST, _fake_group, extended_api=True, devices=["cpu"])
    c10d._new_process_group_helper = _with_dry_backends(c10d._new_process_group_helper)

    def received(*args: Any, **kwargs: Any) -> None:
        findings.note(_NO_PEER)

    def broadcast_object_list(
        object_list: Any,
        src: Any = None,
        group: Any = None,
        device: Any = None,
        group_src: Any = None,
    ) -> None:
        source = (src or 0) if group_src is None else group_src
        if source != dist.get_rank(None if group_src is None else group):
            received()

    def scatter_object_list(
        scatter_object_output_list: Any,
        scatter_object_input_list: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if scatter_object_input_list and scatter_object_input_list[0] is not None:
            scatter_object_output_list[0] = scatter_object_input_list[0]
        else:
            received()

    def gather_object(obj: Any, object_gather_list: Any = None, *args: Any, **kwargs: Any) -> None:
        if object_gather_list:
            object_gather_list[:] = [obj] * len(object_gather_list)

    replaced = {
        "broadcast_object_list": broadcast_object_list,
        "scatter_object_list": scatter_object_list,
        "gather_object": gather_object,
        "recv_object_list": received,
        "monitored_barrier": lambda *args, **kwargs: None,
        "split_group": _split_group,
    }
    for module in (dist, c10d):
        vars(module).update(replaced)


def _fake_group(common: Any, options: Any) -> Any:
    from torch._C._distributed_c10d import FakeProcessGroup

    return FakeProcessGroup._create_internal(common.group_rank, common.group_size)


def _with_dry_backends(new_group: Any) -> Any:
    """Wrap torch's group constructor to use NCCL for CUDA and the fake group for the host."""
    signature = inspect.signature(new_group)

    def new_dry_group(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        requested = arguments["backend"]
        # A group of NCCL alone must go on refusing tensors that are on the host.
        if requested not in ("nccl", "cuda:nccl", "undefined"):
            arguments |= {
                "backend": dist.Backend(f"cpu:{_ON_HOST},cuda:nccl"),
                "backend_options": None,
            }
        if arguments.get("device_id"):
            warnings.filterwarnings("ignore", r"barrier\(\): using the device under current")
        # Groups that are bound to a device are made by splitting, which takes every rank.
        group, store = new_group(**arguments | {"device_id": None})
        if group in c10d._world.pg_map:
            c10d._world.pg_map[group] = requested, store  # for `get_backend`
        return group, store

    return new_dry_group


def _split_group(parent_pg: Any = None, split_ranks: Any = (), *args: Any, **kwargs: Any) -> Any:
    ranks = dist.get_process_group_ranks(parent_pg or dist.group.WORLD)
    splits = [[ranks[index] for index in split] for split in split_ranks]
    return dist.new_subgroups_by_enumeration(splits, backend=dist.get_backend(parent_pg))[0]
