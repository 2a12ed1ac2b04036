"""Small random configurations of Hugging Face's models. Each gives a model and its arguments."""

import torch
import transformers

BATCH, LENGTH, VOCABULARY = 2, 7, 50
TEXT = dict(
    vocab_size=VOCABULARY,
    hidden_size=16,
    intermediate_size=24,
    num_hidden_layers=2,
    num_attention_heads=2,
    max_position_embeddings=32,
)
IDS = dict(pad_token_id=1, bos_token_id=2, eos_token_id=3)
DECODER = TEXT | IDS | dict(num_key_value_heads=1, head_dim=8)
EXPERTS = dict(num_experts_per_tok=2, output_router_logits=True)
VISION = dict(
    hidden_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=16, patch_size=8
)
GPT = dict(vocab_size=VOCABULARY, n_embd=16, n_layer=2, n_head=2, n_positions=32) | IDS
T5 = dict(
    vocab_size=VOCABULARY, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2,
    decoder_start_token_id=0,
)  # fmt: skip
SEQ2SEQ = IDS | dict(
    vocab_size=VOCABULARY, d_model=16, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=24,
    decoder_ffn_dim=24, encoder_attention_heads=2, decoder_attention_heads=2,
    decoder_start_token_id=2,
)  # fmt: skip


def text(batch=BATCH, length=LENGTH):
    """With padding, and labels that are ignored."""
    ids = torch.randint(4, VOCABULARY, (batch, length))
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    return dict(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100))


def images(side=16):
    return dict(pixel_values=torch.randn(BATCH, 3, side, side), labels=torch.tensor([0, 1]))


def larger_images():
    return images(32)


def captioned():
    words = text()
    return dict(
        input_ids=words["input_ids"],
        attention_mask=words["attention_mask"],
        pixel_values=images()["pixel_values"],
        return_loss=True,
    )


def speech():
    return dict(input_features=torch.randn(BATCH, 6, 20), labels=text()["input_ids"])


def waves():
    return dict(input_values=torch.randn(BATCH, 200), labels=torch.tensor([0, 1]))


ARCHITECTURES = {
    "GPT2LMHeadModel": (GPT, text),
    "BertForMaskedLM": (TEXT, text),
    "DebertaV2ForMaskedLM": (
        TEXT | dict(relative_attention=True, position_buckets=4, pos_att_type=["p2c", "c2p"]),
        text,
    ),
    "LlamaForCausalLM": (DECODER, text),
    "T5ForConditionalGeneration": (T5, text),
    "ViTForImageClassification": (VISION | dict(intermediate_size=24), images),
    "ResNetForImageClassification": (
        dict(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1]),
        larger_images,
    ),
    "Qwen3MoeForCausalLM": (
        DECODER | EXPERTS | dict(num_experts=4, moe_intermediate_size=8, norm_topk_prob=True),
        text,
    ),
    "MixtralForCausalLM": (DECODER | EXPERTS | dict(num_local_experts=4), text),
    "RobertaForMaskedLM": (TEXT, text),
    "AlbertForMaskedLM": (TEXT | dict(embedding_size=8), text),
    "ElectraForMaskedLM": (TEXT | dict(embedding_size=8), text),
    "DistilBertForMaskedLM": (
        dict(vocab_size=VOCABULARY, dim=16, hidden_dim=24, n_layers=2, n_heads=2),
        text,
    ),
    "MPNetForMaskedLM": (TEXT, text),
    "ModernBertForMaskedLM": (
        TEXT | IDS | dict(local_attention=4, cls_token_id=2, sep_token_id=3),
        text,
    ),
    "MistralForCausalLM": (DECODER | dict(sliding_window=4), text),
    "Qwen2ForCausalLM": (DECODER, text),
    "Qwen3ForCausalLM": (DECODER, text),
    "Gemma2ForCausalLM": (DECODER | dict(sliding_window=4), text),
    "Phi3ForCausalLM": (DECODER, text),
    "GPTNeoXForCausalLM": (TEXT | IDS, text),
    "GPTJForCausalLM": (GPT | dict(rotary_dim=4), text),
    "OPTForCausalLM": (TEXT | dict(ffn_dim=24, word_embed_proj_dim=16), text),
    "BloomForCausalLM": (dict(vocab_size=VOCABULARY, hidden_size=16, n_layer=2, n_head=2), text),
    "FalconForCausalLM": (TEXT | IDS, text),
    "BartForConditionalGeneration": (SEQ2SEQ | dict(max_position_embeddings=32), text),
    "WhisperForConditionalGeneration": (
        SEQ2SEQ | dict(num_mel_bins=6, max_source_positions=10, max_target_positions=16),
        speech,
    ),
    "Wav2Vec2ForSequenceClassification": (
        TEXT
        | dict(conv_dim=[8, 8], conv_stride=[5, 2], conv_kernel=[10, 3], mask_time_prob=0.0)
        | dict(num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2, layerdrop=0.0),
        waves,
    ),
    "CLIPModel": (
        dict(text_config=TEXT | IDS, vision_config=VISION | dict(intermediate_size=24)),
        captioned,
    ),
    "Dinov2ForImageClassification": (VISION, larger_images),
    "SwinForImageClassification": (
        dict(image_size=32, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4),
        larger_images,
    ),
    "ConvNextV2ForImageClassification": (
        dict(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]),
        larger_images,
    ),
    "RegNetForImageClassification": (
        dict(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], groups_width=4),
        larger_images,
    ),
    "PoolFormerForImageClassification": (
        dict(num_encoder_blocks=2, hidden_sizes=[8, 16], depths=[1, 1]),
        larger_images,
    ),
}


def build(name, **changes):
    """In training mode, but with nothing dropped: the two libraries draw different numbers."""
    torch.manual_seed(0)
    settings, arguments = ARCHITECTURES[name]
    kind = getattr(transformers, name)
    config = kind.config_class(**settings | changes)
    for key, value in config.to_dict().items():
        if ("drop" in key) and isinstance(value, float):
            setattr(config, key, 0.0)
    return kind(config).train(), arguments()
