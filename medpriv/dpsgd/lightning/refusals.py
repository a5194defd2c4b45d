"""Setups whose epsilon would be false, each with its remedy."""

import math
from collections.abc import Iterable

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch import callbacks
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import nn

from medpriv.dpsgd.known_networks import has_global_hooks
from medpriv.dpsgd.lightning.takeover import callbacks_of
from medpriv.support.errors import MedprivError

_PUBLIC_METRICS = ("step", "epoch", "privacy/budget_used", "privacy/noise_multiplier")
_OPACUS_WRAPPERS = {"AbstractGradSampleModule", "DPOptimizer", "DPDataLoader"}
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def check_trainer(trainer: Trainer, module: LightningModule) -> None:
    if not isinstance(trainer, Trainer):
        raise _refusal(
            "this pipeline imports pytorch_lightning, whose classes are not those that medpriv "
            "uses. Import lightning.pytorch instead, which has the same names."
        )
    check_without_opacus(*module.modules())
    flags, given = vars(trainer), callbacks_of(trainer)
    schedulers = [c for c in given if isinstance(c, callbacks.GradientAccumulationScheduler)]
    factors = [factor for each in schedulers for factor in each.scheduling.values()]
    _refuse_accumulation(trainer.accumulate_grad_batches, *factors)
    if any(isinstance(c, callbacks.LearningRateFinder | callbacks.BatchSizeFinder) for c in given):
        raise _refusal("lr_find and scale_batch_size read raw losses. Tune on public data instead.")
    if type(trainer.strategy) not in (SingleDeviceStrategy, DDPStrategy):
        raise _refusal(
            f"{type(trainer.strategy).__name__} is not supported. Use one device, or DDP."
        )
    if trainer.precision not in ("32-true", "64-true", "bf16-mixed", "bf16-true"):
        raise _refusal(
            f"precision {trainer.precision} needs a loss scaler, which reads raw gradients. "
            "Use bf16-mixed or 32-true."
        )
    if flags["overfit_batches"] or flags["reload_dataloaders_every_n_epochs"]:
        raise _refusal(
            "overfit_batches and reload_dataloaders_every_n_epochs change the cohort. Remove them."
        )
    if any(isinstance(c, callbacks.Timer) and c.time_remaining() is not None for c in given):
        raise _refusal("max_time would let private timings decide when to stop. Use max_steps.")
    if type(flags["profiler"]) is not PassThroughProfiler:
        raise _refusal(
            "a profiler's report counts and times the patients in each lot. Profile on public "
            "data, without the callback."
        )
    if not module.automatic_optimization:
        raise _refusal(
            "manual optimization applies raw gradients. Return the loss from training_step."
        )
    if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        raise _refusal("training_step must take a batch, not dataloader_iter.")


def check_without_opacus(*parts: object) -> None:
    """Refuse layers, optimizers and loaders that Opacus has wrapped. Its own layers are fine."""
    for part in parts:
        bases = {base.__name__ for base in type(part).__mro__ if "opacus" in base.__module__}
        if bases & _OPACUS_WRAPPERS or hasattr(part, "autograd_grad_sample_hooks"):
            raise _refusal(
                f"Opacus has wrapped or hooked this {type(part).__name__}. The callback samples, "
                "clips and adds noise itself, so remove make_private, and pass the plain module, "
                "optimizer and DataLoader. to_standard_module() unwraps a network."
            )


def check_step(trainer: Trainer, module: LightningModule) -> None:
    """Refuse what a hook can bring about at any step."""
    _refuse_accumulation(trainer.accumulate_grad_batches)
    if has_global_hooks():
        raise _refusal(
            "a hook on all modules, as from register_module_forward_hook, would see every "
            "patient's raw values. Register it on the layers themselves."
        )
    for name, layer in module.named_modules():
        if isinstance(layer, _BATCH_NORMS) or vars(layer).get("track_running_stats"):
            weights = list(layer.parameters())
            # A pretrained layer's statistics are public, and a step changes only a copy of them.
            frozen = not layer.training or (weights and not any(w.requires_grad for w in weights))
            if not frozen:
                raise _refusal(
                    f"{name} ({type(layer).__name__}) would have to learn raw statistics of the "
                    "patients. Use GroupNorm, or InstanceNorm without running statistics: "
                    "medpriv.replace_batch_norm(module) does this for you. A pretrained layer may "
                    "stay if it is frozen or in eval mode."
                )


def check_layers(module: LightningModule) -> None:
    for name, layer in module.named_modules():
        if any(map(nn.parameter.is_lazy, layer.parameters(recurse=False))):
            raise _refusal(
                f"{name} is lazy, and would take its shape from private data. Run it once first."
            )


def check_optimizer(trainer: Trainer, *, literal_rule: bool) -> None:
    if len(trainer.optimizers) != 1:
        raise _refusal("configure_optimizers must give one optimizer.")
    optimizer = trainer.optimizers[0]
    plain_sgd = isinstance(optimizer, torch.optim.SGD) and not optimizer.defaults["momentum"]
    if isinstance(optimizer, torch.optim.LBFGS):
        raise _refusal("LBFGS needs raw losses and repeats each lot. Use SGD or Adam.")
    if literal_rule and (not plain_sgd or trainer.lr_scheduler_configs):
        raise _refusal(
            "schedule='pur_literal' sets the step size. Use SGD without momentum or a scheduler."
        )


def monitored_metrics(trainer: Trainer) -> dict[str, str]:
    """Return the metrics that steer training and may be private, with what reads each."""
    readers = [(getattr(c, "monitor", None), c) for c in callbacks_of(trainer)]
    schedulers = trainer.lr_scheduler_configs
    readers += [(c.monitor, c.scheduler) for c in schedulers if c.reduce_on_plateau]
    return {
        metric: type(reader).__name__
        for metric, reader in readers
        if isinstance(metric, str) and metric not in _PUBLIC_METRICS
    }


def check_steering(monitored: dict[str, str], private: Iterable[str]) -> None:
    for metric in private:
        for name in (metric, f"{metric}_step", f"{metric}_epoch"):
            if name in monitored:
                raise _refusal(
                    f"{monitored[name]} would steer training by '{name}', which comes from "
                    "private data. Remove it, or monitor one of validation_metrics, with "
                    "validation_ids. If the validation patients need no protection, pass "
                    "validation_is_public=True."
                )


def replace_batch_norm(module: nn.Module) -> nn.Module:
    """Replace BatchNorm by GroupNorm and drop InstanceNorm's running statistics, in place.

    Call it before the optimizer is made. Scales and shifts are kept; the statistics are lost, so
    a pretrained network will need some training to recover. The new layers neither mix patients
    nor store their raw statistics, which DP-SGD cannot protect.

        module = replace_batch_norm(MyModule())
    """
    for name, layer in list(module.named_children()):
        if isinstance(layer, _BATCH_NORMS):
            channels = layer.num_features
            groups = math.gcd(8, channels // 2) if channels % 2 == 0 else 1
            norm = nn.GroupNorm(groups, channels, layer.eps, layer.affine)
            norm.weight, norm.bias = layer.weight, layer.bias
            setattr(module, name, norm.train(layer.training))
        elif getattr(layer, "track_running_stats", False):
            for statistic in ("running_mean", "running_var", "num_batches_tracked"):
                setattr(layer, statistic, None)
            vars(layer)["track_running_stats"] = False
        else:
            replace_batch_norm(layer)
    return module


def _refuse_accumulation(*factors: int) -> None:
    if any(factor != 1 for factor in factors):
        raise _refusal(
            "accumulate_grad_batches and GradientAccumulationScheduler are not needed, as memory "
            "does not grow with the lot. Raise sampling_rate instead."
        )


def _refusal(reason: str) -> MedprivError:
    return MedprivError(f"DifferentialPrivacy cannot be used here: {reason}")
