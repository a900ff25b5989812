# One plug-in of each kind against base. In this folder, run: ablations sweep own_parts.yaml
design: add_one
changes:
  squared ReLU: {model.feed_forward: "power_relu:PowerReLU", extra.power: 2}
  dynamic tanh: {model.norm_type: "dynamic_tanh:DynamicTanh"}
  capped scores: {model.attention: "soft_cap:SoftCap", extra.cap: 10}
  z-loss: {train.loss: "z_loss:ZLoss"}
  Lion: {train.optimizer: "lion:Lion", train.lr_scale: x1/4}
