"""A pretrained inpainting pipeline in diffusers' layout, from a folder or the Hugging Face hub."""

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
from surg.models.weights import downloading, pretrained_source
from surg.rebalance.backgrounds.diffusion.denoiser import PREDICTION_TYPES, Denoiser, noise_schedule
from surg.settings import ExternalInput

KEY = "inpaint.ldm.pretrained"
WEIGHT_STEMS = {
    "vae": "diffusion_pytorch_model",
    "unet": "diffusion_pytorch_model",
    "text_encoder": "model",
}
# Some pipelines offer full precision only as pickles, which we never load.
VARIANTS = (None, "fp16")
SCHEDULER_FILE = "scheduler/scheduler_config.json"
SCHEDULE_KEYS = (
    "num_train_timesteps",
    "beta_start",
    "beta_end",
    "beta_schedule",
    "trained_betas",
    "prediction_type",
    "rescale_betas_zero_snr",
)
VOCABULARIES = (("tokenizer.json",), ("vocab.json", "merges.txt"))
SMALL_FILES = [*(f"{part}/config.json" for part in WEIGHT_STEMS), SCHEDULER_FILE]
# The folders of a pipeline on which each of our two trainings depends.
PARTS = {"vae": ("vae",), "unet": ("unet", "text_encoder", "tokenizer", "scheduler")}


def pipeline_source(name: str, training: str) -> ExternalInput:
    """The digest of all that a training reads of the pipeline."""
    folder = _pipeline_folder(name)
    _check_kind(name, folder)
    files = [file for file in _files(folder) if file.split("/")[0] in PARTS[training]]
    digests = {file: pretrained_source(str(folder / file)).digest for file in files}
    return ExternalInput(digest=json_digest(digests), location=name)


def load_vae(source: ExternalInput) -> Any:
    require_extra("backgrounds", "A diffusion model", "diffusers")  # a worker's node may lack it
    from diffusers import AutoencoderKL

    return _load(AutoencoderKL, _planned_folder(source, "vae"), "vae", low_cpu_mem_usage=False)


def load_denoiser(source: ExternalInput, prompt: str) -> Denoiser:
    from diffusers import UNet2DConditionModel

    folder = _planned_folder(source, "unet")
    unet = _load(UNet2DConditionModel, folder, "unet", low_cpu_mem_usage=False)
    published = _read_json(folder / SCHEDULER_FILE)
    schedule = {key: published[key] for key in SCHEDULE_KEYS if key in published}
    return Denoiser(unet, noise_schedule(**schedule, clip_sample=False), _embed(folder, prompt))


@torch.no_grad()
def _embed(folder: Path, prompt: str) -> Tensor:
    from transformers import CLIPTextModel, CLIPTokenizer

    encoder = _load(CLIPTextModel, folder, "text_encoder", dtype=torch.float32)
    tokenizer = CLIPTokenizer.from_pretrained(folder / "tokenizer", local_files_only=True)
    length = min(tokenizer.model_max_length, encoder.config.max_position_embeddings)
    tokens = tokenizer(
        prompt, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
    )
    embedding: Tensor = encoder(tokens.input_ids).last_hidden_state
    return embedding


def _load(kind: Any, folder: Path, part: str, **options: Any) -> Any:
    variant = next(each for each in VARIANTS if (folder / _weights_file(part, each)).is_file())
    path = folder / _weights_file(part, variant)
    try:
        network, report = kind.from_pretrained(
            path.parent,
            variant=variant,
            use_safetensors=True,
            local_files_only=True,
            output_loading_info=True,
            **options,
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(
            f"{KEY}: {path} is damaged, or does not fit its config.json. Fetch it again."
        ) from error
    if missing := sorted(report["missing_keys"]):  # the libraries would start these at random
        raise UserError(
            f"{KEY}: {path} lacks {len(missing)} of its tensors, such as {missing[0]}. "
            "Fetch it again."
        )
    return network.float()


def _planned_folder(source: ExternalInput, training: str) -> Path:
    if pipeline_source(source.location, training).digest != source.digest:
        raise UserError(f"{KEY}: '{source.location}' changed after this run was planned.")
    return _pipeline_folder(source.location)


def _weights_file(part: str, variant: str | None) -> str:
    return f"{part}/" + ".".join(filter(None, [WEIGHT_STEMS[part], variant, "safetensors"]))


def _files(folder: Path) -> list[str]:
    """What we read. Of alternatives, the first that is there or, failing that, the first."""

    def choose(*alternatives: list[str]) -> list[str]:
        whole = (files for files in alternatives if all((folder / f).is_file() for f in files))
        return next(whole, alternatives[0])

    files = [*SMALL_FILES]
    for part in WEIGHT_STEMS:
        files += choose(*([_weights_file(part, variant)] for variant in VARIANTS))
    files += choose(*([f"tokenizer/{file}" for file in group] for group in VOCABULARIES))
    extras = (f"tokenizer/{path.name}" for path in folder.glob("tokenizer/*.json"))
    return sorted({*files, *extras})


def _missing(folder: Path) -> list[str]:
    return [file for file in _files(folder) if not (folder / file).is_file()]


def _pipeline_folder(name: str) -> Path:
    local = Path(name).expanduser()
    folder = local if local.exists() else _download(name)
    if missing := _missing(folder):
        raise UserError(
            f"{KEY}: '{name}' has no {missing[0]}. Give a Stable Diffusion inpainting pipeline "
            "as diffusers' save_pretrained writes it, with weights in safetensors."
        )
    return folder


def _download(name: str) -> Path:
    """Once downloaded, a pipeline needs no network."""
    import huggingface_hub as hub

    with suppress(OSError, ValueError):
        cached = hub.try_to_load_from_cache(name, SCHEDULER_FILE)
        if isinstance(cached, str) and not _missing(folder := Path(cached).parents[1]):
            return folder
    wanted, parts = [*SMALL_FILES, "tokenizer/*"], list(WEIGHT_STEMS)
    with downloading(name, "pipeline", KEY):
        for variant in VARIANTS:
            wanted += [_weights_file(part, variant) for part in parts]
            folder = Path(str(hub.snapshot_download(name, allow_patterns=wanted)))
            parts = [p for p in parts if not (folder / _weights_file(p, variant)).is_file()]
    return folder


def _read_json(path: Path) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    raise UserError(f"{KEY}: {path} is damaged. Fetch it again.")


def _check_kind(name: str, folder: Path) -> None:
    unet, vae = (_read_json(folder / part / "config.json") for part in ("unet", "vae"))
    prediction = _read_json(folder / SCHEDULER_FILE).get("prediction_type", "epsilon")
    # An inpainting U-Net reads the noisy latents, the mask and the masked frame's latents.
    needed = 2 * vae.get("latent_channels", 4) + 1
    if unet.get("in_channels") != needed:
        problem = f"its U-Net reads {unet.get('in_channels')} channels instead of {needed}"
    elif unet.get("addition_embed_type"):
        problem = "its U-Net needs more than a prompt, as SDXL's does"
    elif prediction not in PREDICTION_TYPES:
        problem = f"its scheduler's prediction_type is '{prediction}'"
    else:
        return
    raise UserError(
        f"{KEY}: '{name}' cannot be used, since {problem}. "
        "Give a Stable Diffusion 1 or 2 inpainting pipeline."
    )
