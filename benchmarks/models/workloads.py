"""The functions that are served, and requests with known answers. The weights are random."""

import numpy as np
import torch
import transformers

from benchmarks.models.answers import Requests
from examples.models import packed_bert

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.float16 if DEVICE == "cuda" else torch.float32
MAX_BATCH = 64
TOKENS = 32
VOCABULARY = 30522


def _minilm_model():
    """Every call and every process gets the same weights."""
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=384,
        num_hidden_layers=6,
        num_attention_heads=12,
        intermediate_size=1536,
    )
    return transformers.BertModel(config, add_pooling_layer=False).to(DEVICE, DTYPE).eval()


def minilm(wrap=lambda model: model):
    """all-MiniLM-L6-v2, with its pooling."""
    model = wrap(_minilm_model())

    @torch.inference_mode()
    def embed(ids, mask):
        hidden = model(input_ids=ids, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((hidden * mask[..., None]).sum(1, dtype=torch.float32))

    return embed


def packed_minilm():
    """The same, for texts that lie end to end."""
    model = _minilm_model()
    model.set_attn_implementation(packed_bert.ATTENTION)

    @torch.inference_mode()
    def embed(ids, packing):
        hidden = packed_bert.hidden_states(model, ids, packing)
        return torch.nn.functional.normalize(packed_bert.mean_of_each_row(hidden, packing))

    return embed


def resnet50():
    torch.manual_seed(0)
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    model = model.to(DEVICE, DTYPE, memory_format=torch.channels_last).eval()

    @torch.inference_mode()
    def classify(pixels):
        return model(pixels.contiguous(memory_format=torch.channels_last)).logits

    return classify


def cepstrum(signal):
    """Twenty CuPy operations, of which two are FFTs."""
    import cupy

    centred = signal - signal.mean()
    scaled = centred / cupy.sqrt((centred * centred).mean() + 1e-6)
    spectrum = cupy.fft.rfft(cupy.tanh(scaled * 0.5))
    power = cupy.square(cupy.abs(spectrum))
    level = cupy.log1p(power / power.max() * 1e3)
    return cupy.clip(cupy.fft.rfft(level - level.mean()).real, -100, 100)


def plain_call(fn, rows):
    """One call of a PyTorch function for a list of requests, padded to the same length."""
    arguments = [torch.from_numpy(_stack(column)).to(DEVICE) for column in zip(*rows, strict=True)]
    return fn(*arguments).cpu().numpy()


def _stack(arrays):
    if len({each.shape for each in arrays}) == 1:
        return np.concatenate(arrays)
    # PyTorch makes new plans for every shape, so keep the shapes few.
    length = -(-max(each.shape[1] for each in arrays) // 32) * 32
    stacked = np.zeros((len(arrays), length), arrays[0].dtype)
    for row, each in zip(stacked, arrays, strict=True):
        row[: each.shape[1]] = each
    return stacked


def _with_answers(fn, rows):
    batches = [rows[start : start + MAX_BATCH] for start in range(0, len(rows), MAX_BATCH)]
    return Requests(rows, np.concatenate([plain_call(fn, batch) for batch in batches]))


def texts(embed, shortest=TOKENS, longest=TOKENS, count=1024, *, log_uniform=False):
    random = np.random.default_rng(0)
    lengths = random.integers(shortest, longest, count, endpoint=True)
    if log_uniform:
        lengths = np.rint(shortest * (longest / shortest) ** random.random(count)).astype(int)
    ids = [random.integers(1, VOCABULARY, (1, length)) for length in lengths]
    return _with_answers(embed, [(each, np.ones_like(each)) for each in ids])


def pictures(classify, count=320):
    """Random weights give all noise the same answer, so each picture has its own tint too."""
    generator = torch.Generator(DEVICE).manual_seed(0)
    noise, tint = (
        torch.randn(count, 3, side, side, generator=generator, device=DEVICE) for side in (224, 2)
    )
    pixels = noise * 0.1 + torch.nn.functional.interpolate(tint, 224)
    return _with_answers(classify, [(each[None],) for each in pixels.to("cpu", DTYPE).numpy()])


def signals(count=64):
    import cupy

    rows = np.random.default_rng(0).standard_normal((count, 4096), np.float32)
    answers = [cepstrum(cupy.asarray(each)).get() for each in rows]
    return Requests([(each,) for each in rows], np.stack(answers))
