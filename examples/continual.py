"""Fashion-MNIST as five tasks of two classes, each learnt in a new process: fine-tuning, replay and joint training."""

import subprocess
import sys

import fashion_data
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics.classification import MulticlassAccuracy

import fulmen

TASKS = ["T-shirt, trouser", "pullover, dress", "coat, sandal", "shirt, sneaker", "bag, boot"]
MEMORY = {"fine-tuning": 0, "replay": 2000}


def forward(self, batch, stage):
    logits = self.net(batch[0])
    return {"loss": F.cross_entropy(logits, batch[1], label_smoothing=0.1), "preds": logits, "target": batch[1]}


def new_module():
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Flatten(), nn.Dropout(0.2), nn.Linear(784, 256), nn.ReLU(), nn.Dropout(0.3), nn.Linear(256, 10)
    )
    return fulmen.Module(
        forward=forward, net=net, metrics={"validate": {"acc": MulticlassAccuracy(10, average="micro")}}
    )


def tasks_of(split):
    images, labels = fashion_data.load(args, split)
    return [TensorDataset(images[labels // 2 == task], labels[labels // 2 == task]) for task in range(len(TASKS))]


def learn(method, task):
    """What a weekly job would run."""
    updater = fulmen.ModelUpdater(
        new_module(),
        input_state_folder=args.out / method if task else None,
        output_state_folder=args.out / method,
        memory_size=MEMORY[method],
        max_val_samples=2000,
        batch_size=128 // args.devices,
        **options,
    )
    updater.update(tasks_of("train")[task], tasks_of("t10k")[task], task_id=TASKS[task])


def in_new_processes(method):
    state = fulmen.ModelUpdater(new_module(), input_state_folder=args.out / method)
    for task in range(len(state.history) if (args.out / method / "current.json").exists() else 0, len(TASKS)):
        subprocess.run([sys.executable, *sys.argv, "--method", method, "--task", str(task)], check=True)
    return [state.history[-1]["tasks"][name]["val_acc"] for name in TASKS]


def jointly():
    data = fulmen.DataModule(TensorDataset(*fashion_data.load(args, "train")), tasks_of("t10k"), batch_size=128)
    metrics = fulmen.fit(new_module(), data, run_dir=args.out / "joint", **options | {"devices": 1}).metrics
    return [metrics[f"val_acc/dataloader_idx_{task}"] for task in range(len(TASKS))]


def compare():
    results = {method: in_new_processes(method) for method in MEMORY} | {"joint": jointly()}
    axes = Figure(figsize=(8, 4), layout="constrained").subplots()
    for place, (method, accuracies) in enumerate(results.items(), start=-1):
        print(label := f"{method}: {sum(accuracies) / len(TASKS):.4f}")
        axes.bar([task + place * 0.27 for task in range(len(TASKS))], accuracies, 0.25, label=label)
    axes.set(xticks=range(len(TASKS)), xticklabels=TASKS, ylabel="test accuracy after the last task", ylim=(0, 1))
    axes.figure.legend(loc="outside upper center", ncols=3)
    axes.figure.savefig(args.out / "accuracy.png")


if __name__ == "__main__":
    parser = fashion_data.arguments(__doc__, "continual")
    parser.add_argument("--method", choices=MEMORY, help="with --task, run only that update")
    parser.add_argument("--task", type=int, choices=range(len(TASKS)))
    args = parser.parse_args()
    TASKS = TASKS[: 2 if args.quick else None]
    options = {"seed": 0, "max_epochs": 1 if args.quick else 8, "devices": args.devices}
    if args.task is None:
        compare()
    else:
        learn(args.method or "replay", args.task)
