"""What fulmen, Lightning and Hugging Face's Trainer each do with the same small GPT-2, written the usual way."""

import contextlib
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import lightning
import peft
import torch
import transformers
from loops import BARE
from paired import hardware, silence
from tabulate import tabulate
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import fulmen

RATE = 0.1
torch.manual_seed(0)
TEXTS = [{"input_ids": torch.randint(256, (length,))} for length in torch.randint(2, 40, (48,))]


@dataclass(frozen=True)
class Job:
    batch_size: int = 8
    accumulation: int = 1
    is_random: bool = False  # Shuffling and dropout.
    validates: bool = False
    has_adapters: bool = False
    nan_at: int | None = None  # These two count training's calls of the model.
    crash_at: int | None = None


def collate(samples):
    labels = pad_sequence([sample["input_ids"] for sample in samples], batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


def model_for(job):
    def spoil(layer, _, output):
        calls.extend([1] * layer.training)
        if len(calls) == job.crash_at:
            raise InterruptedError
        return output * torch.nan if len(calls) == job.nan_at else output

    lightning.seed_everything(0, verbose=False)
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.1 * job.is_random)
    config = transformers.GPT2Config(vocab_size=256, n_positions=64, n_embd=128, n_layer=2, n_head=2, **dropout)
    model, calls = transformers.GPT2LMHeadModel(config), []
    model.lm_head.register_forward_hook(spoil)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")) if job.has_adapters else model


def forward(self, batch, stage):
    return self.lm(**batch)


def with_fulmen(job, model, folder):
    module = fulmen.Module(
        forward=forward, lm=model, optim={"optimizer": {"type": "SGD", "lr": RATE}, "scheduler": None}
    )
    options = {"batch_size": job.batch_size, "shuffle": job.is_random, "collate_fn": collate}
    data = fulmen.DataModule(TEXTS, TEXTS[:8] if job.validates else None, **options)
    flags = {"max_epochs": 2, "accumulate_grad_batches": job.accumulation, "accelerator": "cpu"}
    fulmen.fit(module, data, run_dir=folder, save_every=1, keep_last=1, save_frozen=not job.has_adapters, **flags)


class InLightning(lightning.LightningModule):
    def __init__(self, lm):
        super().__init__()
        self.lm = lm

    def training_step(self, batch):
        return self.lm(**batch).loss

    def validation_step(self, batch):
        self.log("val_loss", self.lm(**batch).loss)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE)


def with_lightning(job, model, folder):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, every_n_train_steps=1)
    flags = BARE | {"enable_checkpointing": True, "accumulate_grad_batches": job.accumulation, "accelerator": "cpu"}
    train = DataLoader(TEXTS, job.batch_size, shuffle=job.is_random, collate_fn=collate)
    val = DataLoader(TEXTS[:8], 8, collate_fn=collate) if job.validates else None
    trainer, saved = lightning.Trainer(max_epochs=2, callbacks=saver, **flags), next(Path(folder).glob("*.ckpt"), None)
    trainer.fit(InLightning(model), train, val, ckpt_path=saved)


def with_trainer(job, model, folder):
    settings = transformers.TrainingArguments(
        folder,
        num_train_epochs=2,
        per_device_train_batch_size=job.batch_size,
        gradient_accumulation_steps=job.accumulation,
        train_sampling_strategy="random" if job.is_random else "sequential",
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        eval_strategy="epoch" if job.validates else "no",
        save_steps=1,
        save_total_limit=1,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, settings, collate, TEXTS, TEXTS[:8])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=any(Path(folder).iterdir()) or None)


def change_after(loop, *jobs):
    """Of the weights, when the jobs have run in one folder. Also the size of its checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        for job in jobs:
            start = parameters_to_vector((model := model_for(job)).parameters()).detach()
            with contextlib.suppress(InterruptedError):
                loop(job, model, folder)
        saved = [path for pattern in ("**/*.ckpt", "checkpoint-*/*") for path in Path(folder).glob(pattern)]
        return parameters_to_vector(model.parameters()).detach() - start, sum(path.stat().st_size for path in saved)


def distance(loop, expected, *jobs):
    (wanted, _), (found, _) = change_after(loop, expected), change_after(loop, *jobs)
    share = ((found - wanted).norm() / wanted.norm()).item()
    return "the same bits" if share == 0 else "equal to rounding" if share < 1e-4 else f"{share:.0%} off"


def findings(loop):
    noisy = Job(is_random=True)
    yield "Accumulating 4 batches of 2 texts, against one batch of 8", distance(loop, Job(), Job(2, 4))
    yield "Resuming in mid-epoch, against an unbroken run", distance(loop, noisy, replace(noisy, crash_at=9), noisy)
    yield "Validating, against not validating", distance(loop, noisy, replace(noisy, validates=True))
    is_finite = change_after(loop, Job(nan_at=3))[0].isfinite().all()
    yield "One batch with a NaN loss", "skipped" if is_finite else "the weights are NaN"
    (_, whole), (_, adapters) = change_after(loop, Job()), change_after(loop, Job(has_adapters=True))
    yield "A LoRA checkpoint, as a share of a full one", f"{adapters / whole:.0%}"


def main():
    silence()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    loops = {"fulmen": with_fulmen, "Lightning": with_lightning, "HF Trainer": with_trainer}
    columns = [dict(findings(loop)) for loop in loops.values()]
    print(tabulate([[name, *(one[name] for one in columns)] for name in columns[0]], ["", *loops], tablefmt="github"))
    print(f"\n{hardware()}, transformers {transformers.__version__}")


if __name__ == "__main__":
    main()
