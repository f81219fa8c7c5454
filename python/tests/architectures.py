"""The architectures of transformers, built on `meta` with few layers."""

import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

CAUSAL = sorted(set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()))
OTHERS = [
    "BeitForMaskedImageModeling",
    "BertForMaskedLM",
    "CLIPModel",
    "ConvNextForImageClassification",
    "ASTForAudioClassification",
    "Dinov2ForImageClassification",
    "HubertForCTC",
    "MobileNetV2ForImageClassification",
    "NllbMoeForConditionalGeneration",
    "ResNetForImageClassification",
    "SamModel",
    "SegformerForSemanticSegmentation",
    "SiglipModel",
    "Speech2TextForConditionalGeneration",
    "SwinForImageClassification",
    "SwitchTransformersForConditionalGeneration",
    "T5ForConditionalGeneration",
    "ViTForImageClassification",
    "Wav2Vec2ConformerForCTC",
    "Wav2Vec2ForCTC",
    "WhisperForConditionalGeneration",
]
# Enough layers for a hybrid to have one of each kind.
MOST = dict.fromkeys(("num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers"), 8)
# For architectures whose default configuration does not describe a model.
ASSISTANT = {
    "text_config": {
        "num_hidden_layers": 6,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
    },
    "use_ordered_embeddings": True,
}
NEEDED = {
    "CohereCompassForCausalLM": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "DbrxForCausalLM": {
        "d_model": 64,
        "n_layers": 2,
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 96},
    },
    "Dots1ForCausalLM": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "Gemma4AssistantForCausalLM": ASSISTANT,
    "Gemma4UnifiedAssistantForCausalLM": ASSISTANT,
    "HunYuanDenseV1ForCausalLM": {"head_dim": 128},
    "HunYuanMoEV1ForCausalLM": {"head_dim": 128, "num_experts": 4},
    "Lfm2MoeForCausalLM": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "MinistralForCausalLM": {"head_dim": 128},
    "NemotronForCausalLM": {"num_key_value_heads": 8},
    "Qwen4ExpForCausalLM": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [2],
        "eos_token_id": 1,
    },
    "ReformerModelWithLMHead": {"is_decoder": True},
    "Wav2Vec2ConformerForCTC": {"vocab_size": 32},
}


def build(name):
    """With the default widths, or else with the default depth too."""
    kind = getattr(transformers, name)
    with warnings.catch_warnings(), torch.device("meta"):
        warnings.simplefilter("ignore")
        try:
            return kind(shallow(kind.config_class(**NEEDED.get(name, {}))))
        except Exception:
            return kind(kind.config_class(**NEEDED.get(name, {})))


def shallow(config):
    for key, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            shallow(value)
        elif key in MOST and isinstance(value, int):
            setattr(config, key, min(value, MOST[key]))
    return config
