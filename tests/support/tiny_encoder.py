"""A tiny, randomly initialized BERT, made with no network."""

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] [ ] . sep the a cat dog sat on mat bank river ##s ##ide"


def save_tiny_encoder(directory, head="BertForPreTraining"):
    import torch
    import transformers

    vocabulary = {word: i for i, word in enumerate(WORDS.split())}
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), max_position_embeddings=40, initializer_range=0.3, **shape
    )
    torch.manual_seed(0)
    getattr(transformers, head)(config).save_pretrained(directory)
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(directory)
    return directory
