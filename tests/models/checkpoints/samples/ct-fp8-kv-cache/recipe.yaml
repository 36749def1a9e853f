default_stage:
  default_modifiers:
    QuantizationModifier:
      config_groups:
        group_0:
          targets: [Linear]
          weights: {num_bits: 8, type: float, symmetric: true, group_size: null, strategy: tensor,
            dynamic: false, observer: memoryless_minmax}
          input_activations: {num_bits: 8, type: float, symmetric: true, group_size: null,
            strategy: tensor, dynamic: false, observer: static_minmax}
          output_activations: null
          format: null
      targets: [Linear]
      ignore: [lm_head, 're:.*\.gate$']
      kv_cache_scheme: {num_bits: 8, type: float, symmetric: true, group_size: null, strategy: tensor,
        dynamic: false, observer: static_minmax}
      bypass_divisibility_checks: false
      requires_calibration_data: true
