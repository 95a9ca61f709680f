"""The losses and the sampler, against values computed without diffusers."""

import numpy as np
import pytest
import torch

from surg.rebalance.backgrounds.ddpm import PatchLearner
from surg.rebalance.backgrounds.diffusion.autoencoder import (
    Autoencoder,
    AutoencoderLearner,
    AutoencoderSchedule,
)
from surg.rebalance.backgrounds.diffusion.denoiser import Denoiser, build_scheduler
from surg.rebalance.backgrounds.diffusion.tensors import from_pixels, to_pixels
from surg.rebalance.backgrounds.ldm import HoleLearner
from surg.recipes.surgcss.inpaint import GENERATOR_FILE
from tests.rebalance.backgrounds.toys import BASE_FRAME_COUNT, GREEN, backgrounds_of, plan_for, run

ALPHA_BAR = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000), 0)  # ᾱ of the linear schedule
ALL_FRAMES = np.arange(BASE_FRAME_COUNT)


def stub_denoiser(predict, prediction_type, channels=3):
    """Return a denoiser whose U-Net is replaced by the function `predict`."""
    denoiser = Denoiser.from_scratch(channels, condition_channels=0, width=4, clip=False)
    denoiser.scheduler = build_scheduler(prediction_type=prediction_type, clip_sample=False)
    denoiser.forward = predict
    return denoiser


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction"])
def test_the_loss_target_is_the_noise_or_the_velocity(prediction_type):
    denoiser = stub_denoiser(lambda noisy, timesteps, condition: noisy, prediction_type)
    clean = torch.rand(4, 3, 5, 6)
    batch = denoiser.random_noise_and_timesteps(4, (5, 6), np.random.default_rng(0))
    signal = ALPHA_BAR[batch["timesteps"]].view(4, 1, 1, 1)
    noise = batch["noise"]
    noisy = signal.sqrt() * clean + (1 - signal).sqrt() * noise
    velocity = signal.sqrt() * noise - (1 - signal).sqrt() * clean
    expected = (noisy - (noise if prediction_type == "epsilon" else velocity)) ** 2
    torch.testing.assert_close(
        denoiser.squared_errors(clean, batch), expected.mean(1, keepdim=True)
    )


def test_sampling_with_the_ideal_predictor_of_one_picture_gives_that_picture():
    picture = 3 * torch.randn(1, 3, 4, 4)
    visited = []

    def ideal(noisy, timestep, condition):
        visited.append(int(timestep))
        return (noisy - ALPHA_BAR[timestep].sqrt() * picture) / (1 - ALPHA_BAR[timestep]).sqrt()

    sampled = stub_denoiser(ideal, "epsilon").sample(2, (4, 4), 4, np.random.default_rng(0))
    assert visited == [999, 749, 499, 249]
    torch.testing.assert_close(sampled, picture.expand(2, -1, -1, -1), atol=1e-3, rtol=0)


def test_the_vae_loss_is_l1_plus_the_divergence_from_a_unit_gaussian(base_frames):
    autoencoder = Autoencoder(Autoencoder.from_scratch(8).vae)  # no shortcut, like a pretrained one
    learner = AutoencoderLearner(
        autoencoder, base_frames, AutoencoderSchedule(crop=16, kl_weight=0.5)
    )
    batch = learner.batch(ALL_FRAMES[:2], np.random.default_rng(0))
    images = batch["images"].permute(0, 3, 1, 2) / 255 * 2 - 1
    posterior = autoencoder.vae.encode(images).latent_dist
    normal = torch.distributions.Normal
    divergence = torch.distributions.kl_divergence(
        normal(posterior.mean, posterior.std), normal(0, 1)
    )
    reconstructed = autoencoder.vae.decode(posterior.mean + posterior.std * batch["noise"]).sample
    expected = {
        "reconstruction": (reconstructed - images).abs().mean(),
        "kl": divergence.mean() / 2,
    }
    torch.testing.assert_close(learner.losses(batch), expected)


def test_a_new_vae_keeps_colours_before_any_training():
    torch.manual_seed(0)
    autoencoder = Autoencoder.from_scratch(8)
    images = torch.tensor([0.8, -0.5, 0.1]).view(1, 3, 1, 1).expand(1, 3, 18, 23)
    reconstructed = autoencoder.decode(autoencoder.encode(images), (18, 23))
    assert (reconstructed - images).abs().mean() < 0.08


def test_training_holes_never_lie_on_an_instrument_even_in_flipped_frames(base_frames):
    denoiser = Denoiser.from_scratch(4, condition_channels=5, width=4, clip=False)
    batch = HoleLearner(Autoencoder.from_scratch(8), denoiser, base_frames).batch(
        np.tile(ALL_FRAMES, 4), np.random.default_rng(0)
    )
    green = (batch["images"] == torch.tensor(GREEN)).all(3)
    assert green[:, :, 0].any() and green[:, :, -1].any()
    assert batch["holes"].any() and not (batch["holes"] & green).any()
    assert batch["instruments"][green].all()
    assert {len(tensor) for tensor in batch.values()} == {40}


def test_instruments_are_left_out_of_the_unet_loss(base_frames):
    predicted = torch.zeros(1, 4, 9, 12, requires_grad=True)
    denoiser = stub_denoiser(lambda *_: predicted, "epsilon", channels=4)
    learner = HoleLearner(Autoencoder.from_scratch(8), denoiser, base_frames)
    batch = learner.batch(ALL_FRAMES[:1], np.random.default_rng(0))
    batch["instruments"][:] = False
    batch["instruments"][0, 3:8, 44] = True
    learner.losses(batch)["denoising"].backward()
    assert (predicted.grad[0] == 0).all(0).nonzero().tolist() == [[0, 11], [1, 11]]


def test_the_ddpm_sees_no_instrument(base_frames):
    denoiser = Denoiser.from_scratch(3, condition_channels=0, width=4, clip=True)
    learner = PatchLearner(denoiser, base_frames, (9, 12))
    images = learner.batch(ALL_FRAMES, np.random.default_rng(0))["images"]
    assert images.shape == (BASE_FRAME_COUNT, 9, 12, 3)
    assert images[..., 1].max() < 80


def test_a_new_vae_is_saved_with_latents_of_unit_size(dataset, base_frames):
    entry = run(plan_for(dataset, {"inpaint.source": "ldm"})[:2]).entries["inpaint-vae"]
    autoencoder = Autoencoder.load(entry.path(GENERATOR_FILE), torch.device("cpu"))
    latents = autoencoder.encode(
        from_pixels(torch.from_numpy(base_frames.frames.images(ALL_FRAMES)))
    )
    assert float(latents.square().mean()) == pytest.approx(1, abs=1e-4)


def test_the_ddpm_learns_the_colour_of_tissue(dataset):
    schedule = {"inpaint.ddpm.unet.min_updates": 80, "inpaint.ddpm.unet.lr": 0.02}
    values = {"inpaint.source": "ddpm", "inpaint.ddpm.channels": 8} | schedule
    colour = backgrounds_of(run(plan_for(dataset, values))).mean((0, 1, 2))
    assert colour == pytest.approx([185, 65, 65], abs=25)


def test_pixels_survive_the_round_trip_and_nan_raises():
    images = torch.arange(768).remainder(256).to(torch.uint8).view(1, 16, 16, 3)
    assert np.array_equal(to_pixels(from_pixels(images)), images.numpy())
    with pytest.raises(FloatingPointError):
        to_pixels(torch.full((1, 3, 2, 2), torch.nan))
