# PATE on the lower-grade glioma cohort, with U-Net teachers and a head on a backbone as student.
method: pate
output: runs/lgg_pate_backbone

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

# The prior: these tumours are bright on FLAIR, as any textbook says.
painting:
  contrast: {flair: [0.8, 2.5]}

model:
  backbone: {name: facebook/dinov2-small, channels: [flair]}
  largest_component: true
