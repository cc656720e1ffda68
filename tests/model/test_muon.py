import copy
from functools import partial

import pytest
import torch
from graph_helpers import SMALL_OVERRIDES, get_graph_statuses, train_eagerly, train_packed
from helpers import assert_same_training, load_raw_checkpoint, train
from torch import nn

from mlplab import MLP
from mlplab.model import muon
from mlplab.model.muon import Muon
from mlplab.model.optimizers import create_optimizer


def flatten_parameters(net):
    return nn.utils.parameters_to_vector(net.parameters()).detach()


@pytest.mark.parametrize("nesterov, bfloat16", [(True, True), (True, False), (False, False)])
def test_muon_matches_torch_muon_and_adamw(nesterov, bfloat16, monkeypatch):
    monkeypatch.setattr(muon, "is_bfloat16_faster", lambda _: bfloat16)
    torch.manual_seed(0)
    net = MLP(12, 3, [40, 20])  # a tall matrix and a wide matrix
    initial_net, reference_net = copy.deepcopy(net), copy.deepcopy(net)
    muon_optimizer = Muon(net.parameters(), lr=0.05, adam_lr=0.01, weight_decay=0.5, nesterov=nesterov)
    reference_optimizers = (
        torch.optim.Muon(
            [reference_net[0].weight, reference_net[2].weight], lr=0.05, weight_decay=0.5, nesterov=nesterov
        ),
        torch.optim.AdamW(
            [reference_net[0].bias, reference_net[2].bias, *reference_net[4].parameters()],
            0.01,
            (0.9, 0.95),
            weight_decay=0.5,
        ),
    )
    for _ in range(6):
        for weight, reference in zip(net.parameters(), reference_net.parameters()):
            weight.grad = torch.randn_like(weight)
            reference.grad = weight.grad.clone()
        for optimizer in (muon_optimizer, *reference_optimizers):
            optimizer.step()

    for weight, reference, initial in zip(net.parameters(), reference_net.parameters(), initial_net.parameters()):
        assert (weight - reference).norm() < 0.02 * (reference - initial).norm()  # torch's iteration rounds to bfloat16
    torch.testing.assert_close(flatten_parameters(net[4]), flatten_parameters(reference_net[4]))


def test_zero_or_missing_gradients_leave_weights_unchanged():
    net = MLP(4, 2, [8, 8])
    before = flatten_parameters(net)
    net[0].weight.grad = torch.zeros(8, 4)
    Muon(net.parameters(), weight_decay=0).step()
    assert torch.equal(flatten_parameters(net), before)


def test_encoder_and_output_layer_use_adamw():
    module = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), MLP(4, 2, [8, 6]))
    matrices, others = create_optimizer(Muon, module, module[2]).param_groups
    assert [weight.shape for weight in matrices["params"]] == [(8, 4), (6, 8)]
    assert len(others["params"]) == 7 and (matrices["lr"], others["lr"]) == (0.02, 1e-3)


@pytest.mark.parametrize("factory", [partial(Muon, adam_lr=0.1), partial(torch.optim.AdamW, lr=0.1)])
def test_layer_multipliers_scale_lr_and_weight_decay(factory):
    module = nn.Sequential(nn.LayerNorm(4), MLP(4, 2, [8]))
    norm = module[0]
    norm.rate_factors, norm.decay_factors = {"weight": 6}, {"bias": 0}
    nn.init.ones_(norm.bias)
    optimizer = create_optimizer(partial(factory, weight_decay=0.5), module, module[1])
    norm.weight.grad, norm.bias.grad = torch.ones(2, 4)
    optimizer.step()
    torch.testing.assert_close(flatten_parameters(norm), torch.tensor([0.95 - 0.6] * 4 + [1 - 0.1] * 4))


def test_muon_matches_between_engines_and_its_config_is_serializable():
    settings = "optimizer=muon", "scheduler=cosine", "trainer.gradient_clip_val=1", "model.hidden=[64]"
    packed, trainer = train(*settings, "engine=packed"), train(*settings, "engine=lightning")
    assert_same_training(packed, trainer)
    assert packed.metrics["val/acc"] > 0.85
    assert load_raw_checkpoint(packed)["hyper_parameters"]["optimizer"]["adam_lr"] == 1e-3


class SignDescent(torch.optim.Optimizer):
    """An optimizer that follows the rules for `packable` in docs/extending.md."""

    packable = True

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
                weight -= group["lr"] * self.state[weight]["momentum"].lerp_(weight.grad, 0.1).sign()
        return loss


def test_packable_custom_optimizer_is_captured_in_a_graph(gpu):
    overrides = f"optimizer._target_={__name__}.SignDescent", "~optimizer.weight_decay", "~optimizer.betas"
    runs = train_packed(
        *SMALL_OVERRIDES, *overrides, "scheduler=linear", "scheduler.interval=step", "optimizer.lr=0.01,0.002"
    )
    assert get_graph_statuses(runs) == ["captured", "reused"]
    assert_same_training(runs[1], train_eagerly(runs[1]))
