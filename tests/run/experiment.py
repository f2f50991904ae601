"""A script with edits that can be switched on. `Script(edit).fit(...)` is that script, run once more."""

import dataclasses
import os
import random
import signal
import time
import uuid
from pathlib import Path

import lightning
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, random_split

import fulmen
from tests.helpers import batches, fp16
from tests.processes import flags_for
from tests.run.stops import FLAGS

((X, Y),) = batches([60])


class Rows(Dataset):
    def __init__(self, script):
        self.script = script

    def __len__(self):
        return len(Y)

    def __getitem__(self, index):
        has = self.script.has
        x = (X[index] - (0.4 if has("transform") else 0.5)) + torch.randn(4) / 9 + random.random() / 9
        label = -100 if has("label masking") and Y[index] == 0 else (Y[index].item() + has("labels")) % 3
        folder = "/another/mount" if has("data path") else "/data"
        return {"x": x, "y": label, "path": f"{folder}/{index}.png"}


class Scaled(nn.Module):
    def __init__(self, script):
        super().__init__()
        self.act = (lambda x: x.relu()) if script.has("layer code") else (lambda x: x.tanh())

    def forward(self, x):
        return self.act(x)


class Stop(lightning.Callback):
    """Ends the process's work as a kill or a signal would."""

    def __init__(self, how, step):
        self.how, self.step = how, step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step and self.how == "signalled":
            os.kill(os.getpid(), signal.SIGTERM)
        elif trainer.global_step == self.step and self.how == "killed":
            raise InterruptedError  # Nothing is saved at an exception.


class Plain(lightning.LightningModule):
    def __init__(self, script, net):
        super().__init__()
        self.script, self.net, self.projection = script, net, script.projection()
        self.automatic_optimization = script.kind != "manual"

    def training_step(self, batch, batch_idx):
        loss = self.script.loss(self, batch, "fit")
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        self.optimizers().step()
        self.optimizers().zero_grad()
        return None

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.script.loss(self, batch, "validate"))

    def configure_optimizers(self):
        has = self.script.has
        kind = torch.optim.Adam if has("optimizer") else torch.optim.SGD
        optimizer = kind(self.parameters(), lr=0.05 if has("lr") else 0.1, weight_decay=0.01 * has("weight decay"))
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, self.script.rate)]


@dataclasses.dataclass
class Script:
    edit: str | None = None
    kind: str = "module"  # Or "plain", "manual" or "transformers".
    setting: str | None = None  # Like an edit, but every version of the script has it.
    ranks: int = 1

    def has(self, edit):
        return edit in (self.edit, self.setting)

    def rate(self, step):
        return (0.95 if self.has("lr_lambda") else 0.9) ** step

    def projection(self):
        generator = None if self.has("unseeded tensor") else torch.Generator().manual_seed(int(self.has("tensor")))
        return torch.randn(4, 4, generator=generator)

    def loss(self, module, batch, stage):
        has, x = self.has, batch["x"].to(module.dtype) @ module.projection
        if self.kind == "transformers":
            logits = module.net(input_ids=(x.abs() * 3).long().clamp(max=99)).logits
        else:
            with module.net[0].register_forward_hook(lambda _, __, out: out.detach() if has("detach") else out):
                logits = module.net(x)
        if has("helper"):
            logits = logits.sigmoid()
        loss = F.cross_entropy(logits, batch["y"], label_smoothing=0.1 * has("smoothing"))
        loss = loss + (0.02 if has("constant") else 0.01) * logits.square().mean()
        if has("validation loss") and stage == "validate":
            loss = loss.sqrt()
        if has("logged value"):
            module.log(f"{stage}_size", logits.abs().mean())
        if has("loose kernels"):
            loss = loss * (1 + 1e-6 * random.SystemRandom().random())
        if has("wild draws"):
            loss = loss * (1 + random.SystemRandom().random())
        return loss

    def network(self):
        if self.kind == "transformers":
            name = "other" if self.has("pretrained weights") else "base"
            return transformers.BertForSequenceClassification.from_pretrained(name, num_labels=3).train()
        width, dropout = 20 if self.has("width") else 16, 0.3 if self.has("dropout") else 0.2
        net = nn.Sequential(nn.Linear(4, width), nn.Dropout(dropout), Scaled(self), nn.Linear(width, 3))
        if self.has("initialization"):
            nn.init.xavier_uniform_(net[0].weight)
        if self.has("pretrained weights"):
            net[0].load_state_dict({"weight": X[:16], "bias": X[:16, 0]})
        net[0].bias.requires_grad_(not self.has("freezing"))
        return net

    def data(self):
        rows = Rows(self)
        if self.has("unseeded split"):
            return random_split(rows, [40, 20], torch.Generator().manual_seed(random.SystemRandom().getrandbits(32)))
        held_out = range(20, 40) if self.has("fold") else range(40, 60)
        val = range(39, 59) if self.has("validation set") else held_out
        return Subset(rows, [index for index in range(60) if index not in held_out]), Subset(rows, val)

    def module(self):
        torch.seed() if self.has("unseeded") or self.has("seeded late") else torch.manual_seed(1 + self.has("seed"))
        net = self.network()
        if self.has("seeded late"):
            torch.manual_seed(1)
            torch.randn(5000)
        if self.kind in ("plain", "manual"):
            return Plain(self, net)

        def forward(module, batch, stage):
            return {"loss": self.loss(module, batch, stage)}

        def renamed(this, rows, stage):  # And with a comment.
            return {"loss": self.loss(this, rows, stage)}

        optimizer = {"type": "Adam" if self.has("optimizer") else "SGD", "lr": 0.05 if self.has("lr") else 0.1}
        optimizer["weight_decay"] = 0.01 * self.has("weight decay")
        optim = {"optimizer": optimizer, "scheduler": {"type": "LambdaLR", "lr_lambda": self.rate}}
        function, hub = renamed if self.has("rename") else forward, "org/b" if self.has("hub id") else "org/a"
        return fulmen.Module(forward=function, net=net, optim=optim, projection=self.projection(), base=hub)

    def config(self):
        stamp = time.strftime("%Y-%m-%d/%H-%M-") + ("59" if self.has("hydra") else "00")
        tags = {"b", "a", "c"} if self.has("set") else {"c", "a", "b"}
        token = uuid.uuid4().hex if self.has("token") else "the first token"
        host = "node-2" if self.has("host") else "node-1"
        return {"out": f"outputs/{stamp}", "tags": tags, "hf_token": token, "host": host, "fold": self.has("config")}

    def fit(self, run_dir="run", stop=None, **options):
        """Five steps an epoch. It returns the module and the result, or None for a run that was stopped."""
        module, (train, val), size = self.module(), self.data(), 8 // self.ranks
        loading = {"batch_size": size, "num_workers": int(self.has("workers"))}
        loading["collate_fn"] = (lambda rows: torch.utils.data.default_collate(rows)) if self.has("rename") else None
        data = [fulmen.DataModule(train, val, **loading)]
        if self.kind in ("plain", "manual"):
            data = [DataLoader(train, shuffle=True, **loading), DataLoader(val, **loading)]
        options = {"max_epochs": 3 if self.has("longer") else 2, "save_every": 3, **FLAGS, **options}
        options |= {"callbacks": [Stop(stop, 6 if self.has("kill after a save") else 7)], "config": self.config()}
        options |= {"plugins": fp16(init_scale=2.0**10)} if self.has("fp16") else {}
        options |= {"precision": "bf16-mixed"} if self.has("bf16") else {}
        if self.has("watcher"):
            options["callbacks"].append(fulmen.callbacks.GradientNorm())
        if self.ranks > 1:
            options |= flags_for("fsdp" if self.has("fsdp") else "ddp") | {"use_distributed_sampler": True}
        try:
            return module, fulmen.fit(module, *data, run_dir=run_dir, **options)
        except (InterruptedError, SystemExit):
            return module, None


def save_pretrained_models():
    settings = transformers.BertConfig(
        vocab_size=100,
        initializer_range=0.3,  # With logits near 0, no edit of the loss would change it by more than rounding.
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=8,
    )
    for name in ("base", "other"):
        if not Path(name).exists():
            transformers.BertModel(settings).save_pretrained(name)
