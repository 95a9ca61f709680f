"""Small networks of each family. Those of transformers are saved to a folder, as a user's are."""

import json

import torch
import transformers

TIMM = {"timm ResNet": "test_resnet", "timm ConvNeXt": "test_convnext", "timm ViT": "test_vit"}
MEAN = [0.2, 0.4, 0.6]
STD = [0.1, 0.3, 0.5]

BLOCKS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT = BLOCKS | {"intermediate_size": 32, "image_size": 32, "patch_size": 8}
TEXT = BLOCKS | {"intermediate_size": 32, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}
STAGES = {"depths": [1, 1, 1, 1], "hidden_sizes": [8, 16, 24, 32]}
SWIN = {"embed_dim": 8, "depths": [2, 1, 1], "num_heads": [1, 1, 1], "window_size": 4}
# Each is the class of the published checkpoints, which mostly have a classifier or a text tower.
TRANSFORMERS = {
    "transformers DINOv2": ("Dinov2Model", BLOCKS | {"image_size": 28, "patch_size": 14}),
    "transformers ViT": ("ViTForImageClassification", VIT),
    "transformers MAE": ("ViTMAEModel", VIT),
    "transformers Swin": ("SwinForImageClassification", SWIN | {"image_size": 64}),
    "transformers ConvNeXt": ("ConvNextForImageClassification", STAGES),
    "transformers ResNet": ("ResNetForImageClassification", STAGES | {"embedding_size": 8}),
    "transformers CLIP": ("CLIPModel", {"vision_config": VIT, "text_config": TEXT}),
    "transformers SigLIP": ("SiglipModel", {"vision_config": VIT, "text_config": TEXT}),
    "transformers BERT": ("BertModel", TEXT),
}


def save_transformers_model(folder, family, **changes):
    """Save a model with random weights and an image processor's settings, and return the model."""
    class_name, config = TRANSFORMERS[family]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**config | changes)).eval()
    model.save_pretrained(folder)
    processor = {"image_mean": MEAN, "image_std": STD}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return model


def random_frames(size, count=2):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (count, *size, 3), dtype=torch.uint8, generator=generator)
