default_stage:
  default_modifiers:
    QuantizationModifier:
      config_groups:
        group_0:
          targets: [Linear]
          weights: {num_bits: 8, type: int, symmetric: true, group_size: null, strategy: channel,
            dynamic: false, observer: memoryless_minmax}
          input_activations: {num_bits: 8, type: int, symmetric: true, group_size: null, strategy: token,
            dynamic: true}
          output_activations: null
          format: null
      targets: [Linear]
      ignore: [lm_head, 're:.*\.gate$']
      bypass_divisibility_checks: false
      requires_calibration_data: false
