# The reference for the lower-grade glioma cohort: all sites pooled, NO PRIVACY.
method: nonprivate
output: runs/lgg_nonprivate

data:
  cases: data/lgg/cases.csv
  channels: [pre, flair, post]
  classes: [tumour]
  spacing: [2.5, 2.5, null]

painting:
  pretraining_steps: 600

model:
  network: {patch: [96, 96], channels: [8, 16, 32, 32], norm: group}
  training: {steps: 1500, batch_size: 16, learning_rate: 0.007}
  largest_component: true
