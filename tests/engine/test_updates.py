import gc
import math

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fulmen
from tests.helpers import (
    Rates,
    Rows,
    assert_same,
    batches,
    classifier,
    classify,
    fp16,
    loader,
    mlp,
    sgd,
    train_by_hand,
    trainer,
)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_max_steps_counts_updates_not_optimizers(count):
    optim = {f"extra{index}": sgd(include=rf"{2 * index}\.bias") for index in range(count - 1)} | {"rest": sgd()}
    module, data = classifier(optim=optim), batches([4] * 30)
    run = trainer(max_steps=10)
    run.fit(module, loader(data))
    assert run.global_step == 10
    assert_same(module.net, train_by_hand(mlp(), data[:10]))


def test_a_short_last_window_has_full_weight():
    module, data = classifier(optim=sgd()), batches([4] * 5)
    run = trainer(max_epochs=1, accumulate_grad_batches=4)
    run.fit(module, loader(data))
    assert run.global_step == 2
    assert_same(module.net, train_by_hand(mlp(), [data[:4], data[4:]]))


def test_batches_of_2_and_30_tokens_equal_one_of_32():
    def forward(self, batch, stage):
        return {**classify(self, batch, stage), "num_items": (batch[1] >= 0).sum()}

    data = batches([30, 30])
    data[0][1][2:] = -100
    module = classifier(forward=forward, optim=sgd())
    trainer(max_epochs=1, accumulate_grad_batches=2).fit(module, loader(data))
    assert_same(module.net, train_by_hand(mlp(), [data]))


def test_an_ordinary_run_equals_the_plain_loop_bit_for_bit():
    data, net = batches([4, 4, 3]), mlp()
    module = classifier()
    trainer(max_epochs=2, gradient_clip_val=0.3).fit(module, loader(data))
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    for x, y in data * 2:
        F.cross_entropy(net(x), y).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.3)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    assert_same(module.net, net, exactly=True)


def test_a_tied_embedding_is_stepped_once():
    def forward(self, batch, stage):
        return {"loss": self.embed.weight.sum() + self.head.weight.sum()}

    embed, head = nn.Embedding(2, 2), nn.Linear(2, 2)
    head.weight, before = embed.weight, embed.weight.detach().clone()
    optim = {"embed": sgd(modules="embed"), "head": sgd(modules="head")}
    trainer(max_epochs=1).fit(fulmen.Module(forward=forward, embed=embed, head=head, optim=optim), loader(batches([1])))
    assert_same(embed.weight.detach(), before - 0.2)


def test_validation_keeps_a_slower_optimizers_gradients():
    data = batches([4] * 4)
    module = classifier(optim=sgd(frequency=2))
    trainer(max_epochs=1, val_check_interval=1).fit(module, loader(data), loader(data))
    assert_same(module.net, train_by_hand(mlp(), [data[:2], data[2:]]))


def test_a_loader_that_overstates_its_length_loses_no_gradient():
    class Loader:
        def __len__(self):
            return 9

        def __iter__(self):
            return iter(data)

    data, module = batches([4] * 3), classifier(optim=sgd())
    trainer(max_epochs=2, accumulate_grad_batches=2).fit(module, Loader())
    assert_same(module.net, train_by_hand(mlp(), [data[:2], data[2:]] * 2))


def test_the_hook_sees_averaged_unclipped_gradients_and_may_change_them():
    class Doubler(lightning.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            self.seen = module.net[0].weight.grad.clone()
            for parameter in module.parameters():
                parameter.grad.data.mul_(2)

    data, doubler, net = batches([2, 6]), Doubler(), mlp()
    module = classifier(optim=sgd(1.0))
    run = trainer(max_epochs=1, accumulate_grad_batches=2, gradient_clip_val=0.01, callbacks=[doubler], plugins=fp16())
    run.fit(module, loader(data))
    assert_same(doubler.seen, train_by_hand(net, [data], lr=0)[0].weight.grad, atol=1e-3, rtol=0)
    moved = torch.cat([(new - old).flatten() for new, old in zip(module.parameters(), net.parameters(), strict=True)])
    assert moved.norm().item() == pytest.approx(0.01, rel=1e-3)


def test_parameters_that_nobody_gets_stay_as_they_are_and_check_names_them(said):
    module = classifier(optim=sgd(modules="net.0"))
    trainer(max_epochs=1).fit(module, loader(batches([4])))
    assert said["WARNING"] == []
    assert "net.2.weight, net.2.bias" in fulmen.check(module, loader(batches([4]))).findings[0]
    assert_same(module.net[2], mlp()[2], exactly=True)


def test_an_optimizer_that_never_gets_a_loss_is_found_by_check(said):
    def forward(self, batch, stage):
        return {"loss": {"a": classify(self, batch, stage)["loss"]}}

    module = classifier(forward=forward, optim={"a": sgd(modules="net.0"), "b": sgd()})
    trainer(max_epochs=2).fit(module, loader(batches([4])))
    assert said["WARNING"] == []  # It may only be waiting, as a discriminator that starts late does.
    assert "net.2.weight, net.2.bias" in fulmen.check(module, loader(batches([4]))).findings[0]


def test_unfreezing_later_just_works():
    class Thaw(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            module.net.requires_grad_(trainer.current_epoch > 0)

    module, data = classifier(net=mlp().requires_grad_(False), optim=sgd()), batches([4] * 2)
    trainer(max_epochs=2, callbacks=[Thaw()]).fit(module, loader(data))
    assert_same(module.net, train_by_hand(mlp(), data))


def test_memory_stays_flat():
    class Census(lightning.Callback):
        counts = ()

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            assert outputs["preds"].grad_fn is None
            if batch_idx in (20, 320):
                gc.collect()
                self.counts += (sum(type(item) is torch.Tensor for item in gc.get_objects()),)

    census = Census()
    trainer(max_epochs=1, callbacks=[census], log_every_n_steps=1000).fit(classifier(), loader(batches([2]) * 330))
    assert census.counts[1] <= census.counts[0]


def spoiled(sizes, *indices):
    data = batches(sizes)
    for index in indices:
        data[index][0][0, 0] = math.nan
    return data


class TestNotFinite:
    def test_a_skipped_update_leaves_weights_statistics_and_schedule(self, said):
        def run(data):
            module = classifier(net=nn.Sequential(nn.BatchNorm1d(4), mlp()), optim=sgd(scheduler="ExponentialLR"))
            fitted = trainer(max_epochs=1, accumulate_grad_batches=2)
            fitted.fit(module, loader(data))
            return module, fitted

        data = spoiled([4] * 6, 3)
        (module, fitted), (clean, unspoiled) = run(data), run(data[:2] + data[4:])
        assert_same(module.net, clean.net, exactly=True)
        assert (module.skipped_updates, fitted.global_step, len(said["WARNING"])) == (1, 3, 1)
        assert fitted.callback_metrics["train_loss"] == unspoiled.callback_metrics["train_loss"]

    def test_a_bad_gradient_of_a_finite_loss_is_skipped(self):
        def forward(self, batch, stage):
            return {"loss": (self.net(batch[0]) * 0).sum().sqrt()}

        module = classifier(forward=forward)
        trainer(max_epochs=1).fit(module, loader(batches([4])))
        assert module.skipped_updates == 1
        assert_same(module.net, mlp(), exactly=True)

    def test_a_slower_optimizer_does_not_carry_it_into_the_next_update(self):
        module = classifier(optim={"slow": sgd(modules="net.0", frequency=3), "fast": sgd()})
        trainer(max_epochs=1).fit(module, loader(spoiled([4] * 3, 0)))
        assert module.skipped_updates == 1
        assert not torch.equal(module.net[0].weight, mlp()[0].weight)

    def test_25_in_a_row_raise(self):
        trainer(max_epochs=2).fit(classifier(), loader(spoiled([4] * 50, *range(24))))
        with pytest.raises(FloatingPointError, match="25 in a row"):
            trainer(max_epochs=1).fit(classifier(), loader(spoiled([4] * 25, *range(25))))

    def test_raise(self):
        with pytest.raises(FloatingPointError, match="step 1 has a loss that is not finite"):
            trainer(max_epochs=1).fit(classifier(on_nonfinite="raise"), loader(spoiled([4] * 2, 1)))

    def test_ignore(self):
        module = classifier(on_nonfinite="ignore")
        trainer(max_epochs=1).fit(module, loader(spoiled([4], 0)))
        assert module.net[0].weight.isnan().any()


class TestPrecision:
    @pytest.mark.parametrize("policy", ["skip", "raise", "ignore"])
    def test_an_overflow_advances_no_schedule(self, policy, said):
        module, rates, rows = (
            classifier(optim=sgd(1.0, scheduler="ExponentialLR"), on_nonfinite=policy),
            Rates(),
            Rows(),
        )
        run = trainer(
            max_epochs=1, plugins=fp16(init_scale=2.0**22), callbacks=[rates], logger=rows, log_every_n_steps=1
        )
        run.fit(module, loader(batches([4] * 12)))
        assert 0 < len(rates.seen[0]) < 12
        assert rates.seen[0] == pytest.approx([0.9**k for k in range(len(rates.seen[0]))])
        assert rows.column("loss_scale")[:2] == [2**22, 2**21]
        assert (module.skipped_updates, said["WARNING"]) == (0, [])

    def test_a_moving_scale_misleads_neither_optimizer(self):
        optim = {"slow": sgd(modules="net.0", frequency=3), "fast": sgd()}
        half, full = classifier(optim=optim), classifier(optim=optim)
        trainer(max_epochs=1, plugins=fp16(init_scale=4.0, growth_interval=1)).fit(half, loader(batches([8] * 6)))
        trainer(max_epochs=1).fit(full, loader(batches([8] * 6)))
        assert_same(half.net, full.net, atol=3e-4, rtol=0)

    def test_an_optimizer_with_no_gradient_is_passed_over(self):
        module = classifier(idle=nn.Linear(1, 1), optim={"idle": {"modules": "idle"}, "rest": sgd()})
        before = module.idle.weight.clone()
        trainer(max_epochs=1, plugins=fp16(init_scale=4.0)).fit(module, loader(batches([8] * 2)))
        assert torch.equal(module.idle.weight, before)
        assert_same(module.net, train_by_hand(mlp(), batches([8] * 2)), atol=3e-4, rtol=0)

    def test_backward_runs_outside_autocast(self):
        def forward(self, batch, stage):
            assert torch.is_autocast_enabled("cpu")
            with torch.autocast("cpu", enabled=False):
                return classify(self, batch, stage)

        module = classifier(forward=forward, optim=sgd())
        trainer(max_epochs=1, precision="bf16-mixed").fit(module, loader(batches([8] * 2)))
        assert_same(module.net, train_by_hand(mlp(), batches([8] * 2)), atol=1e-7, rtol=0)
