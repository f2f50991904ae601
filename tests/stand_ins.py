"""Data and a model for the examples, which would download theirs. They are written to the working folder."""

import gzip
from pathlib import Path

import torch
import torch.nn.functional as F


def write_clothes():
    """scikit-learn's digits, in the files and the size of Fashion-MNIST."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = F.interpolate(torch.tensor(digits.images)[:, None] * 15, 28).byte().numpy()
    for split, rows in (("train", slice(1000)), ("t10k", slice(1000, 1300))):
        Path(f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images[rows].tobytes()))
        Path(f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + bytes(digits.target[rows].tolist())))


def tiny_language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=256, n_embd=16, n_layer=2, n_head=2, **no_dropout))


def write_tiny_model(folder="tiny"):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=bytewise).save_pretrained(folder)
    tiny_language_model().save_pretrained(folder)
