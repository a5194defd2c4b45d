# As lgg_dpsgd, but starting from a network pretrained on lesions painted into the public scans.
method: dpsgd
output: runs/lgg_dpsgd_pretrained

data:
  cases: data/lgg/cases.csv
  channels: [pre, flair, post]
  classes: [tumour]
  spacing: [2.5, 2.5, null]
  # This cohort is a public data set. Turn this off for your own patients.
  test_is_public: true

privacy:
  epsilon: 8
  delta: 1.0e-5

dpsgd:
  schedule: pur
  sampling_rate: 0.25

# Gliomas are bright on FLAIR and somewhat dark on T1.
painting:
  contrast: {pre: [-1.2, 0.2], flair: [0.7, 2.5], post: [-1.2, 0.5]}

model:
  network: {patch: [96, 96], channels: [8, 16, 32, 32], norm: group}
  training: {steps: 100, batch_size: 4, learning_rate: 0.003}
  largest_component: true
