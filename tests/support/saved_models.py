"""Real architectures with random weights and small tokenizers, saved as a user's folder is."""

import os
import string

OFFLINE = os.environ.get("HF_HUB_OFFLINE") == "1"


def save_minilm(folder, architecture="Bert", layers=6):
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer

    letters = [*string.ascii_lowercase, *string.digits]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *letters]
    words += [f"##{each}" for each in letters]
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.BertTokenizer(vocabulary, model_max_length=256).save_pretrained(folder)
    torch.manual_seed(0)
    config = getattr(transformers, f"{architecture}Config")(
        vocab_size=len(words),
        hidden_size=384,
        num_hidden_layers=layers,
        num_attention_heads=12,
        intermediate_size=1536,
    )
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    SentenceTransformer(str(folder), device="cpu").save(str(folder), create_model_card=False)
    return str(folder)


def save_llama(folder):
    import torch
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    words = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = transformers.GPT2Tokenizer({word: index for index, word in enumerate(words)}, [])
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}>"
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
        bos_token_id=256,
        eos_token_id=256,
    )
    model = transformers.LlamaForCausalLM(config)
    with torch.no_grad():  # only ASCII, so that every token is a character
        model.lm_head.weight[94:] = 0
    model.save_pretrained(folder)
    return str(folder)
