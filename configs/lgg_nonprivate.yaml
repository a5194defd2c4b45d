# The reference for the lower-grade glioma cohort: all sites pooled, NO PRIVACY.
method: nonprivate
output: runs/lgg_nonprivate

data:
  cases: data/lgg/cases.csv
  channels: [pre, flair, post]
  classes: [tumour]
  spacing: [2.5, 2.5, null]
  test_is_public: true

model:
  network: {patch: [96, 96], channels: [16, 32, 64, 128]}
  training: {steps: 1500, batch_size: 16, learning_rate: 0.005}
  largest_component: true
