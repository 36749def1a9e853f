default_stage:
  default_modifiers:
    QuantizationModifier:
      config_groups:
        group_0:
          targets: ['re:.*self_attn.*_proj$']
          weights: {num_bits: 8, type: float, symmetric: true, group_size: null, strategy: channel,
            dynamic: false, observer: memoryless_minmax}
          input_activations: {num_bits: 8, type: float, symmetric: true, group_size: null,
            strategy: token, dynamic: true}
          output_activations: null
          format: null
        group_1:
          targets: ['re:.*(gate|up)_proj$']
          weights: {num_bits: 4, type: float, symmetric: true, group_size: 16, strategy: tensor_group,
            dynamic: false, scale_dtype: torch.float8_e4m3fn, observer: memoryless_minmax}
          input_activations: null
          output_activations: null
          format: null
        group_2:
          targets: [model.layers.0.mlp.down_proj]
          weights: {num_bits: 4, type: int, symmetric: true, group_size: 64, strategy: group,
            dynamic: false, observer: memoryless_minmax}
          input_activations: null
          output_activations: null
          format: null
      targets: [Linear]
      ignore: [lm_head, 're:.*o_proj$']
      bypass_divisibility_checks: false
      requires_calibration_data: false
