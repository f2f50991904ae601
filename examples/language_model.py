"""Fine-tune a pretrained language model on a text file, a paragraph to a sample. Needs `pip install transformers`."""

import argparse
import hashlib
import math
from pathlib import Path

import torch
from lightning import Trainer
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import fulmen

OPTIM = {
    "optimizer": {"type": "AdamW", "lr": 1e-4, "weight_decay": 0.1, "exclude_bias_norm": True},
    "scheduler": {"type": "LinearLR", "warmup": 0.1},
    "layer_decay": {"layers": r"\.(?:h|layers)\.(\d+)\.", "rate": 0.9},
}
LORA_OPTIM = {"optimizer": {"type": "AdamW", "lr": 2e-3}, "scheduler": OPTIM["scheduler"]}


def with_adapters(lm):
    import peft

    return peft.get_peft_model(lm, peft.LoraConfig(r=8, task_type="CAUSAL_LM"))


def forward(self, batch, stage):
    return {"loss": self.lm(**batch).loss}


def collate(samples):
    tokens = pad_sequence([torch.tensor(sample) for sample in samples], batch_first=True, padding_value=-100)
    labels = tokens.clone()
    labels[:, 0] = -100  # Nothing predicts the first token.
    return {"input_ids": tokens.clamp(min=0), "attention_mask": (tokens != -100).long(), "labels": labels}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="UTF-8, with empty lines between paragraphs")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--out", type=Path, default=Path("runs/language-model"), help="gets a folder per text")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--lora", action="store_true", help="train adapters only, and save only those; needs peft")
    parser.add_argument("--quick", action="store_true", help="one epoch of 40 paragraphs")
    args = parser.parse_args()

    try:
        text = args.text.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"{args.text} must be a text file in UTF-8: {error}")
    paragraphs = [" ".join(part.split()) for part in text.split("\n\n")]
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(paragraphs, verbose=False)["input_ids"]
    samples = [ids[at : at + 128] for ids in tokens for at in range(0, len(ids) - 1, 128)][: 40 if args.quick else None]
    if len(samples) < 2:
        parser.error(f"{args.text} is too short: it needs two paragraphs at least, one of them to validate on.")
    run_dir = args.out / hashlib.sha256(repr((args.model, args.lora, samples)).encode()).hexdigest()[:8]
    train, val = [sample for index, sample in enumerate(samples) if index % 10], samples[::10]
    data = fulmen.DataModule(train, val, batch_size=max(1, 8 // args.devices), collate_fn=collate)

    torch.manual_seed(0)
    lm = AutoModelForCausalLM.from_pretrained(args.model)
    lm, optim = (with_adapters(lm), LORA_OPTIM) if args.lora else (lm, OPTIM)
    module = fulmen.Module(forward=forward, lm=lm, optim=optim, micro_batch_size="auto")
    (pretrained,) = Trainer(devices=args.devices, logger=False).validate(module, data, verbose=False)
    options = {"max_epochs": 1 if args.quick else 3, "gradient_clip_val": 1.0, "devices": args.devices}
    result = fulmen.fit(module, data, run_dir=run_dir, seed=0, monitor="val_loss", save_frozen=not args.lora, **options)
    if result.trainer.is_global_zero:  # The module has the best weights. Merged, they load without peft.
        (lm.merge_and_unload() if args.lora else lm).save_pretrained(run_dir / "pretrained")
        tokenizer.save_pretrained(run_dir / "pretrained")
        print(f"from_pretrained loads {run_dir / 'pretrained'}")
    print(f"perplexity {math.exp(pretrained['val_loss']):.2f} -> {math.exp(result.metrics['val_loss']):.2f}")


if __name__ == "__main__":
    main()
