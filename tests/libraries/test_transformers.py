"""transformers and peft, as their users write forward. The oracle is the model's own loss on one large batch."""

import copy

import peft
import pytest
import torch
import transformers as hf

import fulmen
from tests.helpers import assert_same, loader, sgd, trainer
from tests.processes import flags_for, on_ranks
from tests.run.stops import FLAGS

SMALL = {"vocab_size": 30, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
BERT = {**SMALL, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
BART = {"vocab_size": 30, "d_model": 8, "dropout": 0, "encoder_layers": 1, "decoder_layers": 1}
BART |= {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("attention_heads", "ffn_dim")}


def gpt2(dropout=0.0):
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=30, n_embd=8, n_layer=1, n_head=2, **drops))


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False))


MODELS = {
    "GPT-2": gpt2,
    "Llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL)),
    "Llama with LoRA": lambda: with_lora(hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL))),
    "Bart, causal without a shift": lambda: hf.BartForCausalLM(hf.BartConfig(**BART)),
    "BERT, masked": lambda: hf.BertForMaskedLM(hf.BertConfig(**BERT)),
    "BERT, tokens": lambda: hf.BertForTokenClassification(hf.BertConfig(num_labels=30, **BERT)),
    "Bart, seq2seq": lambda: hf.BartForConditionalGeneration(hf.BartConfig(**BART)),
    "T5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=30,
            d_model=8,
            d_kv=4,
            d_ff=8,
            num_layers=1,
            num_heads=2,
            dropout_rate=0,
            decoder_start_token_id=0,
        )
    ),
}


def build(name):
    torch.manual_seed(0)
    return MODELS[name]()


def rows(count=8):
    ids = torch.randint(3, 30, (count, 9), generator=torch.Generator().manual_seed(0))
    lengths = torch.tensor([9, 2, 5, 0, 7, 3, 9, 1] * count)[:count, None]  # One row has no label, one only the first.
    return [
        {"input_ids": x, "labels": y}
        for x, y in zip(ids, ids.masked_fill(torch.arange(9) >= lengths, -100), strict=True)
    ]


def as_it_comes(self, batch, stage):
    return self.model(**batch)


def large_batch(name):
    model, batch = build(name), torch.utils.data.default_collate(rows())
    model(**batch).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model, model.eval()(**batch).loss.item()


def split(name, batch_size, micro_batch_size=None, **flags):
    module = fulmen.Module(forward=as_it_comes, model=build(name), optim=sgd(), micro_batch_size=micro_batch_size)
    run = trainer(max_epochs=1, accumulate_grad_batches=8, **flags)
    run.fit(module, fulmen.DataModule(rows(), rows(), batch_size=batch_size))
    return module.model.state_dict(), run.callback_metrics["val_loss"].item()


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("sizes", [(1, None), (5, 2)], ids=["accumulated", "micro-batches"])
def test_a_models_own_output_is_weighed_by_its_tokens(name, sizes, said):
    (weights, val_loss), (model, expected) = split(name, *sizes), large_batch(name)
    assert_same(weights, model)
    assert (val_loss, said["WARNING"]) == (pytest.approx(expected), [])


def on_two_ranks():
    return split("GPT-2", 3, **flags_for("ddp"))


@pytest.mark.slow
def test_and_on_two_ranks():
    assert_same(on_ranks(on_two_ranks)[0][0], large_batch("GPT-2")[0])


@pytest.mark.parametrize("name", ["GPT-2", "BERT, masked"])
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_and_in_16_bits(name, precision, said):
    batch, module = torch.utils.data.default_collate(rows()), fulmen.Module(forward=as_it_comes, model=build(name))

    class Counts(fulmen.callbacks.Callback):
        def on_validation_batch_end(self, trainer, module, outputs, *_):
            self.found = outputs["num_items"]

    trainer(precision=precision, callbacks=(counts := Counts())).validate(module, loader([batch]), verbose=False)
    assert (counts.found, said["WARNING"]) == ((batch["labels"][:, int(name == "GPT-2") :] != -100).sum(), [])


def mixture_of_experts():
    config = hf.MixtralConfig(
        num_key_value_heads=2, num_local_experts=2, output_router_logits=True, router_aux_loss_coef=0.1, **SMALL
    )
    return fulmen.Module(forward=as_it_comes, model=hf.MixtralForCausalLM(config))


@pytest.mark.parametrize(
    "make",
    [mixture_of_experts, lambda: fulmen.Module(forward=lambda s, b, _: {"loss": s.model(**b).loss}, model=gpt2())],
)
def test_a_loss_with_a_routers_term_or_in_a_dict_needs_no_word(make, said):
    trainer(max_epochs=2).fit(make(), fulmen.DataModule(rows(), rows(), batch_size=4))
    assert said["WARNING"] == []


@pytest.mark.parametrize("is_put_right", [False, True])
def test_a_pretrained_model_under_peft_in_eval_mode(is_put_right, said):
    gpt2(0.1).save_pretrained("model")
    (base := hf.AutoModelForCausalLM.from_pretrained("model")).gradient_checkpointing_enable()
    teacher, model = copy.deepcopy(base).requires_grad_(False), with_lora(base)
    module = fulmen.Module(forward=as_it_comes, model=model.train() if is_put_right else model, teacher=teacher)
    modes = set()
    base.transformer.drop.register_forward_pre_hook(lambda layer, _: modes.add((layer.training, teacher.training)))
    trainer(max_epochs=1).fit(module, fulmen.DataModule(rows(), batch_size=4))
    assert (modes, said["WARNING"]) == ({(True, False)}, [])


def test_lora_with_dropout_resumes_exactly(said):
    def run(run_dir, steps):
        torch.manual_seed(0)
        module = fulmen.Module(forward=as_it_comes, model=with_lora(gpt2(0.1)), optim={"scheduler": None})
        data = fulmen.DataModule(rows(24), rows(), batch_size=4)
        fulmen.fit(module, data, run_dir=run_dir, max_steps=steps, accumulate_grad_batches=2, **FLAGS)
        return module

    run("run", 2)
    assert_same(run("run", 5), run("whole", 5), exactly=True)
    assert said["WARNING"] == []


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", [*MODELS, "with dropout"])
def test_check_finds_nothing_in_a_healthy_model(name):
    module = fulmen.Module(forward=as_it_comes, model=gpt2(0.1) if name == "with dropout" else build(name))
    report = fulmen.check(module, fulmen.DataModule(rows(24), rows(), batch_size=8), accelerator="cpu")
    assert (report.findings, report.not_checked) == ([], [])
