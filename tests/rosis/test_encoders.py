"""Tests of pretrained encoders, on transformers' and timm's classes, built small and saved."""

import shutil

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import BertConfig, BertForMaskedLM, BertTokenizer, CLIPConfig, CLIPModel

from surg.engine.stage import Node
from surg.errors import UserError
from surg.rosis.initialisation import initial_predictor
from surg.rosis.model.text import PromptError, tokenise
from surg.rosis.tokenizer import build_tokenizer
from tests.rosis.bars import recipe_with

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
SMALL |= {"num_hidden_layers": 3}
WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    "the",
    "hook",
    "grasp",
    "##er",
    "odd",
    "tool",
]
NAMES_ONLY = {"train.kinds": ["name"]}


@pytest.fixture
def bert(tmp_path):
    model = BertForMaskedLM(BertConfig(vocab_size=len(WORDS), **SMALL)).eval()
    model.save_pretrained(tmp_path / "bert")
    (tmp_path / "bert" / "vocab.txt").write_text("\n".join(WORDS) + "\n")
    return model, tmp_path / "bert"


@pytest.fixture
def stage(bars):
    """Return a function that plans the tiny recipe with some values, and gives its `Train`."""
    return lambda values: recipe_with(NAMES_ONLY | values).plan(bars, "float32")[1].stage


def initialise(train):
    return initial_predictor(train.blueprint, train.swin, train.text_encoder, train.vocabulary)


def test_bert_encodes_as_transformers_does(bert, stage):
    model, folder = bert
    predictor = initialise(stage({"model.bert": str(folder)}))
    texts = ["The Grásper", "hook"]
    theirs = BertTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    predictor.network.eval()
    ours = predictor.encode_text(texts)
    expected = model.bert(**theirs).last_hidden_state
    torch.testing.assert_close(
        ours["words"][ours["word_mask"]], expected[theirs.attention_mask > 0]
    )


def test_only_berts_first_layers_train(bert, run, stage):
    model, folder = bert
    result = run(NAMES_ONLY | {"model.bert": str(folder), "train.text_layers": 2})
    trained = load_file(result.entries["train"].path("network.safetensors"))
    changed = {
        ".".join(name.split(".")[:3])
        for name, weight in model.bert.state_dict().items()
        if not torch.equal(weight, trained[f"text_encoder.{name}"])
    }
    assert changed == {"encoder.layer.0", "encoder.layer.1"}


@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin"])
def test_clip_encodes_text_and_images_as_transformers_does(stage, tmp_path, weights):
    text = SMALL | {"vocab_size": len(WORDS), "bos_token_id": 2, "eos_token_id": 3}
    vision = SMALL | {"patch_size": 16, "image_size": 32}
    model = CLIPModel(CLIPConfig(text_config=text, vision_config=vision)).eval()
    model.save_pretrained(tmp_path / "clip")
    if weights.endswith(".bin"):
        (tmp_path / "clip" / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "clip" / weights)
    tokenizer = Tokenizer(
        models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[MASK]")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.enable_truncation(3)  # which must not apply
    tokenizer.save(str(tmp_path / "clip" / "tokenizer.json"))
    predictor = initialise(stage({"model.family": "tpsis", "model.clip": str(tmp_path / "clip")}))
    network = predictor.network.eval()
    sentence = model.text_model(torch.tensor([[2, 5, 6, 3]])).pooler_output
    padded = predictor.encode_text(["the hook", "the odd odd tool"])
    torch.testing.assert_close(padded["kernel"][:1], network.kernel(sentence))
    pixels = torch.randn(1, 3, 32, 64)
    expected = model.vision_model(pixels, interpolate_pos_encoding=True).last_hidden_state
    torch.testing.assert_close(network._patch_features(pixels)[-1], expected[:, 1:])


def test_clips_patches_must_tile_the_frame(stage, tmp_path):
    CLIPConfig(vision_config={"patch_size": 14}).save_pretrained(tmp_path / "clip")
    with pytest.raises(UserError, match=r"model\.clip: .*data\.size to be multiples of 14"):
        stage({"model.family": "tpsis", "model.clip": str(tmp_path / "clip")})


def test_swin_weights_load_with_another_window_but_never_partly(stage, tmp_path):
    shape = {"embed_dim": 8, "depths": (1, 1, 1, 1), "num_heads": (1, 2, 4, 8)}
    weights = timm.create_model("swin_tiny_patch4_window7_224", **shape).state_dict()
    save_file(weights, path := tmp_path / "swin.safetensors")
    loaded = initialise(stage({"model.weights": str(path)})).network.image_encoder.state_dict()
    assert all(torch.equal(weights[k], v) for k, v in loaded.items() if "position" not in k)
    with pytest.raises(UserError, match="is not for this Swin"):
        initialise(stage({"model.weights": str(path), "model.swin_width": 16}))
    with pytest.raises(UserError, match="of the encoder's weights"):
        initialise(stage({"model.weights": str(path), "model.swin_depths": [1, 1, 2, 1]}))


def key_of(stage):
    return Node("train", stage).key({})


def test_keys_depend_on_file_contents_and_not_paths(bert, stage, tmp_path):
    copy = shutil.copytree(bert[1], tmp_path / "copy")
    planned = stage({"model.bert": str(copy)})
    assert key_of(planned) == key_of(stage({"model.bert": str(bert[1])}))
    (copy / "vocab.txt").write_text("\n".join([*WORDS[:5], *reversed(WORDS[5:])]))
    assert key_of(planned) != key_of(stage({"model.bert": str(copy)}))
    with pytest.raises(UserError, match="changed after this run was planned"):
        initialise(planned)


def test_missing_weights_are_an_error(bert, stage):
    folder = bert[1]
    with pytest.raises(UserError, match=r"model\.clip: .* is a bert model, not a clip one"):
        stage({"model.family": "tpsis", "model.clip": str(folder)})
    weights = load_file(folder / "model.safetensors")
    save_file(
        {k: v for k, v in weights.items() if "layer.1" not in k}, folder / "model.safetensors"
    )
    with pytest.raises(UserError, match=r"lacks 16 of the encoder's weights"):
        initialise(stage({"model.bert": str(folder)}))
    (folder / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"model\.bert: .* has no model\.safetensors"):
        stage({"model.bert": str(folder)})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (" ?\u200b", "is empty"),
        ("hook " * 63, "has 65 tokens, and the limit is 64"),
        ("the 钩", "cannot read '钩'"),
        ("the \udcff", "not UTF-8"),
    ],
)
def test_an_unreadable_prompt_is_an_error(text, message):
    tokenizer = build_tokenizer(None, ["the hook"])
    assert len(tokenise(tokenizer, "hook " * 62)) == 64
    with pytest.raises(PromptError, match=message):
        tokenise(tokenizer, text)
