"""Muon (Jordan et al. 2024): orthogonalized momentum for weight matrices, and AdamW for the other parameters."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from mlplab.errors import ConfigError

NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315  # an iteration maps a singular value s to a·s + b·s³ + c·s⁵


class Muon(Optimizer):
    """Trains `matrices` (by default, all 2-D parameters but the last) at `lr`, and the rest by AdamW at `adam_lr`.

    Each parameter group is split in two, so a scheduler scales both learning rates. A group's `lr` may be a tensor.
    """

    packable = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.02,
        adam_lr: float = 1e-3,
        weight_decay: float = 0.01,
        momentum: float = 0.95,
        nesterov: bool = True,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        matrices: Iterable[Tensor] | None = None,
    ) -> None:
        if min(lr, adam_lr, weight_decay) < 0 or not all(0 <= value < 1 for value in (momentum, *betas)):
            raise ConfigError("Muon's lr, adam_lr and weight_decay must be >= 0, and its momentum and betas in [0, 1).")

        params = list(params)
        groups = params if params and isinstance(params[0], dict) else [{"params": params}]
        groups = [group | {"params": list(group["params"])} for group in groups]
        if matrices is None:
            matrices = [weight for group in groups for weight in group["params"] if weight.ndim == 2][:-1]
        matrices = set(matrices)

        split_groups = []
        for is_muon, group_lr in [(True, lr), (False, adam_lr)]:
            for group in groups:
                if weights := [weight for weight in group["params"] if (weight in matrices) == is_muon]:
                    split_groups.append({"lr": group_lr} | group | {"params": weights, "muon": is_muon})

        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        super().__init__(split_groups, defaults | {"betas": betas, "eps": eps, "muon": False})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                apply_update = self.apply_muon_update if group["muon"] else self.apply_adamw_update
                apply_update([weight for weight in group["params"] if weight.grad is not None], group)
        return loss

    def apply_muon_update(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            state = self.state[weight]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(weight)

            momentum = state["momentum_buffer"].lerp_(weight.grad, 1 - group["momentum"])
            direction = weight.grad.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum
            update = orthogonalize_matrix(direction)
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update.mul_(group["lr"] * compute_update_scale(*weight.shape)))

    def apply_adamw_update(self, weights: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states):
            if not state:
                state["exp_avg"] = torch.zeros_like(weight)
                state["exp_avg_sq"] = torch.zeros_like(weight)
                state["step"] = torch.zeros(())
            state["step"] = state["step"].to(weight.device)  # load_state_dict leaves it on the CPU

        adamw(
            weights,
            grads=[weight.grad for weight in weights],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            fused=True,
            amsgrad=False,
            maximize=False,
        )


def compute_update_scale(outputs: int, inputs: int) -> float:
    """Return the factor that makes the RMS of an orthogonalized update independent of `outputs`."""
    return max(1, outputs / inputs) ** 0.5


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with its singular values near 1, after five Newton-Schulz iterations."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T  # for the smaller Gram matrix

    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = matrix / matrix.norm().clamp(min=1e-7)
    if is_bfloat16_faster(x):
        x = x.bfloat16()
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrix.dtype)


def is_bfloat16_faster(matrix: Tensor) -> bool:
    """On a CPU, bfloat16 is slower than float32 for small matrix products."""
    return has_native_bfloat16(matrix.device) and (matrix.is_cuda or len(matrix) * matrix.numel() > 1e6)


def has_native_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 matmul instructions. Emulation is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
