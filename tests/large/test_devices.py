"""What matters on a GPU, as far as the CPU can show it."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from torch import nn
from torch.utils.data import TensorDataset
from torch.utils.data._utils.pin_memory import pin_memory

import fulmen
from fulmen.data import processes as worker_processes
from fulmen.data.loader import LoadedBatch
from fulmen.engine import cuda_graphs
from tests.helpers import QUIET, assert_same, batches, classifier, loader, mlp, sgd, train_by_hand, trainer
from tests.processes import on_ranks


def test_a_keyword_follows_a_network_that_is_on_the_device_already():
    module = classifier(net=mlp().to("meta"), table=torch.ones(3))
    assert module.to("meta").table.is_meta
    assert classifier(table=torch.ones(3)).half().table.dtype == torch.float32


def test_a_batch_that_is_on_a_device_is_not_pinned():
    on_device, on_host = (LoadedBatch({"x": [torch.ones(2, device=one)]}, False, {}) for one in ("meta", "cpu"))
    assert worker_processes._finish(on_host, pins=True, is_in_worker=False) is on_host
    hidden = worker_processes._finish(on_device, pins=True, is_in_worker=False)
    (passed,) = worker_processes._ending_workers(iter([pin_memory(hidden)]))
    assert passed is on_device


@pytest.mark.parametrize("mode", ["default", "max-autotune-no-cudagraphs", "reduce-overhead"])
def test_cuda_graphs_are_found_however_they_are_asked_for(mode):
    modules = [classifier(), classifier(), classifier(net=torch.compile(mlp(), mode=mode))]
    modules[0].compile(mode=mode)
    modules[1].net.compile(mode=mode)
    for module in modules:
        if mode == "reduce-overhead":
            with pytest.raises(ValueError, match="CUDA graphs"):
                cuda_graphs.refuse_split(module)
        else:
            cuda_graphs.refuse_split(module)


def compiled_graphs(devices):
    from lightning.pytorch.strategies import DDPStrategy

    graphs, wide = [], [nn.Linear(4, 600), nn.Linear(600, 600), nn.Linear(600, 600), nn.Linear(600, 3)]
    net = torch.compile(nn.Sequential(*wide), backend=lambda graph, _: graphs.append(graph) or graph.forward)
    data = fulmen.DataModule(TensorDataset(*batches([8])[0]), batch_size=4, global_batch_size=8)
    flags = {"strategy": DDPStrategy(bucket_cap_mb=1), "devices": devices, "deterministic": True}
    trainer(max_epochs=1, **flags).fit(classifier(net=net), data)
    return {sum("linear" in str(node.target) for node in graph.graph.nodes) for graph in graphs}


@pytest.mark.slow
def test_fixed_order_sums_leave_a_compiled_graph_whole():
    assert on_ranks(compiled_graphs, 2) == [{4}] * 2


def test_a_model_with_the_hubs_mixin_trains():
    from huggingface_hub import PyTorchModelHubMixin

    class Shared(nn.Module, PyTorchModelHubMixin):
        def __init__(self, width=3):
            super().__init__()
            self.net = mlp()

        def forward(self, x):
            return self.net(x)

    Shared().save_pretrained("saved")
    module = classifier(net=Shared.from_pretrained("saved").train(), optim=sgd())
    fulmen.fit(module, loader(batches([4, 4])), run_dir="run", max_epochs=1, **QUIET)
    assert_same(module.net.net, train_by_hand(mlp(), batches([4, 4])))


@pytest.mark.slow
def test_more_text_than_a_safetensors_header_holds_is_written_in_order():
    texts = [f"{number:04}" * 250_000 for number in range(110)]
    module = fulmen.Module(forward=lambda self, batch, stage: {"text": list(batch)}, optim=None)
    writer = fulmen.callbacks.PredictionWriter("text", "out")
    trainer(callbacks=[writer]).predict(module, torch.utils.data.DataLoader(texts, 10), return_predictions=False)
    paths = sorted(Path("out").iterdir())
    assert len(paths) == 2 and [t for p in paths for t in json.loads(safe_open(p, "pt").metadata()["text"])] == texts
