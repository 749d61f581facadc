# hyperquant recipe=mxfp4_moe_tuned gpu=mi355x model=ibm-granite/granite-3.1-1b-a400m-instruct
description: The routed experts in MXFP4 with wider activations, rounded with gradients for the least error
scheme: mxfp4_weight_only
include_layers: [experts]
algorithm: [balance, two_sided]
calibration: {dataset: general, samples: 64, seq_len: 512, general_samples: 64}
evaluation: {text: general}
