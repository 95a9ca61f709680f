"""Loads a pretrained inpainting pipeline in diffusers' layout, from a folder or from the hub."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from surg.digests import json_digest
from surg.errors import UserError
from surg.extras import require_extra
from surg.models.weights import explain_download_errors, pretrained_source
from surg.rebalance.backgrounds.diffusion.denoiser import (
    PREDICTION_TYPES,
    Denoiser,
    build_scheduler,
)
from surg.settings import ExternalInput

SETTING = "inpaint.ldm.pretrained"  # named in every error
# A pipeline has a subfolder for each component. These components have weights.
WEIGHT_STEMS = {
    "vae": "diffusion_pytorch_model",
    "unet": "diffusion_pytorch_model",
    "text_encoder": "model",
}
# In order of preference. Some pipelines have full precision only as pickles, which we never load.
VARIANTS = (None, "fp16")
SCHEDULER_FILE = "scheduler/scheduler_config.json"
SCHEDULER_KEYS = (
    "num_train_timesteps",
    "beta_start",
    "beta_end",
    "beta_schedule",
    "trained_betas",
    "prediction_type",
    "rescale_betas_zero_snr",
)
TOKENIZER_LAYOUTS = (["tokenizer/tokenizer.json"], ["tokenizer/vocab.json", "tokenizer/merges.txt"])
CONFIG_FILES = [*(f"{component}/config.json" for component in WEIGHT_STEMS), SCHEDULER_FILE]
COMPONENTS_BY_TRAINING = {
    "vae": ("vae",),
    "unet": ("unet", "text_encoder", "tokenizer", "scheduler"),
}


def pipeline_source(name: str, training: str) -> ExternalInput:
    """Check a pipeline, and return a digest of the files that a training (`vae` or `unet`) reads.

    `name` is a folder, or a hub repository, which is downloaded if need be.
    """
    folder = _pipeline_folder(name)
    _check_supported(name, folder)
    components = COMPONENTS_BY_TRAINING[training]
    files = [file for file in _required_files(folder) if file.split("/")[0] in components]
    digests = {file: pretrained_source(str(folder / file)).digest for file in files}
    return ExternalInput(digest=json_digest(digests), location=name)


def load_vae(source: ExternalInput) -> Any:
    require_extra("backgrounds", "A diffusion model", "diffusers")  # a worker's node may lack it
    from diffusers import AutoencoderKL

    folder = _verified_folder(source, "vae")
    return _load_component(AutoencoderKL, folder, "vae", low_cpu_mem_usage=False)


def load_denoiser(source: ExternalInput, prompt: str) -> Denoiser:
    """Load the pipeline's U-Net and noise schedule, conditioned on `prompt`."""
    from diffusers import UNet2DConditionModel

    folder = _verified_folder(source, "unet")
    unet = _load_component(UNet2DConditionModel, folder, "unet", low_cpu_mem_usage=False)
    saved_config = _read_json(folder / SCHEDULER_FILE)
    config = {key: saved_config[key] for key in SCHEDULER_KEYS if key in saved_config}
    scheduler = build_scheduler(**config, clip_sample=False)
    return Denoiser(unet, scheduler, _encode_prompt(folder, prompt))


@torch.no_grad()
def _encode_prompt(folder: Path, prompt: str) -> Tensor:
    """Return the text encoder's output, as 1 × tokens × channels."""
    from transformers import CLIPTextModel, CLIPTokenizer

    encoder = _load_component(CLIPTextModel, folder, "text_encoder", dtype=torch.float32)
    tokenizer = CLIPTokenizer.from_pretrained(folder / "tokenizer", local_files_only=True)
    length = min(tokenizer.model_max_length, encoder.config.max_position_embeddings)
    tokens = tokenizer(
        prompt, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
    )
    embedding: Tensor = encoder(tokens.input_ids).last_hidden_state
    return embedding


def _load_component(model_class: Any, folder: Path, component: str, **options: Any) -> Any:
    """Load one of the pipeline's networks in float32, or raise UserError if it is incomplete."""
    variant = _available_variant(folder, component)
    path = folder / _weights_file(component, variant)
    try:
        network, loading_info = model_class.from_pretrained(
            path.parent,
            variant=variant,
            use_safetensors=True,
            local_files_only=True,
            output_loading_info=True,
            **options,
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(
            f"{SETTING}: {path} is damaged, or does not match its config.json. Download it again."
        ) from error
    # The libraries would initialise missing tensors at random.
    if missing := sorted(loading_info["missing_keys"]):
        raise UserError(
            f"{SETTING}: {path} lacks {len(missing)} of its tensors, such as {missing[0]}. "
            "Download it again."
        )
    return network.float()


def _verified_folder(source: ExternalInput, training: str) -> Path:
    """Return the pipeline's folder on this node, after checking it against the planned digest."""
    if pipeline_source(source.location, training).digest != source.digest:
        raise UserError(f"{SETTING}: '{source.location}' changed after this run was planned.")
    return _pipeline_folder(source.location)


def _weights_file(component: str, variant: str | None) -> str:
    suffix = f".{variant}.safetensors" if variant else ".safetensors"
    return f"{component}/{WEIGHT_STEMS[component]}{suffix}"


def _available_variant(folder: Path, component: str) -> str | None:
    """Return the first variant of a component's weights that exists, or else the preferred one."""
    for variant in VARIANTS:
        if (folder / _weights_file(component, variant)).is_file():
            return variant
    return VARIANTS[0]


def _tokenizer_files(folder: Path) -> list[str]:
    """Return the files of the first tokenizer layout that exists, or else of the preferred one."""
    for files in TOKENIZER_LAYOUTS:
        if all((folder / file).is_file() for file in files):
            return files
    return TOKENIZER_LAYOUTS[0]


def _required_files(folder: Path) -> list[str]:
    """Return the relative paths of all the files that we read, whether or not they exist."""
    files = {*CONFIG_FILES, *_tokenizer_files(folder)}
    files.update(f"tokenizer/{path.name}" for path in folder.glob("tokenizer/*.json"))
    for component in WEIGHT_STEMS:
        files.add(_weights_file(component, _available_variant(folder, component)))
    return sorted(files)


def _missing_files(folder: Path) -> list[str]:
    return [file for file in _required_files(folder) if not (folder / file).is_file()]


def _pipeline_folder(name: str) -> Path:
    """Return the local folder of a pipeline, or raise UserError if it lacks a file."""
    local = Path(name).expanduser()
    folder = local if local.exists() else _download(name)
    if missing := _missing_files(folder):
        raise UserError(
            f"{SETTING}: '{name}' has no {missing[0]}. Give a Stable Diffusion inpainting pipeline "
            "as diffusers' save_pretrained writes it, with weights in safetensors."
        )
    return folder


def _download(name: str) -> Path:
    """Download a pipeline, and return its folder. A complete cached copy needs no network."""
    import huggingface_hub as hub

    with suppress(OSError, ValueError):
        cached = hub.try_to_load_from_cache(name, SCHEDULER_FILE)
        if isinstance(cached, str):
            folder = Path(cached).parents[1]
            if not _missing_files(folder):
                return folder

    patterns = [*CONFIG_FILES, "tokenizer/*"]
    components = list(WEIGHT_STEMS)
    with explain_download_errors(name, "pipeline", SETTING):
        # Ask for a later variant only for the components that had none of the earlier ones.
        for variant in VARIANTS:
            files = {component: _weights_file(component, variant) for component in components}
            patterns += files.values()
            folder = Path(str(hub.snapshot_download(name, allow_patterns=patterns)))
            components = [
                component for component, file in files.items() if not (folder / file).is_file()
            ]
    return folder


def _read_json(path: Path) -> dict[str, Any]:
    with suppress(ValueError):
        content = json.loads(path.read_bytes())
        if isinstance(content, dict):
            return content
    raise UserError(f"{SETTING}: {path} is damaged. Download it again.")


def _check_supported(name: str, folder: Path) -> None:
    """Raise UserError unless the folder holds a Stable Diffusion 1 or 2 inpainting pipeline."""
    unet = _read_json(folder / "unet/config.json")
    vae = _read_json(folder / "vae/config.json")
    prediction_type = _read_json(folder / SCHEDULER_FILE).get("prediction_type", "epsilon")
    # An inpainting U-Net reads the noisy latents, the mask and the masked frame's latents.
    expected_channels = 2 * vae.get("latent_channels", 4) + 1
    in_channels = unet.get("in_channels")
    if in_channels != expected_channels:
        problem = f"its U-Net reads {in_channels} channels instead of {expected_channels}"
    elif unet.get("addition_embed_type"):
        problem = "its U-Net needs more than a prompt, as SDXL's does"
    elif prediction_type not in PREDICTION_TYPES:
        problem = f"its scheduler's prediction_type is '{prediction_type}'"
    else:
        return
    raise UserError(
        f"{SETTING}: '{name}' cannot be used, since {problem}. "
        "Give a Stable Diffusion 1 or 2 inpainting pipeline."
    )
