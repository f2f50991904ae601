"""A script for `test_launchers.py` to start as users start theirs."""

import sys

import torch

from tests.helpers import batches, classifier, sgd, trainer

if __name__ == "__main__":
    strategy, devices, nodes = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    module = classifier(optim=sgd())
    run = trainer(max_epochs=2, accumulate_grad_batches=2, strategy=strategy, devices=devices, num_nodes=nodes)
    run.fit(module, torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*batches([16])[0]), 4))
    if run.is_global_zero:
        torch.save(module.net.state_dict(), "weights.pt")
