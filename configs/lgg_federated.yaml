# Federated training on the lower-grade glioma cohort: each site noises its own gradients.
method: federated
output: runs/lgg_federated

data:
  cases: data/lgg/cases.csv
  channels: [pre, flair, post]
  classes: [tumour]
  spacing: [2.5, 2.5, null]

privacy:
  epsilon: 8
  delta: 1.0e-5

federated:
  sampling_rate: 0.5
  allocation: dynamic

# The network starts from public pretraining on painted lesions of any brightness.
painting:
  pretraining_steps: 600

# steps counts rounds, and batch_size slices per patient.
model:
  network: {patch: [96, 96], channels: [8, 8, 16], residual_units: 0}
  training: {steps: 100, batch_size: 4, learning_rate: 0.03, smooth_kernels: true}
  largest_component: true
