"""One of two ranks: `gloo_rank.py RANK STORE`. Prints each category that it has checked."""

import os
import sys
from datetime import timedelta

import torch.distributed as dist

from harness.shard.placement import Mesh
from harness.shard.propagate import propagate
from op_cases import cases_of
from ranks import check_rank, gloo_links, placed, random_inputs, single_shards, whole_result
from support import graph_of, one_op

OPS = """F.gelu torch.add Tensor.view torch.mean F.softmax F.linear F.conv2d F.embedding
nn.SyncBatchNorm F.layer_norm F.max_pool2d F.scaled_dot_product_attention F.cross_entropy
Tensor.cpu scans.mamba2_scan"""

os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
dist.init_process_group(
    "gloo", f"file://{sys.argv[2]}", timedelta(seconds=120), world_size=2, rank=int(sys.argv[1])
)
for name in OPS.split():
    inputs, args = next(cases_of(name))
    model = one_op(name, *inputs, **args)
    graph = graph_of(model["inputs"], *model["ops"])
    for shards in single_shards(graph):
        sharded = propagate(placed(graph, shards), Mesh(("a",), (2,)))
        tensors = random_inputs(sharded.graph)
        check_rank(sharded, tensors, whole_result(sharded, tensors), gloo_links(sharded.mesh))
    print(graph.nodes[-1].instance.call.op.category)
dist.destroy_process_group()
