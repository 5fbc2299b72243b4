"""The architectures, made small, with the requests that each takes. Nothing is downloaded."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from aiogpu import Axis

WORDS, SIDE, WIDTH = 200, 64, 64
MAX_BATCH = 4

# A configuration takes those of these that it has.
SMALL = (
    (WIDTH, "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim pooler_hidden_size"),
    (WIDTH, "projection_dim projection_size encoder_hidden_size"),
    (128, "intermediate_size d_ff hidden_dim ffn_dim ffn_hidden_size encoder_ffn_dim"),
    (128, "decoder_ffn_dim"),
    (2, "num_hidden_layers num_layers num_decoder_layers n_layer n_layers encoder_layers"),
    (2, "decoder_layers num_key_value_heads"),
    (4, "num_attention_heads num_heads n_head n_heads encoder_attention_heads"),
    (4, "decoder_attention_heads"),
    (16, "head_dim d_kv patch_size"),
    (WORDS, "vocab_size decoder_vocab_size"),
    (SIDE, "image_size"),
    (0, "pad_token_id"),
    (1, "bos_token_id cls_token_id decoder_start_token_id"),
    (3, "eos_token_id sep_token_id"),
)


@dataclass(frozen=True)
class Architecture:
    library: str
    kind: str
    build: Callable
    request: Callable
    """Takes a random generator and a number of rows, and gives keyword arguments."""
    options: dict = field(default_factory=dict)


def words(random, rows, prefix=""):
    ids = random.integers(5, WORDS - 1, (rows, random.integers(5, 33)))
    return {f"{prefix}input_ids": ids, f"{prefix}attention_mask": np.ones_like(ids)}


def prompt(random, rows):
    return words(random, rows) | {"use_cache": False}


def translation(random, rows):
    return prompt(random, rows) | words(random, rows, "decoder_")


def picture(random, rows, name="pixel_values", shape=(3, SIDE, SIDE)):
    return {name: random.standard_normal((rows, *shape), "f4")}


def sound(random, rows):
    samples = random.standard_normal((rows, random.integers(900, 3201)), "f4")
    return {"input_values": samples, "attention_mask": np.ones(samples.shape, "i8")}


def speech(random, rows):
    features = picture(random, rows, "input_features", (80, 100))
    return features | words(random, rows, "decoder_") | {"use_cache": False}


def caption(random, rows):
    return words(random, rows) | picture(random, rows)


def question(random, rows):
    """The first tokens stand for the picture's patches."""
    asked = caption(random, rows)
    asked["input_ids"][:, :4] = WORDS - 1
    return asked | {"use_cache": False}


def regions(random, rows):
    boxes = picture(random, rows, "visual_pos", (6, 4))
    return words(random, rows) | picture(random, rows, "visual_feats", (6, 32)) | boxes


def tokens(prefix=""):
    axis = {1: Axis(16, 32)}
    return {f"{prefix}input_ids": axis, f"{prefix}attention_mask": axis}


def small_options(config, changes):
    present = config.to_dict()
    options = {
        name: value
        for value, names in SMALL
        for name in names.split()
        if type(present.get(name)) is int
    }
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None and "backbone" not in name:
            inner_options = small_options(inner, changes.get(name, {}))
            options[name] = inner_options | {"model_type": inner.model_type}
    return changes | options | {k: v for k, v in changes.items() if k not in config.sub_configs}


def from_transformers(name, changes):
    import transformers

    model = getattr(transformers, name)
    return model(model.config_class(**small_options(model.config_class(), changes)))


def from_timm(name, changes):
    import timm

    return timm.create_model(name, **changes)


def from_torchvision(name, changes):
    import torchvision

    return torchvision.models.get_model(name, **changes)


ARCHITECTURES = {}
_BUILDERS = {"transformers": from_transformers, "timm": from_timm, "torchvision": from_torchvision}


def add(library, kind, request, options, plain, **changed):
    """`plain` names the models whose configurations need no changes of their own."""
    for name, changes in ({name: {} for name in plain.split()} | changed).items():
        build = functools.partial(_BUILDERS[library], name, changes)
        ARCHITECTURES[f"{library}/{name}"] = Architecture(
            library, kind, build, request, {"max_batch": MAX_BATCH} | options
        )


LENGTHS = {"lengths": (16, 32)}
STAGES = {"depths": [1, 1, 1, 1], "hidden_sizes": [16, 32, 48, 64]}
WAVES = {
    "conv_dim": [32] * 7,
    "feat_extract_norm": "layer",
    "do_stable_layer_norm": True,
    "num_conv_pos_embeddings": 16,
}
FOUR_PATCHES = {"vision_config": {"patch_size": 32}, "image_token_index": WORDS - 1}
SAMPLES = {1: Axis(1600, 3200)}

add(
    "transformers", "text encoder", words, LENGTHS,
    """BertModel RobertaModel XLMRobertaModel DistilBertModel AlbertModel ElectraModel MPNetModel
    DebertaModel DebertaV2Model ModernBertModel T5EncoderModel RoFormerModel ErnieModel
    CLIPTextModel BertForSequenceClassification""",
)  # fmt: skip
add(
    "transformers", "decoder", prompt, LENGTHS,
    """GPT2LMHeadModel LlamaForCausalLM MistralForCausalLM Qwen2ForCausalLM Qwen3ForCausalLM
    Gemma2ForCausalLM Gemma3ForCausalLM Phi3ForCausalLM GPTNeoXForCausalLM OPTForCausalLM
    BloomForCausalLM FalconForCausalLM Olmo2ForCausalLM MixtralForCausalLM""",
    GPTJForCausalLM={"rotary_dim": 8},
)  # fmt: skip
add(
    "transformers", "encoder and decoder", translation, {"axes": tokens() | tokens("decoder_")},
    "T5ForConditionalGeneration BartForConditionalGeneration MarianModel",
)  # fmt: skip
add(
    "transformers", "vision", picture, {}, "ViTModel DeiTModel Dinov2Model BeitModel",
    SwinModel={"patch_size": 4, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4],
               "window_size": 4},
    ConvNextModel=STAGES | {"patch_size": 4},
    ResNetModel=STAGES,
    SegformerForSemanticSegmentation={},
    YolosForObjectDetection={"image_size": [SIDE, SIDE]},
)  # fmt: skip
add(
    "transformers", "audio", sound,
    {"axes": {"input_values": SAMPLES, "attention_mask": SAMPLES}}, "",
    Wav2Vec2ForCTC=WAVES, HubertModel=WAVES, WavLMModel=WAVES,
)  # fmt: skip
add(
    "transformers", "audio", speech, {"axes": tokens("decoder_")}, "",
    WhisperForConditionalGeneration={"max_source_positions": 50},
)  # fmt: skip
add(
    "transformers", "audio", functools.partial(picture, name="input_values", shape=(64, 128)), {},
    "", ASTModel={"max_length": 64},
)  # fmt: skip
# These score every text against every picture, so calls cannot share a batch.
add(
    "transformers", "multimodal", caption, {"max_batch": None}, "CLIPModel SiglipModel",
)  # fmt: skip
add(
    "transformers", "multimodal", caption, {"axes": tokens()}, "BlipForImageTextRetrieval",
)  # fmt: skip
# It returns the features of all pictures along one axis, which cannot be split between callers.
add(
    "transformers", "multimodal", question, {"max_batch": None, "axes": tokens()}, "",
    LlavaForConditionalGeneration=FOUR_PATCHES,
)  # fmt: skip
add(
    "transformers", "multimodal", regions, {"axes": tokens()}, "",
    LxmertModel={"l_layers": 1, "x_layers": 1, "r_layers": 1, "visual_feat_dim": 32},
)  # fmt: skip
add(
    "timm", "vision", functools.partial(picture, name="x"), {},
    "resnet18 efficientnet_b0 convnext_atto mobilenetv3_small_050 regnety_002 mobilevit_xxs",
    vit_tiny_patch16_224={"img_size": SIDE, "depth": 2},
    swin_tiny_patch4_window7_224={"img_size": SIDE, "depths": (2, 2, 2, 2), "embed_dim": 24},
    eva02_tiny_patch14_224={"img_size": SIDE, "depth": 2, "patch_size": 16},
)  # fmt: skip
add(
    "torchvision", "vision", functools.partial(picture, name="x"), {},
    "resnet18 mobilenet_v3_small shufflenet_v2_x0_5 squeezenet1_1 efficientnet_b0 swin_t",
)  # fmt: skip
