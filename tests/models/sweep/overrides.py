"""Config fields that the general rules get wrong, or whose defaults make no working model."""


def overrides(kind, width):
    head = width // 4
    hybrid = ["linear_attention", "full_attention"]
    rope = {"rope_type": "default", "rope_theta": 1e4}

    def mrope(pairs):
        sections = [pairs // 3, pairs // 3, pairs - 2 * (pairs // 3)]
        return {"rope_parameters": rope | {"mrope_section": sections}}

    table = {
        "autoformer informer time_series_transformer": {
            "prediction_length": 8,
            "context_length": 57,
        },
        "bamba granitemoehybrid falcon_h1": {"mamba_d_head": 2 * head, "mamba_n_heads": 4},
        "bamba": {"attn_layer_indices": [1]},
        "granitemoehybrid": {"layer_types": hybrid},
        "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
        "falcon_h1": {"mamba_d_ssm": 2 * width},
        "mamba2": {"num_heads": 8, "head_dim": head},
        "mamba2 nemotron_h": {"n_groups": 2},
        "chameleon emu3": {"vocabulary_map": {"<image>": 300, "IMGIMGAZ": 301}},
        "chameleon_vqgan emu3_vqgan janus_vqgan": {"base_channels": 32},
        "wavtokenizer mimi": {"codebook_dim": width},
        "mimi": {"upsample_groups": width, "vector_quantization_hidden_dimension": width},
        "blt": {"encoder_hash_byte_group_vocab": 320},
        "dots1": {"n_shared_experts": 1},
        "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 4}},
        "esm": {"vocab_size": 320, "pad_token_id": 1, "mask_token_id": 2},
        "efficientnet align_vision_model": {"depth_coefficient": 0.3},
        "dac": {"encoder_hidden_size": 8},
        "hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl_text ministral": {"head_dim": head},
        "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
        "step3p5": {"sliding_window": 8},
        "muse_spark_audio": {"num_hidden_layers": 4},
        "qwen4_exp_text": {
            "indexer_n_heads": 2,
            "indexer_kv_heads": 1,
            "indexer_head_dim": head,
            "indexer_budget": 16,
            "indexer_compress_ratio": 2,
        },
        "zaya": {"num_experts_per_tok": 1},
        "vitpose_backbone": {"num_experts": 1},
        "dots3_note_audio_encoder": {"adapter_input_size": width, "adapter_output_size": width},
        "diffusion_gemma_text": {"moe_intermediate_size": width},
        "dots3_note_vision_encoder": {"adapter_in_dim": width, "adapter_out_dim": width},
        "glm4v_text glm_image_text glm_ocr_text ernie4_5_vl_moe_text": mrope(head // 2),
        "qwen2_vl_text qwen2_5_vl_text paddleocr_vl_text qwen2_5_omni_text": mrope(head // 2),
        "glm4v_moe_text hy_v4_vl_text": mrope(head // 4),
        "blip-2 instructblip instructblipvideo": {"image_token_index": 300},
        "sam_prompt_encoder sam_hq_prompt_encoder": {"image_embedding_size": 8},
        "sam_vision_model sam_hq_vision_model": {"num_pos_feats": width // 2},
        "aria": {"projector_patch_to_query_dict": {16: 8, 49: 8}},
        "idefics3 smolvlm granite_docling": {"scale_factor": 1},
        "llama4_vision_model": {"intermediate_size": 4 * width},
        "emu3_vqgan": {"hidden_size": 128},
        "kolibri1_1": {"kv_source_layers": None, "index_num_heads": 1},
        "cohere_compass_text": {
            "rope_parameters": {"full_attention": mrope(head // 2)["rope_parameters"]}
        },
        "kosmos-2 kosmos-2.5": {"latent_query_num": 8},
        "nemotron": {"num_key_value_heads": 4},
        "mimo_v2_flash": {"num_key_value_heads": 2},
        "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": width},
        "perceiver": {"d_latents": width, "num_latents": 16, "num_self_attends_per_block": 2},
        "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": width},
        "pix2struct_text_model": {"initializer_range": 0.02},
        "moshi_depth": {"num_codebooks": 16},
        "gemma3": {"mm_tokens_per_image": 16},
    }
    return {k: v for kinds, row in table.items() if kind in kinds.split() for k, v in row.items()}
