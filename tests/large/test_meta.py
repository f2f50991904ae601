"""Models that are built on the meta device."""

import copy
import shutil
from pathlib import Path

import lightning
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import ModelParallelStrategy
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import TensorDataset

import fulmen
from tests.helpers import QUIET, assert_same, batches, classifier, loader, mlp, sgd, slow, train_by_hand, trainer
from tests.processes import on_kept_ranks, rank, whole_weights
from tests.run.sweeps import At, crash


def on(ranks):
    return {"strategy": ModelParallelStrategy(ranks, 1), "devices": ranks} if ranks > 1 else {}


def llama(is_tied=True):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=101, pad_token_id=3, tie_word_embeddings=is_tied, **sizes))


def on_meta(build, *args):
    with torch.device("meta"):
        return build(*args)


def next_token(self, batch, stage):
    return self.lm(input_ids=batch[0], labels=batch[0], use_cache=False)


def texts():
    return TensorDataset(torch.randint(101, (24, 6), generator=torch.Generator().manual_seed(0)))


class Start(lightning.Callback):
    def on_train_start(self, trainer, module):
        self.weights = whole_weights(module)
        self.buffers = {name: one.clone() for name, one in module.named_buffers()}


def fit_language_model(lm, run_dir, ranks, *callbacks, **options):
    module, data = (
        fulmen.Module(forward=next_token, lm=lm, optim=sgd()),
        fulmen.DataModule(texts(), batch_size=6 // ranks),
    )
    options = {"seed": 0, "max_epochs": 1, **QUIET, **on(ranks), **options}
    fulmen.fit(module, data, run_dir=run_dir, callbacks=[start := Start(), *callbacks], **options)
    return getattr(start, "weights", None), getattr(start, "buffers", None), whole_weights(module)


def from_scratch(ranks):
    torch.manual_seed(rank())
    found = fit_language_model(lm := on_meta(llama), f"run{ranks}", ranks)
    assert lm.lm_head.weight is lm.model.embed_tokens.weight
    return found


@pytest.mark.parametrize("ranks", [2, slow(3)])
def test_a_llama_starts_as_transformers_builds_it_and_alike_on_any_ranks(ranks):
    first, buffers, last = from_scratch(1)
    real = llama()
    assert_same(buffers, dict(real.named_buffers("lm")), exactly=True)
    for name, expected in real.state_dict(prefix="lm.").items():
        assert first[name].mean() == pytest.approx(expected.mean().item(), abs=0.004)
        assert first[name].std() == pytest.approx(expected.std().item(), rel=0.15)
    assert not first["lm.lm_head.weight"][3].any()
    assert len({one.sum().item() for one in first.values() if one.ndim == 2}) == 2 * 7 + 1
    for theirs in on_kept_ranks(from_scratch, ranks, ranks=ranks):
        assert_same(theirs[:2], (first, buffers), exactly=True)
        assert_same(theirs[2], last)


def test_the_runs_seed_decides_the_first_weights_and_the_global_generator_does_not():
    def first_weights(seed, draws):
        torch.rand(draws)
        return fit_language_model(on_meta(llama), f"run{seed}{draws}", 1, seed=seed, max_steps=1)[0]

    assert_same(first_weights(0, 5), first := first_weights(0, 1), exactly=True)
    assert not torch.equal(first_weights(1, 1)["lm.lm_head.weight"], first["lm.lm_head.weight"])


def under_the_stock_trainer(ranks):
    torch.manual_seed(rank())
    module, data = fulmen.Module(forward=next_token, lm=on_meta(llama)), fulmen.DataModule(texts(), batch_size=3)
    trainer(max_steps=1, callbacks=[start := Start()], **on(ranks)).fit(module, data)
    return start.weights


def test_ranks_that_are_seeded_differently_start_from_the_first_ones_weights():
    assert_same(on_kept_ranks(under_the_stock_trainer, 2)[1], under_the_stock_trainer(1), exactly=True)


def with_lora(lm):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(lm, LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))


def pretrained(run_dir, folder="base", **options):
    lm = with_lora(fulmen.load_pretrained(on_meta(llama), folder))
    return fit_language_model(lm, run_dir, 2, sharded_checkpoints=True, save_frozen=False, **options)


def fine_tuned_with_a_stop():
    whole = pretrained("whole", max_epochs=2)
    pretrained("run", max_epochs=1)
    with pytest.raises(ValueError, match="initial weights differ"):
        pretrained("run", "other", max_epochs=2)
    assert_same(pretrained("run", max_epochs=2)[2], whole[2], exactly=True)
    assert_same(pretrained("run", max_epochs=2)[2], whole[2], exactly=True)  # The run is finished.
    return whole


@pytest.mark.slow
def test_a_pretrained_model_with_a_lora_loads_trains_and_resumes_in_shards():
    (base := llama()).to(torch.bfloat16).save_pretrained("base", max_shard_size="10KB")
    llama().save_pretrained("other")
    assert len(list(Path("base").glob("*.safetensors"))) > 2
    first, _, last = on_kept_ranks(fine_tuned_with_a_stop)[1]
    plain = {n.removeprefix("lm.base_model.model.").replace(".base_layer", ""): one for n, one in first.items()}
    assert_same({name: plain[name] for name in base.state_dict()}, base.float().state_dict(), exactly=True)
    adapters = [name for name in first if "lora_B" in name]
    assert len(adapters) == 4 and all(last[name].any() and not first[name].any() for name in adapters)


class Sharding(lightning.LightningModule):
    """It builds and shards its network itself, as Lightning's manual shows."""

    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        self.net = on_meta(lambda: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)))
        if self.trainer.world_size > 1:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def sharding_itself(ranks):
    data, start = fulmen.DataModule(TensorDataset(*batches([8])[0]), batch_size=8 // ranks), Start()
    options = {"seed": 1, "max_epochs": 1, "callbacks": [start], **QUIET, **on(ranks)}
    fulmen.fit(module := Sharding(), data, run_dir=f"run{ranks}", **options)
    return start.weights, whole_weights(module)


def test_a_module_that_shards_itself_trains_as_a_plain_loop_does_from_its_start():
    first, last = on_kept_ranks(sharding_itself, 2)[0]
    assert_same(first, sharding_itself(1)[0], exactly=True)
    assert not torch.equal(*first["net.0.weight"].chunk(2))
    by_hand = nn.ModuleDict({"net": nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))})
    by_hand.load_state_dict(first)
    train_by_hand(by_hand.net, batches([8]))
    assert_same(last, by_hand)


def first_weights(net):
    start = Start()
    trainer(max_steps=1, callbacks=[start]).fit(classifier(net=net), loader(batches([4])))
    return {name.removeprefix("net."): one for name, one in (start.weights | start.buffers).items()}


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.scale = mlp(), nn.BatchNorm1d(3), nn.Parameter(torch.empty(3))
        self.attention, self.recurrent = nn.TransformerEncoderLayer(4, 2, 8), nn.LSTM(4, 4)
        self.register_buffer("mask", torch.empty(3, dtype=torch.bool), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.constant_(self.scale, 2)
        nn.init.constant_(self.body[2].weight, 0.5)
        self.mask = torch.tensor([True, False, True])

    def forward(self, x):
        return self.norm(self.body(self.recurrent(self.attention(x))[0])) * self.scale * self.mask


def test_a_models_own_initializer_counts_and_what_has_values_keeps_them():
    net = on_meta(Custom)
    net.body[0] = kept = nn.Linear(4, 6)
    expected = kept.weight.detach().clone()
    found = first_weights(net)
    assert (found["scale"] == 2).all() and (found["body.2.weight"] == 0.5).all()
    assert found["mask"].tolist() == [True, False, True] and (found["norm.running_var"] == 1).all()
    assert torch.equal(found["body.0.weight"], expected) and not found["attention.self_attn.out_proj.bias"].any()


def with_bare_parameter(net):
    net.extra = nn.Parameter(torch.ones(3))


def with_a_table(net):
    net.register_buffer("extra", torch.arange(3), persistent=False)


def with_loose_tensor(net):
    net.extra = torch.ones(3)


def initialized_afterwards(net):
    nn.init.normal_(net[0].weight, std=0.02)


def with_another_weight(net):
    net[0].weight = nn.Parameter(torch.zeros(6, 4))


def loaded_in_vain(net):
    with pytest.warns(UserWarning, match="meta"), torch.device("cpu"):
        net.load_state_dict(mlp().state_dict())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        *(
            (edit, "net.extra .* nothing initializes")
            for edit in (with_bare_parameter, with_a_table, with_loose_tensor)
        ),
        *(
            (edit, "net.0.weight was set after")
            for edit in (initialized_afterwards, with_another_weight, loaded_in_vain)
        ),
    ],
)
def test_what_would_not_get_its_values_is_refused_and_nothing_is_written(edit, message):
    with torch.device("meta"):
        edit(net := mlp())
    with pytest.raises(ValueError, match=message):
        fulmen.fit(classifier(net=net), loader(batches([4])), run_dir="run", max_epochs=1, **QUIET)
    assert not Path("run").exists() and all(one.is_meta for one in net.parameters())


def trained(run_dir, net, *callbacks, ranks=1, **options):
    data = fulmen.DataModule(TensorDataset(*batches([16])[0]), batch_size=4 // ranks)
    options = {"max_epochs": 2, "save_every": 1, "callbacks": list(callbacks), **QUIET, **on(ranks), **options}
    return fulmen.fit(classifier(net=net, optim=options.pop("optim", sgd())), data, run_dir=run_dir, **options)


def saved_in_shards():
    trained("shards", mlp(), ranks=2, sharded_checkpoints=True)


def test_every_kind_of_source_loads():
    result = trained("run", net := mlp())
    on_kept_ranks(saved_in_shards)
    save_file(net.state_dict(), "bare.safetensors")
    for source in ("run", result.last_path, "run/model.safetensors", "bare.safetensors"):
        assert_same(first_weights(fulmen.load_pretrained(on_meta(mlp), source)), net, exactly=True)
    assert_same(first_weights(fulmen.Run("run").load_into(on_meta(mlp))), net, exactly=True)
    in_shards = fulmen.load_pretrained(on_meta(mlp), fulmen.Run("shards").checkpoints[-1])
    expected = {name.removeprefix("net."): one for name, one in load_file("shards/model.safetensors").items()}
    assert_same(first_weights(in_shards), expected, exactly=True)
    assert_same(fulmen.load_pretrained(nn.ModuleDict({"a": mlp(5)}), "bare.safetensors").a, net, exactly=True)


def test_a_file_that_does_not_fit_is_named():
    save_file(mlp()[:1].state_dict(), "half.safetensors")
    with pytest.raises(ValueError, match=r"2\.weight is missing, 2\.bias is missing.*new="):
        fulmen.load_pretrained(on_meta(mlp), "half.safetensors")
    found = first_weights(fulmen.load_pretrained(on_meta(mlp), "half.safetensors", new="2"))
    assert torch.equal(found["0.weight"], mlp()[0].weight) and 0 < found["2.weight"].abs().max() <= 6**-0.5
    with pytest.raises(ValueError, match=r"0\.weight is \[6, 4\] there and \[2, 4\] here"):
        fulmen.load_pretrained(nn.Sequential(nn.Linear(4, 2)), "half.safetensors")
    with pytest.raises(ValueError, match="snapshot_download"):
        fulmen.load_pretrained(mlp(), "someone/model")


def test_an_unseeded_script_resumes_and_an_edit_starts_anew_from_initial_weights():
    def unseeded():
        net = on_meta(mlp)
        torch.seed()
        return net

    with pytest.raises(InterruptedError):
        trained("run", unseeded(), At(3, crash))
    shutil.copytree("run", "copy")
    for run_dir in ("run", "copy"):
        trained(run_dir, unseeded())
    assert_same(load_file("run/model.safetensors"), load_file("copy/model.safetensors"), exactly=True)
    trained("seeded", on_meta(mlp), seed=0)
    edited = [on_meta(lambda: nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))) for _ in range(2)]
    assert trained("seeded", edited[0], seed=0, on_change="new").run_dir.name == "seeded-2"
    trained("fresh", edited[1], seed=0)
    assert_same(*edited, exactly=True)


def test_a_model_on_meta_can_be_checked_and_explained():
    data = fulmen.DataModule(TensorDataset(*batches([16])[0]), batch_size=4)
    module = classifier(net=on_meta(mlp), optim=sgd())
    assert fulmen.check(module, data).ok
    fulmen.fit(module, data, run_dir="run", seed=0, max_epochs=1, **QUIET)
    again = classifier(net=on_meta(mlp), optim=sgd())
    assert fulmen.explain(again, data, run_dir="run", step=1, seed=0, max_epochs=1, accelerator="cpu").is_exact


def started(model):
    def forward(self, batch, stage):
        return {"loss": sum(one.sum() for one in self.net.parameters() if one.requires_grad)}

    trainer(max_steps=1, callbacks=[start := Start()]).fit(classifier(net=model, forward=forward), loader(batches([4])))
    return {name.removeprefix("net."): one for name, one in start.weights.items()}


SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("MixtralForCausalLM", {"num_key_value_heads": 2, "num_local_experts": 11}),
        slow("GPTNeoXForCausalLM", {}),
        slow("ViTForImageClassification", {"image_size": 8, "patch_size": 4}),
        slow("GPT2LMHeadModel", {}),
    ],
)
def test_a_model_whose_files_have_other_names_loads_as_from_pretrained_does(name, settings):
    import transformers

    kind = getattr(transformers, name)
    saved = kind(config := kind.config_class(**SIZES, **settings))
    for parameter in saved.parameters():
        nn.init.normal_(parameter)
    saved.save_pretrained("saved")
    found = started(fulmen.load_pretrained(on_meta(kind, config), "saved"))
    assert_same(found, kind.from_pretrained("saved").state_dict(), exactly=True)
    started(on_meta(kind, config))


def test_a_new_head_with_a_lora_starts_afresh_and_setting_it_on_meta_is_refused():
    from peft import LoraConfig, get_peft_model
    from transformers import BertConfig, BertForSequenceClassification, BertModel

    (base := BertModel(config := BertConfig(**SIZES))).save_pretrained("base")
    old = {n.replace("LayerNorm.weight", "LayerNorm.gamma"): one + 1 for n, one in base.state_dict().items()}
    save_file(old, "base/model.safetensors")
    model = fulmen.load_pretrained(on_meta(BertForSequenceClassification, config), "base", new="classifier")
    found = started(get_peft_model(model, LoraConfig(task_type="SEQ_CLS")))
    assert (found["base_model.model.bert.embeddings.LayerNorm.weight"] == 2).all()
    assert 0.01 < found["base_model.model.classifier.modules_to_save.default.weight"].std() < 0.03
    nn.init.zeros_((model := on_meta(BertForSequenceClassification, config)).classifier.weight)
    with pytest.raises(ValueError, match=r"classifier\.weight was set after"):
        started(model)
    with pytest.raises(ValueError, match="before peft"):
        fulmen.load_pretrained(get_peft_model(model, LoraConfig()), "base")


@pytest.mark.parametrize(
    "change",
    [lambda net: net.to_empty(device="cpu"), initialized_afterwards, lambda net: on_meta(with_another_weight, net)],
)
def test_a_change_after_loading_is_refused_and_a_copy_or_another_type_is_not(change):
    save_file(mlp().state_dict(), "saved.safetensors")
    net = fulmen.load_pretrained(on_meta(mlp), "saved.safetensors")
    assert_same(first_weights(copy.deepcopy(net).double().float()), mlp(), exactly=True)
    change(net)
    with pytest.raises(ValueError, match=r"net\.0\.weight was loaded on the meta device"):
        first_weights(net)


def test_shards_resume_in_one_process_without_the_strategy():
    on_kept_ranks(saved_in_shards)
    trained("shards", net := mlp(), max_epochs=3)
    trained("one", expected := mlp(), max_epochs=3)
    assert_same(net, expected)
