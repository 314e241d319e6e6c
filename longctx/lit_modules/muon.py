"""Muon (Jordan et al., 2024): momentum whose update of each matrix is made orthogonal.

`torch.optim.Muon` does not serve. It iterates in bf16, which is slow on most CPUs, and takes matrices alone, where
Lightning wants one optimizer for the whole model.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from longctx.sharding.collectives import full_tensor

# The authors' quintic. In five steps it takes all but the smallest singular values to between 0.7 and 1.2.
_COEFFICIENTS, _STEPS = (3.4445, -4.7750, 2.0315), 5
# The root mean square of a typical AdamW update. With it, AdamW's rate and decay carry over (Liu et al., 2025).
_ADAMW_RMS = 0.2


class Muon(torch.optim.Optimizer):
    """Muon for the parameter groups that have `"muon": True`, and fused AdamW for the others.

    Args:
        params: the groups. Those for Muon hold matrices, which may be DTensors: each is gathered for its update.
        lr: the rate of both.
        momentum: Muon's, which is Nesterov's.
        betas, eps: AdamW's.
        weight_decay: decoupled, for a group that names none.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"muon": False})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """The state is made at once, so that a checkpoint has something to load into."""
        super().add_param_group(param_group)
        for parameter in param_group["params"]:
            self.state[parameter] = (
                {"momentum_buffer": torch.zeros_like(parameter)} if param_group["muon"] else adamw_state(parameter)
            )

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        with torch.no_grad():
            for group in self.param_groups:
                parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
                (self._muon_step if group["muon"] else self._adamw_step)(parameters, group)
        return loss

    def _muon_step(self, parameters: list[Any], group: dict[str, Any]) -> None:
        for parameter in parameters:
            momentum = self.state[parameter]["momentum_buffer"].lerp_(parameter.grad, 1 - group["momentum"])
            update = orthogonalize(full_tensor(parameter.grad.lerp(momentum, group["momentum"])))
            if isinstance(parameter, DTensor):
                update = distribute_tensor(update, parameter.device_mesh, parameter.placements, src_data_rank=None)
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
            parameter.add_(update, alpha=-group["lr"] * _ADAMW_RMS * max(parameter.shape) ** 0.5)

    def _adamw_step(self, parameters: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        adamw(
            parameters,
            grads=[parameter.grad for parameter in parameters],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{name: group[name] for name in ("lr", "weight_decay", "eps")},
        )


def orthogonalize(matrix: Tensor) -> Tensor:
    """Nearly U @ V.T, where U @ S @ V.T is the matrix, by Newton-Schulz iteration. A GPU computes it in bf16."""
    (a, b, c), tall = _COEFFICIENTS, matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix  # so that the Gram matrix is the smaller one
    x = (x / x.norm().clamp(min=1e-7)).to(torch.bfloat16 if matrix.is_cuda else matrix.dtype)
    for _ in range(_STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.T if tall else x).to(matrix.dtype).contiguous()


def adamw_state(parameter: Tensor) -> dict[str, Tensor]:
    """What fused AdamW holds for a parameter before its first step."""
    moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
    return {"step": torch.zeros((), device=parameter.device), **moments}
