"""One of two processes of DistributedDataParallel, over gloo: `distributed.py FOLDER RANK`."""

import os
import sys
import warnings
from pathlib import Path

import torch
from torch import distributed, nn, optim
from torch.testing import assert_close

import tensmith


def main(folder, rank):
    sys.path.append(str(Path(__file__).parents[1]))
    from trainees import Twin, perceptron, rows

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    warnings.filterwarnings("error", ".*PyTorch")
    torch.manual_seed(0)
    model, regime = (
        perceptron(nn.Linear(20, 600), nn.Linear(600, 600), nn.Linear(600, 20)),
        {"max_grad_norm": 0.2, "accumulation_steps": 2},
    )
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
    twin = Twin(model, optimizer, **regime)
    # Buckets so small that Dynamo cuts the graph, to overlap the exchange with the backward pass.
    parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    step = tensmith.train_step(parallel, optimizer, fallback=False, **regime)
    for _ in range(6):
        x, labels = rows(16)
        step(x[rank::2], labels[rank::2])
        twin(x, labels)
        assert_close(model.state_dict(), twin.model.state_dict(), rtol=1e-4, atol=1e-5)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
