"""Fine-tuning a pretrained inpainting pipeline, tested on a tiny Stable Diffusion."""

import inspect
import json
import shutil
from fnmatch import fnmatch

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from surg.errors import UserError
from surg.models.weights import save_weights
from surg.pipeline.inputs import external_input_digests
from surg.rebalance.backgrounds.diffusion.autoencoder import Autoencoder
from surg.rebalance.backgrounds.diffusion.pretrained import load_denoiser, load_vae, pipeline_source
from surg.rebalance.backgrounds.ldm import LatentPainter
from surg.recipes.surgcss.inpaint import GENERATOR_FILE
from surg.training.learner import TrainingContext
from tests.rebalance.backgrounds.toys import backgrounds_of, plan_for, run, save_tiny_pipeline

WEIGHTS = {
    "vae": "vae/diffusion_pytorch_model.safetensors",
    "unet": "unet/diffusion_pytorch_model.safetensors",
    "text_encoder": "text_encoder/model.safetensors",
}


@pytest.fixture(scope="module")
def saved_pipeline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved_pipeline")
    return save_tiny_pipeline(folder), folder


@pytest.fixture
def folder(saved_pipeline, tmp_path):
    return shutil.copytree(saved_pipeline[1], tmp_path / "pipeline")


def pretrained_settings(name, **more):
    values = {f"inpaint.ldm.{key}": value for key, value in more.items()}
    return {"inpaint.source": "ldm", "inpaint.ldm.pretrained": str(name)} | values


def training_keys(plan):
    return [node.key({}) for node in plan[1:3]]


def edit_weights(path, change):
    save_file(change(load_file(path)), path, {"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_without_fine_tuning_the_result_matches_diffusers_pipeline(
    saved_pipeline, tmp_path, monkeypatch
):
    import diffusers

    pipeline, folder = saved_pipeline
    vae = Autoencoder(load_vae(pipeline_source(str(folder), "vae"))).to_trained({})
    unet = load_denoiser(pipeline_source(str(folder), "unet"), "liver").to_trained({})
    save_weights(tmp_path / "vae", vae.weights, vae.facts)
    save_weights(tmp_path / "unet", unet.weights, unet.facts)
    files = {name: tmp_path / name for name in ("vae", "unet")}
    image = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
    hole = np.zeros((32, 48), bool)
    hole[5:22, 9:30] = True
    paint = LatentPainter(steps=3).load(files, TrainingContext(seed=0))
    (ours,) = paint(image[None], hole[None], np.random.default_rng(5))

    # We condition on the posterior's mean, whereas the pipeline samples from the posterior.
    monkeypatch.setattr(
        inspect.getmodule(pipeline), "retrieve_latents", lambda output, **_: output.latent_dist.mean
    )
    scheduler = diffusers.DDPMScheduler.from_config(
        pipeline.scheduler.config, timestep_spacing="trailing", clip_sample=False
    )
    monkeypatch.setattr(pipeline, "scheduler", scheduler)
    (theirs,) = pipeline(
        "liver",
        image=Image.fromarray(image),
        mask_image=Image.fromarray(hole.astype(np.uint8) * 255),
        height=32,
        width=48,
        num_inference_steps=3,
        guidance_scale=1,
        generator=torch.Generator().manual_seed(int(np.random.default_rng(5).integers(2**63))),
    ).images
    assert ours[hole].std() > 10
    assert np.abs(ours.astype(int) - np.asarray(theirs))[hole].max() <= 1


def test_both_networks_are_fine_tuned_from_the_pretrained_weights(dataset, folder):
    result = run(
        plan_for(dataset, pretrained_settings(folder, **{"vae.lr": 1e-4, "unet.lr": 1e-4}))
    )
    for component in ("vae", "unet"):
        tuned = load_file(result.entries[f"inpaint-{component}"].path(GENERATOR_FILE))
        start = load_file(folder / WEIGHTS[component])
        moved = {name: float((tuned[name] - start[name]).abs().max()) for name in start}
        assert 0 < max(moved.values()) < 1e-3
    assert max(size for name, size in moved.items() if "attn2.to_k" in name) > 0
    assert len(backgrounds_of(result)) == 3


def test_the_prompt_changes_the_backgrounds(dataset, folder):
    plain, prompted = (
        run(plan_for(dataset, pretrained_settings(folder, prompt=p))) for p in ("", "fat")
    )
    assert prompted.computed == ["inpaint-unet", "inpaint"]
    assert not np.array_equal(backgrounds_of(plain), backgrounds_of(prompted))


def test_neither_keys_nor_outputs_depend_on_the_pipelines_path(
    dataset, saved_pipeline, folder, home
):
    first = run(plan_for(dataset, pretrained_settings(saved_pipeline[1])))
    shutil.rmtree(home / "cache")
    second = run(plan_for(dataset, pretrained_settings(folder, channels=16)))
    assert second.reused == []
    for name, entry in first.entries.items():
        assert (entry.key, entry.digest) == (second.entries[name].key, second.entries[name].digest)


@pytest.mark.parametrize(
    ("component", "changed"),
    [("vae", [True, False]), ("unet", [False, True]), ("text_encoder", [False, True])],
)
def test_other_weights_under_the_same_name_give_another_key(component, changed, dataset, folder):
    before = plan_for(dataset, pretrained_settings(folder))
    edit_weights(
        folder / WEIGHTS[component], lambda tensors: {k: v * 2 for k, v in tensors.items()}
    )
    after = plan_for(dataset, pretrained_settings(folder))
    assert [
        a != b for a, b in zip(training_keys(before), training_keys(after), strict=True)
    ] == changed
    assert external_input_digests(before, {}) != external_input_digests(after, {})
    with pytest.raises(UserError, match="changed after this run was planned"):
        run(before)


@pytest.mark.parametrize("file", [*WEIGHTS.values(), "tokenizer/vocab.json", "unet/config.json"])
def test_a_missing_file_fails_at_planning(file, dataset, folder):
    (folder / file).unlink()
    with pytest.raises(UserError, match=rf"inpaint\.ldm\.pretrained.*has no {file.split('/')[0]}/"):
        plan_for(dataset, pretrained_settings(folder))


@pytest.mark.parametrize("component", WEIGHTS)
def test_a_missing_tensor_is_never_initialised_at_random(component, dataset, folder):
    edit_weights(folder / WEIGHTS[component], lambda tensors: dict(sorted(tensors.items())[1:]))
    with pytest.raises(UserError, match=f"{component}.*lacks 1 of its tensors"):
        run(plan_for(dataset, pretrained_settings(folder)))


@pytest.mark.parametrize("component", WEIGHTS)
def test_a_truncated_file_raises_a_user_error(component, dataset, folder):
    (folder / WEIGHTS[component]).write_bytes((folder / WEIGHTS[component]).read_bytes()[:-50])
    with pytest.raises(UserError, match=f"{component}.*is damaged"):
        run(plan_for(dataset, pretrained_settings(folder)))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("unet/config.json", {"in_channels": 4}, "4 channels instead of 9"),
        ("unet/config.json", {"addition_embed_type": "text_time"}, "SDXL"),
        ("scheduler/scheduler_config.json", {"prediction_type": "sample"}, "'sample'"),
    ],
)
def test_an_unsupported_pipeline_fails_at_planning(file, change, message, dataset, folder):
    edit_json(folder / file, **change)
    with pytest.raises(UserError, match=message):
        plan_for(dataset, pretrained_settings(folder))


def test_a_hub_name_fetches_only_safetensors_and_then_needs_no_network(
    dataset, folder, tmp_path, monkeypatch
):
    import huggingface_hub

    for file in (folder / WEIGHTS["unet"], folder / WEIGHTS["text_encoder"]):
        edit_weights(file, lambda tensors: {name: value.half() for name, value in tensors.items()})
        file.rename(file.with_suffix(".fp16.safetensors"))
        file.with_suffix(".bin").write_bytes(b"a pickle")
    shutil.copy(folder / WEIGHTS["vae"], (folder / WEIGHTS["vae"]).with_suffix(".fp16.safetensors"))
    cache = tmp_path / "snapshot"

    def download(name, allow_patterns):
        for path in folder.glob("*/*"):
            file = path.relative_to(folder)
            if any(fnmatch(file, pattern) for pattern in allow_patterns):
                (cache / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, cache / file)
        return str(cache)

    def cached(name, file):
        return str(cache / file) if (cache / file).exists() else None

    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    with pytest.raises(UserError, match=r"inpaint\.ldm\.pretrained.*could not be downloaded"):
        plan_for(dataset, pretrained_settings("lab/inpainting"))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    plan = plan_for(dataset, pretrained_settings("lab/inpainting"))
    assert sorted(path.name for path in cache.glob("*/*model*")) == [
        "diffusion_pytorch_model.fp16.safetensors",
        "diffusion_pytorch_model.safetensors",
        "model.fp16.safetensors",
    ]
    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    tuned = load_file(run(plan).entries["inpaint-unet"].path(GENERATOR_FILE))
    assert {tensor.dtype for tensor in tuned.values()} == {torch.float32}
