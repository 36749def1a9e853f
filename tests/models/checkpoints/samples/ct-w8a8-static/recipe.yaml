default_stage:
  default_modifiers:
    QuantizationModifier:
      config_groups:
        group_0:
          targets: [Linear]
          weights: {num_bits: 8, type: int, symmetric: true, group_size: null, strategy: channel,
            dynamic: false, observer: memoryless_minmax}
          input_activations:
            num_bits: 8
            type: !!python/object/apply:compressed_tensors.quantization.quant_args.QuantizationType [
              int]
            symmetric: true
            group_size: null
            strategy: tensor
            dynamic: false
            observer: static_minmax
          output_activations: null
          format: null
      targets: [Linear]
      ignore: [lm_head, 're:.*\.gate$']
      bypass_divisibility_checks: false
      requires_calibration_data: true
