"""These Lightning callbacks watch, steer and report a run. One a file; what they share is in `_shared`."""

from fulmen.callbacks._shared.trainable import TrainableCallback
from fulmen.callbacks.ema import EMA
from fulmen.callbacks.gradient_norm import GradientNorm
from fulmen.callbacks.listeners import Listener, Listeners, MetricListener
from fulmen.callbacks.online_knn import OnlineKNN
from fulmen.callbacks.online_probe import OnlineProbe
from fulmen.callbacks.prediction_writer import PredictionWriter
from fulmen.callbacks.rank_me import RankMe
from fulmen.callbacks.report_metrics import ReportMetrics
from fulmen.callbacks.reporters import OptunaReporter, SyneTuneReporter
from fulmen.callbacks.restore_best import RestoreBest
from fulmen.callbacks.rollback import Rollback
from fulmen.callbacks.skip_spikes import SkipSpikes
from fulmen.callbacks.throughput import Throughput
from fulmen.callbacks.unfreeze import Unfreeze
from fulmen.callbacks.weight_decay_schedule import WeightDecaySchedule
from fulmen.engine.callback import Callback, Context, Update

__all__ = [
    "EMA",
    "Callback",
    "Context",
    "GradientNorm",
    "Listener",
    "Listeners",
    "MetricListener",
    "OnlineKNN",
    "OnlineProbe",
    "OptunaReporter",
    "PredictionWriter",
    "RankMe",
    "ReportMetrics",
    "RestoreBest",
    "Rollback",
    "SkipSpikes",
    "SyneTuneReporter",
    "Throughput",
    "TrainableCallback",
    "Unfreeze",
    "Update",
    "WeightDecaySchedule",
]
