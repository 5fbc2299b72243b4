"""What needs no network: the manual's sentences as texts, and MiniLM with random weights."""

import base64
import random
import re
import string
from pathlib import Path

import numpy as np
import orjson

PATH = "/v1/embeddings"
LONGEST = 256


def sentences():
    """No two have the same words, so that each has its own vector."""
    pages = sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
    prose = re.sub(r"```.*?```", "", "\n\n".join(page.read_text() for page in pages), flags=re.S)
    words = re.findall(r"[A-Za-z0-9']+[,.]?", re.sub(r"^[|#].*|\]\(.*?\)", "", prose, flags=re.M))
    found = {frozenset(each.lower().split()): f"{each}." for each in " ".join(words).split(". ")}
    return [sentence for distinct, sentence in found.items() if len(distinct) >= 6]


def texts(count):
    """From one sentence to a long paragraph. Each starts with a sentence of its own."""
    every, choose = sentences(), random.Random(0)
    return [
        " ".join([first, *choose.sample(every, choose.choice([0, 0, 0, 1, 2, 4, 8]))])
        for first in choose.sample(every, count)
    ]


def save_model(folder):
    """With a WordPiece vocabulary that has the manual's words, as a trained one has most words."""
    import torch
    import transformers

    letters = [*string.ascii_lowercase, *string.digits]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *letters]
    tokens += [f"##{each}" for each in letters] + re.findall(r"\w+", " ".join(sentences()).lower())
    vocabulary = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    transformers.BertTokenizer(vocabulary, model_max_length=LONGEST).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    model = transformers.BertModel(config)
    (model.half() if torch.cuda.is_available() else model).save_pretrained(folder)


def load_encoder(folder):
    """sentence-transformers' own `encode`, in the precision that the model was saved in."""
    import torch
    from sentence_transformers import SentenceTransformer

    # cuDNN's attention makes a plan for each new shape, and real texts have many.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model = SentenceTransformer(folder)

    def encode(texts):
        return model.encode(texts, batch_size=128, convert_to_tensor=True).float().cpu().numpy()

    return encode


def request(folder, texts):
    """As OpenAI's client sends it."""
    return orjson.dumps({"model": folder, "input": texts, "encoding_format": "base64"})


class Expected:
    """Equals each body that holds the right vectors."""

    def __init__(self, answers):
        self._answers = answers

    def __eq__(self, body):
        return all(
            answer.matches(np.frombuffer(base64.b64decode(item["embedding"]), "f4"))
            for answer, item in zip(self._answers, orjson.loads(body)["data"], strict=True)
        )
