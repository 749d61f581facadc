# hyperquant recipe=mxfp4_moe gpu=mi355x model=ibm-granite/granite-3.1-1b-a400m-instruct
description: The routed experts in MXFP4, and all else as it is; needs no calibration
scheme: mxfp4
include_layers: [experts]
calibration: {dataset: general}
evaluation: {text: general}
