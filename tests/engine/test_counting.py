"""A split update is that of one large batch with nothing added by the user, or it is refused."""

import copy
import dataclasses

import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader

import fulmen
from tests.helpers import assert_same, loader, mlp, sgd, slow
from tests.processes import flags_for, on_kept_ranks, rank, whole_weights
from tests.run.stops import FLAGS

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(16, 6, 4, generator=GENERATOR)
LENGTHS = torch.tensor([6, 5, 1, 1, 2, 1, 6, 6, 0, 0, 0, 0, 3, 6, 1, 2])
MASK = torch.arange(6) < LENGTHS[:, None]
CLASSES = torch.randint(1, 3, (16, 6), generator=GENERATOR)
WEIGHT = torch.tensor([1.0, 0.3, 5.0])


def padded(with_index=-100):
    return CLASSES.where(MASK, with_index)


def flat(net, x, y, **options):
    return F.cross_entropy(net(x).flatten(0, 1), y.flatten(), **options)


# Each is the labels, and the loss of a network on some rows.
EXACT = {
    "padding": (padded(), flat),
    "ignore_index": (padded(0), lambda net, x, y: flat(net, x, y, ignore_index=0)),
    "weights": (CLASSES[:, 0], lambda net, x, y: F.cross_entropy(net(x[:, 0]), y, WEIGHT)),
    "weights and padding": (padded(), lambda net, x, y: flat(net, x, y, weight=WEIGHT)),
    "smoothing": (padded(), lambda net, x, y: flat(net, x, y, label_smoothing=0.1)),
    "layer": (padded(), lambda net, x, y: nn.CrossEntropyLoss()(net(x).transpose(1, 2), y)),
    "nll": (padded(), lambda net, x, y: F.nll_loss(net(x).log_softmax(-1).flatten(0, 1), y.flatten())),
    "shifted": (padded(), lambda net, x, y: flat(net, x[:, :-1], y.roll(1, 1)[:, 1:])),
    "selected": (MASK, lambda net, x, y: F.cross_entropy(net(x)[y], x[y].argmax(-1) % 3)),
    "scaled": (padded(), lambda net, x, y: 3 * flat(net, x, y)),
    "selected elements": (MASK, lambda net, x, y: F.mse_loss(net(x)[y], x[y][:, :3])),
}
SPLITS = {"accumulation": (4, None), "micro-batches": (16, 4), "both": (8, 3)}


class Plain(lightning.LightningModule):
    def __init__(self, function):
        super().__init__()
        self.net, self.function = mlp(), function

    def training_step(self, batch):
        return self.function(self.net, *batch)

    def validation_step(self, batch):
        self.log("val_loss", self.function(self.net, *batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def module_of(kind, function):
    if kind == "plain":
        return Plain(function)
    return fulmen.Module(
        forward=lambda self, batch, stage: {"loss": function(self.net, *batch)}, net=mlp(), optim=sgd()
    )


def by_hand(function, *batch, net=None, steps=3):
    net = net or mlp()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        function(net, *batch).backward()
        optimizer.step()
    return net


def parts(size, *tensors):
    return loader(list(zip(*(tensor.split(size) for tensor in tensors), strict=True)))


def fit(module, data, val=None, **options):
    options = {"max_epochs": 3, "accumulate_grad_batches": len(data), **FLAGS, **options}
    return fulmen.fit(module, data, val, **{"run_dir": "run", **options})


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize(
    ("kind", "split"),
    [("module", "both"), ("plain", "accumulation"), *(slow(kind, "micro-batches") for kind in ("module", "plain"))],
)
@pytest.mark.parametrize("name", EXACT)
def test_it_is_exact_under_any_split(name, kind, split, said):
    (labels, function), (size, micro) = EXACT[name], SPLITS[split]
    module, data = module_of(kind, function), parts(size, X, labels)
    result = fit(module, data, data, micro_batch_size=micro)
    expected = by_hand(function, X, labels)
    assert_same(module.net, expected)
    assert result.metrics["val_loss"] == pytest.approx(function(expected, X, labels).item(), rel=1e-5)
    assert said["WARNING"] == []


@pytest.mark.parametrize("name", ["padding", "layer", slow("weights and padding")])
@pytest.mark.parametrize("kind", ["module", "plain"])
def test_it_is_exact_when_compiled_and_compiles_once(name, kind):
    (labels, function), graphs = EXACT[name], []
    torch.compiler.reset()
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    module = module_of(kind, function)
    if kind == "module":
        module.compile(backend=backend, fullgraph=True)
    else:
        module.function = torch.compile(function, backend=backend, fullgraph=True)
    fit(module, parts(4, X, labels))
    assert_same(module.net, by_hand(function, X, labels))
    assert len(graphs) == 1


def on_two_ranks(kind, strategy, name):
    labels, function = EXACT[name]
    module, data = module_of(kind, function), parts(4, X.chunk(2)[rank()], labels.chunk(2)[rank()])
    result = fit(module, data, data, run_dir=f"{kind} {name}", **flags_for(strategy))
    return whole_weights(module), result.metrics["val_loss"]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("kind", "strategy"), [("module", "ddp"), ("plain", "ddp"), ("module", "fsdp")])
def test_it_is_exact_on_two_ranks(kind, strategy):
    for name in ("weights and padding", "selected elements"):
        labels, function = EXACT[name]
        expected = by_hand(function, X, labels)
        for weights, score in on_kept_ranks(on_two_ranks, kind, strategy, name):
            assert_same(weights, nn.ModuleDict({"net": expected}))
            assert score == pytest.approx(function(expected, X, labels).item(), rel=1e-5)


@dataclasses.dataclass
class Opaque:
    get: object


@pytest.mark.parametrize("form", ["time-major", "object"])
@pytest.mark.parametrize("loss", ["cross-entropy", "elements"])
def test_a_batch_whose_rows_are_not_its_samples(form, loss):
    def function(net, x, y):
        return flat(net, x, y) if loss == "cross-entropy" else F.mse_loss(net(x), x[..., :3])

    def collate(rows):
        x, y = (torch.stack(column, dim=1) for column in zip(*rows, strict=True))
        return (x, y) if form == "time-major" else Opaque(lambda: (x, y))

    def forward(self, batch, stage):
        return {"loss": function(self.net, *(batch if form == "time-major" else batch.get()))}

    module = fulmen.Module(forward=forward, net=mlp(), optim=sgd())
    fit(module, DataLoader(list(zip(X, padded(), strict=True)), 7, collate_fn=collate))
    assert_same(module.net, by_hand(function, X, padded()))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("micro", [None, 4])
@pytest.mark.parametrize("name", ["Llama", "Mixtral"])
def test_a_transformers_loss_in_a_dict(name, micro):
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "output_router_logits": name == "Mixtral"}
    torch.manual_seed(0)
    model = getattr(transformers, f"{name}ForCausalLM")(getattr(transformers, f"{name}Config")(**sizes))
    start, function = copy.deepcopy(model), lambda net, x, y: net(input_ids=x, labels=y).loss
    module = fulmen.Module(
        forward=lambda self, batch, stage: {"loss": function(self.net, *batch)}, net=model, optim=sgd()
    )
    fit(module, parts(8 if micro else 4, CLASSES, padded()), micro_batch_size=micro)
    vectors = (start, by_hand(function, CLASSES, padded(), net=copy.deepcopy(start)), model)
    before, expected, found = (nn.utils.parameters_to_vector(one.parameters()) for one in vectors)
    assert (found - expected).norm() < (1e-2 if name == "Mixtral" else 1e-4) * (expected - before).norm()


def masked(net, x, mask):
    return (net(x).square().mean(-1) * mask).sum() / mask.sum()


def contrastive(net, x, _):
    first, second = (F.normalize(net(x[:, view]), dim=1) for view in (0, 1))
    return F.cross_entropy(first @ second.T / 0.5, torch.arange(len(x)))


def dice(net, x, mask):
    found = net(x)[..., 0].sigmoid()
    return 1 - (2 * (found * mask).sum() + 1) / (found.sum() + mask.sum() + 1)


def pairs(net, x, _):
    chosen, rejected = net(x).sum((1, 2)).chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


NO_MEANS = {
    "sum": lambda net, x, _: net(x).square().sum() / 99,
    "contrastive": contrastive,
    "dice": dice,
    "pairs": pairs,
}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("kind", ["module", "plain"])
@pytest.mark.parametrize("split", SPLITS)
def test_a_mean_over_a_mask_is_refused_until_it_is_counted(kind, split):
    (size, micro), mask = SPLITS[split], MASK | (torch.arange(6) == 0)
    module = module_of(kind, masked)
    with pytest.raises(ValueError, match="num_items"):
        fit(module, parts(size, X, mask), micro_batch_size=micro)
    assert_same(module.net, mlp(), exactly=True)
    module = Plain(lambda net, x, mask: {"loss": masked(net, x, mask), "num_items": mask.sum()})
    fit(module, parts(size, X, mask), micro_batch_size=micro)
    assert_same(module.net, by_hand(masked, X, mask))
    fit(unsplit := module_of(kind, masked), parts(16, X, mask), run_dir="whole")
    assert_same(unsplit.net, module.net)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", NO_MEANS)
def test_a_loss_that_is_no_mean_is_averaged_over_batches_and_never_cut(name, said):
    function = NO_MEANS[name]
    for micro in (2, 4, "auto"):
        with pytest.raises(ValueError, match=r"micro_batch_size.*GlobalLoss"):
            fit(module_of("module", function), parts(8, X, MASK), micro_batch_size=micro)
    fit(module := module_of("module", function), parts(8, X, MASK), micro_batch_size=8)
    halves = lambda net, x, y: sum(function(net, *pair) for pair in zip(x.chunk(2), y.chunk(2), strict=True)) / 2  # noqa: E731
    assert_same(module.net, by_hand(halves, X, MASK))
    assert said["WARNING"] == [] and (name == "contrastive" or any("not a mean" in text for text in said["INFO"]))


@pytest.mark.parametrize("precision", ["32", slow("bf16-mixed")])
def test_dice_is_never_taken_for_a_mean_over_a_mask(precision):
    for seed in range(12):
        torch.manual_seed(seed)
        images = torch.randn(8, 1, 2 ** (2 + seed % 4), 16)
        masks = images + torch.randn(8, 1, 1, 1) * (seed % 3) > 0.5
        module = module_of("module", lambda net, x, mask: dice(lambda one: net(one)[..., None], x, mask))
        module.net = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 1))
        assert fit(module, parts(4, images, masks), max_epochs=1, precision=precision, run_dir=str(seed)).stop_reason


def test_a_mask_is_noticed_under_autocast_too():
    with pytest.raises(ValueError, match="num_items"):
        fit(
            module_of("plain", masked),
            parts(8, X, torch.arange(6) < 4 + (LENGTHS[:, None] > 1)),
            precision="bf16-mixed",
        )


def test_a_multiple_of_a_cross_entropy_is_counted_though_its_first_batch_has_no_padding():
    labels, function = torch.cat([CLASSES[:4], padded()[4:]]), EXACT["scaled"][1]
    fit(module := module_of("plain", function), parts(4, X, labels))
    assert_same(module.net, by_hand(function, X, labels))


def test_a_model_that_writes_to_its_config_is_split_and_resumed():
    sizes = {
        "vocab_size": 8,
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    for epochs in (1, 2):
        module = module_of("plain", lambda net, x, y: net(input_ids=x, labels=y).loss)
        module.net = transformers.BertForSequenceClassification(transformers.BertConfig(num_labels=3, **sizes))
        assert fit(module, parts(4, CLASSES, CLASSES[:, 0]), max_epochs=epochs).trainer.global_step == epochs
        assert module.net.config is module.net.bert.config


def seldom_dropping(net, x, _):
    return net(x * (torch.rand(len(x), 1, 1) > 0.1)).square().mean()


def diffusion(net, x, _):
    noise, time = torch.randn(*x.shape[:2], 3), torch.rand(len(x), 1, 1)
    return F.mse_loss(net(x + time * F.pad(noise, (0, 1))), noise)


def variational(net, x, _):
    mean = net(x)
    return (mean + torch.randn_like(mean) - x[..., :3]).square().sum() / 99 + mean.square().sum() / 99


def connectionist(net, x, _):
    lengths = torch.full((len(x),), 6), (x[:, 0, 0] > 0) + 1
    return F.ctc_loss(net(x).log_softmax(-1).transpose(0, 1), torch.tensor([[1, 2]] * len(x)), *lengths)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("function", [diffusion, seldom_dropping, variational, connectionist])
def test_ordinary_losses_run_unedited(function, split, said):
    size, micro = SPLITS[split]
    fit(module := module_of("plain", function), parts(size, X, MASK), micro_batch_size=micro)
    assert said["WARNING"] == []
    if function is connectionist:
        assert_same(module.net, by_hand(function, X, MASK))


@pytest.mark.parametrize("micro", [None, 2])
def test_a_detection_loss_over_lists_of_boxes_is_exact(micro):
    def function(net, images, targets):
        found = torch.cat([net(image)[: len(one["boxes"])] for image, one in zip(images, targets, strict=True)])
        boxes, labels = (torch.cat([one[key] for one in targets]) for key in ("boxes", "labels"))
        return 9 * F.l1_loss(found[:, :2], boxes) + F.cross_entropy(found, labels)

    counts = LENGTHS.clamp(min=1)
    targets = [{"boxes": X[row, :count, :2], "labels": CLASSES[row, :count]} for row, count in enumerate(counts)]
    data = DataLoader(list(zip(X, targets, strict=True)), 4, collate_fn=lambda rows: tuple(zip(*rows, strict=True)))
    fit(module := module_of("plain", function), data, micro_batch_size=micro)
    assert_same(module.net, by_hand(function, list(X), targets))


def simclr():
    fit(module := module_of("plain", contrastive), parts(8, X.chunk(2)[rank()], MASK[:8]), **flags_for("ddp"))
    return module.net.state_dict()


def test_local_negatives_on_two_ranks():
    halves = lambda net, x: sum(contrastive(net, half, None) for half in x.chunk(2)) / 2  # noqa: E731
    assert_same(on_kept_ranks(simclr)[1], by_hand(halves, X))


def test_the_rule_that_a_test_has_found_survives_a_resume():
    labels, function = EXACT["selected elements"]
    data = parts(2, X, labels | (torch.arange(6) == 0))
    fit(whole := module_of("plain", function), data, accumulate_grad_batches=2, run_dir="whole")
    fit(module_of("plain", function), data, accumulate_grad_batches=2, max_steps=2)
    fit(resumed := module_of("plain", function), data, accumulate_grad_batches=2)
    assert_same(resumed, whole, exactly=True)


def test_a_list_of_four_sequences_of_four_steps_is_cut_by_sample():
    def function(net, sequences, labels):
        return F.cross_entropy(torch.stack([net(one).mean(0) for one in sequences]), labels)

    def collate(rows):
        return [x[:4] for x, _ in rows], torch.stack([y for _, y in rows])

    data = DataLoader(list(zip(X, CLASSES[:, 0], strict=True)), 4, collate_fn=collate)
    fit(module := module_of("module", function), data, micro_batch_size=2)
    assert_same(module.net, by_hand(function, X[:, :4], CLASSES[:, 0]))
    with pytest.raises(ValueError, match="samples or views"):
        fit(module_of("module", function), loader(list(data)), micro_batch_size=2, run_dir="ready")


def test_a_transformer_keeps_its_fast_path_in_validation():
    def function(net, x, mask):
        return F.cross_entropy(net(x, src_key_padding_mask=~mask).mean(1), CLASSES[:, 0])

    module, data = module_of("plain", function), parts(16, X, MASK | (torch.arange(6) == 0))
    module.net = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    score = fit(module, data, data).metrics["val_loss"]
    with torch.no_grad():
        assert score == pytest.approx(function(module.net.eval(), *next(iter(data))).item())
