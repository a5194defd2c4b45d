# DP-SGD on the lower-grade glioma cohort, with all sites' patients pooled.
method: dpsgd
output: runs/lgg_dpsgd

data:
  cases: data/lgg/cases.csv
  channels: [pre, flair, post]
  classes: [tumour]
  spacing: [2.5, 2.5, null]

privacy:
  epsilon: 8
  delta: 1.0e-5

dpsgd:
  schedule: pur
  sampling_rate: 0.25

# Every weight gets noise, so a small network does best. batch_size counts slices per patient.
model:
  network: {patch: [96, 96], channels: [8, 8, 16], residual_units: 0}
  training: {steps: 600, batch_size: 2, learning_rate: 0.07, smooth_kernels: true, jitter: 0.04}
  largest_component: true
