"""Floating-point settings: `trainer.precision=auto`, `tf32`, and the direct call of AdamW's kernel."""

import pytest
import torch
from helpers import assert_same_training, expect_interrupt_at, train

import mlplab
from mlplab.engine.packed import steps
from mlplab.engine.process_state import preserve_process_state, set_float32_precision


def set_bfloat16_support(monkeypatch, supported):
    capabilities = {**torch.cpu.get_capabilities(), "avx512_bf16": supported}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)


@pytest.mark.parametrize("engine", ["engine=packed", "engine=lightning"])
@pytest.mark.parametrize("supported, expected", [(False, "32-true"), (True, "bf16-mixed")])
def test_auto_precision_follows_the_device_and_is_recorded(monkeypatch, engine, supported, expected):
    set_bfloat16_support(monkeypatch, supported)
    run = train(engine, "trainer.precision=auto")
    assert run.result["precision"] == expected
    assert_same_training(run, train(engine, f"trainer.precision={expected}"))


def test_a_resumed_run_keeps_its_precision_on_another_device(monkeypatch):
    set_bfloat16_support(monkeypatch, False)
    with expect_interrupt_at(1):
        train("trainer.precision=auto", "hydra.run.dir=run")
    set_bfloat16_support(monkeypatch, True)
    assert_same_training(mlplab.resume("run"), train("trainer.precision=32-true"))


def test_cudnn_follows_the_matmul_precision_and_is_restored():
    assert torch.backends.cudnn.allow_tf32
    with preserve_process_state():
        set_float32_precision("highest")
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.cuda
@pytest.mark.parametrize("tf32", [False, True])
def test_tf32_applies_to_convolutions(tf32):
    errors = []

    class ConvolutionProbe(mlplab.MLPModule):
        def on_train_start(self):
            images, kernels = (torch.randn(64, 64, side, side, device=self.device) for side in (32, 3))
            expected = torch.conv2d(images.double(), kernels.double())
            errors.append(float((torch.conv2d(images, kernels) - expected).norm() / expected.norm()))

    train(f"tf32={tf32}", "trainer.max_epochs=1", module=ConvolutionProbe)
    assert (errors[0] > 1e-5) == tf32


def test_an_incompatible_private_kernel_falls_back_to_the_public_step(monkeypatch):
    def raise_signature_error(optimizer):
        raise TypeError("_fused_adamw_() received an invalid combination of arguments")

    expected = train()
    monkeypatch.setattr(steps, "create_adamw_kernel_step", raise_signature_error)
    monkeypatch.setattr(steps, "is_adamw_kernel_compatible", steps.is_adamw_kernel_compatible.__wrapped__)
    assert_same_training(train(), expected)


@pytest.mark.parametrize("scale", [1e-24, 1e24])
def test_regression_metrics_scale_with_the_target(scale):
    inputs = torch.randn(200, 3, generator=torch.Generator().manual_seed(0)).double().numpy()
    unit, scaled = (train(data=mlplab.TableDataModule(inputs, inputs.sum(1) * factor)) for factor in (1, scale))
    for name in ("test/rmse", "test/mae"):
        assert scaled.metrics[name] / scale == pytest.approx(unit.metrics[name], rel=1e-3)
