"""Hugging Face models in miniature, with random weights, and data for them."""

import json
from pathlib import Path

import numpy as np

WORDS = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
    *("a", "the", "film", "very", "good", "bad", ",", ";", "fine", "dull", "long"),
]
SPECIAL = {"cls": ["[CLS]", 2], "sep": ["[SEP]", 3]}
TOKENIZER = json.dumps(
    {
        "version": "1.0",
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", **SPECIAL},
        "model": {
            "type": "WordLevel",
            "vocab": {word: i for i, word in enumerate(WORDS)},
            "unk_token": "[UNK]",
        },
    }
)
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def sentences(count, seed=0):
    random = np.random.default_rng(seed)
    return [
        " ".join(random.choice(WORDS[5:], random.integers(3, 12))).title() for _ in range(count)
    ]


def sound(seconds, rate, seed=0):
    random, times = np.random.default_rng(seed), np.arange(int(seconds * rate)) / rate
    return sum(0.1 * np.sin(2 * np.pi * x * times) for x in random.uniform(100, 2000, 4))


def saved(kind, folder):
    """The model and its processor, in that folder."""
    import torch
    import transformers

    torch.manual_seed(0)
    Path(folder).mkdir(parents=True)
    for part in _KINDS[kind](transformers, Path(folder)):
        part.save_pretrained(folder)
    return Path(folder)


def _bert(library, folder, labels=("NEGATIVE", "POSITIVE")):
    config = library.BertConfig(
        vocab_size=len(WORDS),
        intermediate_size=32,
        max_position_embeddings=40,
        initializer_range=0.2,
        id2label=dict(enumerate(labels)),
        **SMALL,
    )
    tokenizer = library.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)})
    return library.BertForSequenceClassification(config), tokenizer


def _resnet(library, folder):
    sizes = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1], "layer_type": "basic"}
    config = library.ResNetConfig(id2label={0: "cat, tabby", 1: "ant", 2: "dog"}, **sizes)
    (folder / "preprocessor_config.json").write_text(
        json.dumps(
            {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 24}}
        )
    )
    return (library.ResNetForImageClassification(config),)


def _wav2vec2(library, folder):
    letters = {x: i for i, x in enumerate(["<pad>", "<s>", "</s>", "<unk>", "|", *"ABC"])}
    (folder / "vocab.json").write_text(json.dumps(letters))
    config = library.Wav2Vec2Config(
        vocab_size=len(letters),
        intermediate_size=32,
        conv_dim=(8, 8),
        conv_stride=(20, 20),
        conv_kernel=(20, 20),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        **SMALL,
    )
    tokenizer = library.Wav2Vec2CTCTokenizer(folder / "vocab.json")
    return library.Wav2Vec2ForCTC(config), library.Wav2Vec2FeatureExtractor(), tokenizer


def _whisper(library, folder):
    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = library.WhisperConfig(
        **{f"{side}_{key}": x for side in ("encoder", "decoder") for key, x in halves.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
        decoder_start_token_id=0,
        vocab_size=8,
        d_model=16,
        max_source_positions=100,
    )
    return library.WhisperModel(config), library.WhisperFeatureExtractor(chunk_length=2)


def _llama(library, folder):
    sizes = SMALL | {"hidden_size": 64, "intermediate_size": 96, "num_key_value_heads": 1}
    config = library.LlamaConfig(
        vocab_size=len(WORDS), initializer_range=0.1, tie_word_embeddings=True, **sizes
    )
    (folder / "tokenizer.json").write_text(TOKENIZER)
    tokenizer = library.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    return library.LlamaForCausalLM(config), tokenizer


_KINDS = {
    "llama": _llama,
    "bert": _bert,
    "cross-encoder": lambda *given: _bert(*given, labels=("LABEL_0",)),
    "resnet": _resnet,
    "wav2vec2": _wav2vec2,
    "whisper": _whisper,
}
