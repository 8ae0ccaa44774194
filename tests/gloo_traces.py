"""Profile real DDP on two gloo ranks, healthy and with faults planted.

    python tests/gloo_traces.py FOLDER FAULT_SECONDS TOKENS

It writes FOLDER/CASE-RANK.json, for each of CASES.
"""

import os
import sys
import time
from pathlib import Path

CASES = {"healthy": None, "loader": "the data loader", "rank": "waiting for other ranks"}
STEPS, WIDTH = 3, 512


class Batches:
    def __init__(self, batch, stall_s):
        self.batch, self.stall_s = batch, stall_s

    def __len__(self):
        return STEPS + 2

    def __getitem__(self, index):
        time.sleep(self.stall_s)
        return self.batch


def train(rank, folder, fault_s, tokens):
    torch.set_num_threads(1)
    store = f"file://{folder.absolute()}/store"
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    layers = (torch.nn.Linear(WIDTH, WIDTH) for _ in range(3))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for case in CASES:
        batches = Batches(torch.randn(tokens, WIDTH), fault_s * (case == "loader"))
        schedule = torch.profiler.schedule(wait=1, warmup=1, active=STEPS, repeat=1)
        with torch.profiler.profile(schedule=schedule, record_shapes=True) as profiler:
            for batch in torch.utils.data.DataLoader(batches, batch_size=None):
                loss = model(batch).square().mean()
                time.sleep(fault_s * (case == "rank" and rank == 1))
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                profiler.step()
        profiler.export_chrome_trace(str(folder / f"{case}-{rank}.json"))
        torch.distributed.barrier()


if __name__ == "__main__":
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    import torch
    import torch._dynamo  # which the optimizer imports, once and not in each rank

    arguments = Path(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])
    torch.multiprocessing.start_processes(train, arguments, 2, start_method="fork")
