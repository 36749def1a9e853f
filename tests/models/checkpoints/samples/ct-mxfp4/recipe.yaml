default_stage:
  default_modifiers:
    QuantizationModifier:
      config_groups:
        group_0:
          targets: [Linear]
          weights: {num_bits: 4, type: float, symmetric: true, group_size: 32, strategy: group,
            dynamic: false, scale_dtype: torch.uint8, observer: memoryless_minmax}
          input_activations: {num_bits: 4, type: float, symmetric: true, group_size: 32, strategy: group,
            dynamic: true, scale_dtype: torch.uint8}
          output_activations: null
          format: null
      targets: [Linear]
      ignore: [lm_head, 're:.*\.gate$']
      bypass_divisibility_checks: false
      requires_calibration_data: false
