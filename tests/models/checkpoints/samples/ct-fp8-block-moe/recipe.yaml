default_stage:
  default_modifiers:
    QuantizationModifier:
      config_groups:
        group_0:
          targets: [Linear]
          weights:
            num_bits: 8
            type: float
            symmetric: true
            group_size: null
            strategy: block
            block_structure: [128, 128]
            dynamic: false
            observer: memoryless_minmax
          input_activations: {num_bits: 8, type: float, symmetric: true, group_size: 128,
            strategy: group, dynamic: true}
          output_activations: null
          format: null
      targets: [Linear]
      ignore: [lm_head, 're:.*\.gate$']
      bypass_divisibility_checks: false
      requires_calibration_data: false
