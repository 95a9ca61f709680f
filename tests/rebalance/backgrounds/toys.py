"""A tiny dataset of red tissue and green instruments, and a tiny Stable Diffusion pipeline."""

import io
import json
import string

import numpy as np
import torch
from PIL import Image
from safetensors.numpy import load_file

from surg.continual.protocol import Step
from surg.data.store.catalog import LabelledFrame, write_dataset
from surg.pipeline.loading import build_recipe
from surg.pipeline.runner import Runner
from surg.pipeline.workspace import Workspace
from surg.recipes.decode import decode_node
from surg.recipes.surgcss.inpaint import BACKGROUNDS_FILE, inpaint_plan

CLASSES = ["background", "grasper", "hook"]
BASE_STEP = Step(old=(), new=(1,))
SIZE = (34, 45)  # not a multiple of any network's stride
SPLITS = ["train"] * 12 + ["val"] * 3 + ["test"] * 2
BASE_FRAME_COUNT = 10  # the other training frames show only the hook
GREEN = (0, 255, 0)
QUICK_SETTINGS = {
    "inpaint.count": 3,
    "inpaint.ldm.channels": 8,
    "inpaint.ldm.steps": 2,
    "inpaint.ldm.vae.crop": 16,
    "inpaint.ddpm.channels": 4,
    "inpaint.ddpm.steps": 2,
    **{
        f"inpaint.{section}.{key}": 2
        for section in ("ldm.vae", "ldm.unet", "ddpm.unet")
        for key in ("min_updates", "batch_size")
    },
}


def toy_frames():
    """Return images and masks. The grasper is green; the later step's hook looks like tissue."""
    rng = np.random.default_rng(0)
    images = (rng.integers(0, 30, (len(SPLITS), *SIZE, 3)) + np.array([170, 50, 50])).astype("u1")
    masks = np.zeros((len(SPLITS), *SIZE), np.uint8)
    for number, mask in enumerate(masks):
        if number < BASE_FRAME_COUNT or SPLITS[number] != "train":
            mask[4 + number : 12 + number, :14] = 1
        mask[26:32, 30:40] = 2
    images[masks == 1] = GREEN
    return images, masks


def store(name, images, masks, classes=CLASSES, sources=None):
    """Store the frames as a dataset, with one video per frame."""

    def png(pixels):
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "png")
        return buffer.getvalue()

    sources = sources or ["toy"] * len(SPLITS)
    frames = [
        LabelledFrame(
            name=f"{row}",
            video=f"v{row}",
            source=sources[row],
            split=split,
            image=png(images[row]),
            mask=png(masks[row]),
        )
        for row, split in enumerate(SPLITS)
    ]
    return write_dataset(name, classes, frames)


def plan_for(dataset, values, precision="float32"):
    """Return a plan that decodes the dataset and makes backgrounds, with the given settings."""
    recipe = build_recipe("surgcss", {"data.size": SIZE} | QUICK_SETTINGS | values)
    stages = inpaint_plan(BASE_STEP, recipe.inpaint, recipe.seed, precision)
    return [decode_node(dataset, recipe.data), *stages]


def run(plan):
    return Runner(workspace=Workspace(torch.device("cpu"))).run(plan)


def backgrounds_of(result):
    return load_file(result.entries["inpaint"].path(BACKGROUNDS_FILE))["pixels"]


def save_tiny_pipeline(folder):
    """Build a tiny Stable Diffusion inpainting pipeline, save it in `folder`, and return it."""
    import diffusers
    import transformers

    torch.manual_seed(0)
    letters = [letter + end for end in ("", "</w>") for letter in string.ascii_lowercase]
    vocabulary = {
        token: n for n, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])
    }
    text = transformers.CLIPTextConfig(
        vocab_size=len(vocabulary),
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=12,
        bos_token_id=52,
        eos_token_id=53,
        pad_token_id=53,
    )
    pipeline = diffusers.StableDiffusionInpaintPipeline(
        vae=diffusers.AutoencoderKL(
            block_out_channels=(4, 4, 8),
            down_block_types=("DownEncoderBlock2D",) * 3,
            up_block_types=("UpDecoderBlock2D",) * 3,
            norm_num_groups=2,
        ),
        unet=diffusers.UNet2DConditionModel(
            sample_size=8,
            in_channels=9,
            block_out_channels=(8, 8),
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            layers_per_block=1,
            cross_attention_dim=8,
            attention_head_dim=2,
            norm_num_groups=2,
        ),
        text_encoder=transformers.CLIPTextModel(text),
        tokenizer=transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=12),
        scheduler=diffusers.PNDMScheduler(
            beta_start=0.00085,
            beta_end=0.012,
            beta_schedule="scaled_linear",
            skip_prk_steps=True,
            steps_offset=1,
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.save_pretrained(folder)
    # Stable Diffusion's own tokenizer has the older layout.
    (folder / "tokenizer/tokenizer.json").unlink()
    (folder / "tokenizer/vocab.json").write_text(json.dumps(vocabulary))
    (folder / "tokenizer/merges.txt").write_text("#version: 0.2\n")
    return pipeline
