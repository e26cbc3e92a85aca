"""What an engine has learnt, as whole fp32 tensors, so that it does not depend on the ZeRO stage or on the ranks."""

from typing import Any

import torch
from deepspeed import utils as fragments

from tercet.runtime import shards
from tercet.runtime.engine import parameter_groups

MOMENTS = ("exp_avg", "exp_avg_sq")
LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class EngineState:
    """All ranks must make the same calls. Adam's moments exist only once the engine has taken a step."""

    def __init__(self, engine: Any) -> None:
        self.engine, self.adam, self.stage = engine, engine.basic_optimizer, engine.zero_optimization_stage()
        self.parameters = {name: p for group in parameter_groups(engine.module) for name, p in group.items()}
        # Without ZeRO, Adam holds each parameter, or its fp32 copy, in the order in which it was given them.
        held = (master for group in self.adam.param_groups for master in group["params"])
        self.masters = dict(zip(self.parameters, held, strict=True)) if self.stage == 0 else {}
        self.is_linked = False

    @property
    def updates(self) -> int:
        return self.engine.global_steps - self.engine.skipped_steps

    def get(self, name: str) -> dict[str, torch.Tensor]:
        """A parameter's `weight` and moments. Before any update, the weight alone."""
        self._link_moments()
        parameter, moments = self.parameters[name], MOMENTS if self.updates else ()
        if self.stage == 0:
            master = self.masters[name]
            return {"weight": master.detach()} | {kind: self.adam.state[master][kind] for kind in moments}
        weight = fragments.safe_get_full_fp32_param(parameter)
        return {"weight": weight} | {kind: fragments.safe_get_full_optimizer_state(parameter, kind) for kind in moments}

    @torch.no_grad()
    def set(self, name: str, tensors: dict[str, torch.Tensor]) -> None:
        self._link_moments()
        parameter = self.parameters[name]
        shards.overwrite(parameter, tensors["weight"])
        for kind in tensors.keys() & {"weight", *MOMENTS}:
            value, is_weight = tensors[kind], kind == "weight"
            if self.stage == 0:
                (self.masters[name] if is_weight else self.adam.state[self.masters[name]][kind]).copy_(value)
            elif self.stage == 3 and is_weight:  # the setters for whole tensors fail where the last slice is padded
                fragments.safe_set_local_fp32_param(parameter, shards.my_slice(value))
            elif self.stage == 3:
                fragments.safe_set_local_optimizer_state(parameter, shards.my_slice(value), kind)
            elif is_weight:
                fragments.safe_set_full_fp32_param(parameter, value)
            else:
                fragments.safe_set_full_optimizer_state(parameter, value, kind)

    def counters(self) -> dict[str, Any]:
        scale = {name: getattr(self._scaler, name) for name in LOSS_SCALE if hasattr(self._scaler, name)}
        return {"steps": self.engine.global_steps, "skipped": self.engine.skipped_steps, "loss_scale": scale}

    def set_counters(self, counters: dict[str, Any]) -> None:
        self.engine.global_steps, self.engine.skipped_steps = counters["steps"], counters["skipped"]
        for state in self.adam.state.values():
            state["step"].fill_(self.updates)
        # The rate is computed anew, since the run's length may have changed.
        self.engine.lr_scheduler.last_epoch = self.updates - 1
        self.engine.lr_scheduler.step()
        for name, value in counters["loss_scale"].items():
            setattr(self._scaler, name, value)

    @property
    def _scaler(self) -> Any:
        return self.engine.optimizer.loss_scaler if self.engine.fp16_enabled() else None

    def _link_moments(self) -> None:
        """ZeRO 1 and 2 link parameters to their moments when only the first group has any, and never again."""
        if self.stage in (1, 2) and self.adam.state and not self.is_linked:
            zero, self.is_linked = self.engine.optimizer, True
            for parameters, flat in zip(zero.bit16_groups, zero.single_partition_of_fp32_groups, strict=True):
                fragments.lazy_init_hp_params_optimizer_state(parameters, flat, self.adam.state)
