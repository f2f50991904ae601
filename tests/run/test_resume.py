"""Promises 2 and 3: stopping a run, or watching it, changes no bit."""

import math

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

import fulmen
from tests.helpers import Rates, assert_same, batches, classifier, fp16, loader, mlp, sgd, slow, trainer
from tests.processes import flags_for, on_kept_ranks
from tests.run.stops import (
    Augmented,
    AugmentedStream,
    SaveEverywhere,
    SeekingStream,
    SizedSeekingLoader,
    check_every_checkpoint_of_fit,
    ending_of,
    fit_in,
    noisy_module,
)


def stock_run(seed, data, flags, callbacks=(), ckpt_path=None):
    module = noisy_module()
    lightning.seed_everything(seed, verbose=False)
    run = trainer(**{"accumulate_grad_batches": 2, "num_sanity_val_steps": 1, "callbacks": list(callbacks), **flags()})
    run.fit(module, data(), ckpt_path=ckpt_path)
    return ending_of(module, run)


def check_every_stop_point(data, flags, stride=1):
    saver = SaveEverywhere()
    expected = stock_run(1, data, flags, [saver])
    assert_same(stock_run(1, data, flags), expected, exactly=True)
    paths = [path for path in saver.paths if torch.load(path)["global_step"] < expected["step"]]
    assert len(paths) >= 8
    for path in paths[::stride]:
        assert_same(stock_run(2, data, flags, ckpt_path=path), expected, exactly=True)


def data_module(train=None, **keywords):
    return lambda: fulmen.DataModule(train() if train else Augmented(18), Augmented(5, 1), batch_size=4, **keywords)


STOCK_CASES = {
    "epochs": (data_module(), lambda: {"max_epochs": 3}),
    "steps": (data_module(), lambda: {"max_steps": 8, "val_check_interval": 3}),
    "rare validation": (
        data_module(),
        lambda: {"max_epochs": 3, "check_val_every_n_epoch": 2, "limit_train_batches": 4},
    ),
    "across epochs": (
        data_module(),
        lambda: {"max_steps": 8, "val_check_interval": 4, "check_val_every_n_epoch": None},
    ),
    "workers": (data_module(num_workers=1), lambda: {"max_epochs": 2}),
    "scaler": (data_module(), lambda: {"max_epochs": 2, "plugins": fp16(init_scale=2.0**17, growth_interval=2)}),
    "endless": (data_module(steps_per_epoch=3), lambda: {"max_epochs": 4}),
    "stream": (data_module(lambda: AugmentedStream(18)), lambda: {"max_steps": 7}),
    "endless stream": (data_module(lambda: AugmentedStream(10), steps_per_epoch=4), lambda: {"max_epochs": 3}),
    "seeking stream": (data_module(lambda: SeekingStream(Augmented(16))), lambda: {"max_epochs": 3}),
}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("case", "stride"), [*((case, 5) for case in STOCK_CASES), *(slow(case, 1) for case in STOCK_CASES)]
)
def test_the_stock_trainer_resumes_from_every_stop_point(case, stride):
    check_every_stop_point(*STOCK_CASES[case], stride)


def check_on_a_rank(strategy, stride):
    check_every_stop_point(
        data_module(lambda: Augmented(36)),
        lambda: {"max_epochs": 2, **flags_for(strategy)},
        stride,
    )
    return True


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("stride", [5, slow(2)])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_resume_from_every_stop_point(strategy, stride):
    assert on_kept_ranks(check_on_a_rank, strategy, stride) == [True, True]


def loaders(train):
    return lambda: (train(), DataLoader(Augmented(5, 1), 4))


FIT_CASES = {
    "data module": (lambda: [data_module()()], {"max_epochs": 9, "monitor": "val_acc", "patience": 2}),
    "shuffled": (
        loaders(lambda: DataLoader(Augmented(18), 4, shuffle=True)),
        {"max_epochs": 2, "val_check_interval": 2},
    ),
    "workers": (loaders(lambda: DataLoader(Augmented(18), 4, shuffle=True, num_workers=1)), {"max_steps": 5}),
    "generator": (
        loaders(lambda: DataLoader(Augmented(16), 4, True, generator=torch.Generator().manual_seed(3))),
        {"max_epochs": 3},
    ),
    "stream": (loaders(lambda: DataLoader(AugmentedStream(18), 4)), {"max_epochs": 2}),
    "state": (loaders(lambda: SizedSeekingLoader(batches([4] * 4))), {"max_epochs": 3}),
    "unsized state": (loaders(lambda: SeekingStream(batches([4] * 5))), {"max_steps": 7}),
}
QUICK_FIT_CASES = ("data module", "shuffled", "state")


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("case", [case if case in QUICK_FIT_CASES else slow(case) for case in FIT_CASES])
def test_fit_resumes_from_every_checkpoint(case):
    data, options = FIT_CASES[case]
    check_every_checkpoint_of_fit(data, **options)


class StopAt(lightning.Callback):
    def __init__(self, batch):
        self.batch = batch

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop |= trainer.fit_loop.total_batch_idx == self.batch


def test_a_run_cut_by_max_steps_and_by_a_callback_goes_on_where_it_was():
    def module():
        return noisy_module(optim={"scheduler": {"type": "ReduceLROnPlateau", "patience": 0, "threshold": 0.5}})

    data, options = FIT_CASES["shuffled"][0], {"accumulate_grad_batches": 2}
    expected, _ = fit_in("whole", data, module(), max_steps=9, **options)
    fit_in("cut", data, module(), max_steps=2, **options)
    assert fit_in("cut", data, module(), max_steps=8, callbacks=StopAt(7), **options)[1].stop_reason == "callback"
    assert_same(fit_in("cut", data, module(), max_steps=9, **options)[0], expected, exactly=True)


@pytest.mark.parametrize("flags", [{"val_check_interval": 3}, {"val_check_interval": "00:00:00:00"}])
def test_validation_leaves_the_weights_of_any_loader_alone(flags):
    def weights(validates, **flags):
        module, shared = noisy_module(optim="AdamW"), torch.Generator().manual_seed(0)
        lightning.seed_everything(1, verbose=False)
        val = DataLoader(Augmented(5), 2, generator=shared) if validates else None
        run = trainer(max_epochs=2, accumulate_grad_batches=2, num_sanity_val_steps=2, **flags)
        run.fit(module, DataLoader(Augmented(18), 4, shuffle=True, generator=shared), val)
        return module

    assert_same(weights(True, **flags), weights(False), exactly=True)


def rates_after(first, second, epochs=(2, 4), **options):
    """The rates of a run of five steps an epoch, continued with another config."""
    rates, data = Rates(), lambda: (loader(batches([4] * 5)), loader(batches([4])))
    fit_in("run", data, classifier(optim=first), max_epochs=epochs[0])
    _, result = fit_in("run", data, classifier(optim=second), max_epochs=epochs[1], callbacks=[rates], **options)
    return rates.seen[0], result.trainer.optimizers[0]


def adamw(lr, **entry):
    return {"optimizer": {"type": "AdamW", "lr": lr}, **entry}


def cosine(lr, steps, start):
    return pytest.approx([lr * (1 + math.cos(math.pi * k / steps)) / 2 for k in range(start, steps)])


def test_config_takes_the_new_rate_and_keeps_moments_and_position(said):
    new = {
        "optimizer": {"type": "AdamW", "lr": 0.5, "betas": [0.5, 0.6], "exclude_bias_norm": True},
        "scheduler": {"warmup": 4},
    }
    rates, optimizer = rates_after(adamw(0.01, scheduler={"warmup": 4}), new, resume_hparams="config")
    assert rates == cosine(0.5, 16, 6)
    assert [(group["betas"], group["weight_decay"]) for group in optimizer.param_groups] == [
        ((0.5, 0.6), d) for d in (0.01, 0)
    ]
    assert all(state["step"] == 20 and state["exp_avg"].shape == p.shape for p, state in optimizer.state.items())
    assert said["WARNING"] == []


def test_checkpoint_keeps_its_settings_stretches_and_warns_once(said):
    rates, _ = rates_after(adamw(0.01), adamw(0.5, scheduler="StepLR", frequency=2), on_change="warn")
    assert rates == cosine(0.01, 20, 10)
    (warning,) = said["WARNING"]
    assert "optim.optimizer.lr was 0.01 and is now 0.5" in warning


def test_a_warmup_share_is_not_repeated_in_a_longer_run():
    optim = adamw(1.0, scheduler={"warmup": 0.5})
    assert rates_after(optim, optim, epochs=(2, 8))[0] == cosine(1.0, 35, 5)


def test_one_cycle_stretches():
    optimizer = torch.optim.AdamW(mlp().parameters())
    scheduler, expected = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 20), []
    for _ in range(20):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    optim = adamw(0.1, scheduler="OneCycleLR")
    assert rates_after(optim, optim)[0] == pytest.approx(expected[10:])


def test_a_plateaus_cuts_carry_over_to_a_new_rate():
    plateau = {"type": "ReduceLROnPlateau", "patience": 0, "threshold": 0.99, "factor": 0.5}
    rates, _ = rates_after(sgd(0.01, scheduler=plateau), sgd(0.04, scheduler=plateau), resume_hparams="config")
    assert rates == [0.02] * 5 + [0.01] * 5


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"optim": "SGD"}, "its default is AdamW, and this run's is SGD"),
        ({"optim": {"a": {"ndim": 1}, "b": {}}}, "it has optimizers default, and this run has a, b"),
        ({"optim": {"exclude": "0.bias"}}, "on one side only: net.0.bias"),
        ({"optim": {"type": "AdamW", "exclude_bias_norm": True}}, "other groups, which needs resume_hparams='config'"),
        ({"net": torch.nn.Sequential(torch.nn.Linear(4, 5))}, r"net.0.weight is \[6, 4\] there and \[5, 4\] here"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(keywords, message):
    fit_in("run", lambda: [loader(batches([4]))], classifier(), max_epochs=1)
    with pytest.raises(ValueError, match=message):
        fit_in("run", lambda: [loader(batches([4]))], classifier(**keywords), max_epochs=2, on_change="warn")


class Seen(lightning.Callback):
    def __init__(self):
        self.samples = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.samples += batch[0][:, 0].tolist()[: outputs.get("num_items")]


def samples_seen(batch_size, limit, strategy=None):
    seen, data = Seen(), torch.utils.data.TensorDataset(torch.arange(23.0).repeat(4, 1).T, torch.zeros(23).long())
    flags = flags_for(strategy) if strategy else {}
    fit_in(
        "run",
        lambda: [fulmen.DataModule(data, batch_size=batch_size)],
        classifier(),
        callbacks=[seen],
        **limit,
        **flags,
    )
    return seen.samples


def test_another_batch_size_goes_on_from_the_same_sample(said):
    samples = samples_seen(4, {"max_steps": 2}) + samples_seen(6, {"max_epochs": 1, "on_change": "warn"})
    assert sorted(samples) == list(range(23))
    assert len(said["WARNING"]) == 1


def test_other_ranks_go_on_from_the_same_sample(said):
    first, second = on_kept_ranks(samples_seen, 3, {"max_steps": 2}, "ddp")
    assert sorted(first + second + samples_seen(6, {"max_epochs": 1})) == list(range(23))
    assert len(said["WARNING"]) == 1


def test_a_plain_loader_under_the_stock_trainer_goes_on_from_the_same_batch(said):
    data, saver = batches([4] * 4), SaveEverywhere()
    whole, resumed = classifier(), classifier()
    trainer(max_epochs=1, callbacks=[saver]).fit(whole, loader(data))
    trainer(max_epochs=1).fit(resumed, loader(data), ckpt_path=saver.paths[1])
    assert_same(resumed, whole, exactly=True)
    assert not said["WARNING"]
