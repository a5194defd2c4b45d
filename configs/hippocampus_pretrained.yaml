# DP-SGD on hippocampus crops, from a network that first learned on ten public patients.
method: dpsgd
output: runs/hippocampus_pretrained

data:
  cases: data/hippocampus/cases.csv
  channels: [t1]
  classes: [anterior, posterior]
  # These ten have no protection.
  public_patients: [S010, S013, S018, S019, S020, S023, S025, S029, S034, S044]
  public_masks_are_usable: true

privacy:
  epsilon: 8
  delta: 1.0e-5

dpsgd:
  schedule: constant
  sampling_rate: 1

model:
  network: {patch: [32, 48, 32], channels: [16, 32, 32], residual_units: 1}
  pretraining:
    steps: 800
    batch_size: 2
    learning_rate: 0.01
    mirror: false
    jitter: 0
    augment: {rotate: 10, scale: 0.1, shift: 0.05, gamma: 0.3, chance: 0.7}
  # The inner layers hold most of the weights, and their gradients drown in the noise.
  training:
    {steps: 15, batch_size: 1, learning_rate: 0.007, mirror: false, jitter: 0, freeze: [model.1]}
  largest_component: true
