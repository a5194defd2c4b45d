# PATE on the lower-grade glioma cohort: one teacher per patient, noise added at each site.
method: pate
output: runs/lgg_pate

data:
  cases: data/lgg/cases.csv
  channels: [pre, flair, post]
  classes: [tumour]
  spacing: [2.5, 2.5, null]

privacy:
  epsilon: 8
  delta: 1.0e-5
  trust: site

teachers:
  network: {patch: [96, 96], channels: [4, 8, 16]}
  training: {steps: 100, batch_size: 8, learning_rate: 0.03, jitter: 0.15}

codec:
  kind: autoencoder

# The student is pretrained on painted lesions of any brightness. The labels then show it which.
painting:
  pretraining_steps: 600

model:
  network: {patch: [96, 96], channels: [8, 16, 32, 32], norm: group}
  training: {steps: 1200, batch_size: 12, learning_rate: 0.007, jitter: 0.1}
  largest_component: true
