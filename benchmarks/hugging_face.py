"""The training of `loops.py` with Accelerate and with Hugging Face's Trainer, each with its defaults."""

import tempfile

import accelerate
import loops
import torch
import transformers


def with_accelerate(workload, net, data):
    is_cpu = next(net.parameters()).is_cpu
    accelerator = accelerate.Accelerator(cpu=is_cpu, gradient_accumulation_steps=workload.accumulation)
    optimizers = [(share, *accelerator.prepare(*rest)) for share, *rest in loops.optimizers_for(workload, net, data)]
    net, total = accelerator.prepare(net), 0.0
    for batch in data:
        with accelerator.accumulate(net):
            loss = loops.loss_of(net, batch)
            accelerator.backward(loss)
            total += loss.item()
            for parameters, optimizer, scheduler in optimizers:
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(parameters, loops.CLIP)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()


class Model(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, inputs, labels):
        return {"loss": loops.loss_of(self.net, (inputs, labels))}


class AsDicts:
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __iter__(self):
        return ({"inputs": inputs, "labels": labels} for inputs, labels in self.data)


class OnReadyBatches(transformers.Trainer):
    def get_train_dataloader(self):
        return self.train_dataset


def with_trainer(workload, net, data):
    """It takes one optimizer, so it does less on the workload with two."""
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            learning_rate=loops.RATE,
            weight_decay=0.01,
            lr_scheduler_type="cosine",
            max_grad_norm=loops.CLIP,
            gradient_accumulation_steps=workload.accumulation,
            use_cpu=next(net.parameters()).is_cpu,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = OnReadyBatches(Model(net), settings, train_dataset=AsDicts(data))
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
