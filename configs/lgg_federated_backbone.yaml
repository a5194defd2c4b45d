# Federated training of a head on a frozen backbone, for the lower-grade glioma cohort.
method: federated
output: runs/lgg_federated_backbone

data:
  cases: data/lgg/cases.csv
  channels: [pre, flair, post]
  classes: [tumour]
  spacing: [2.5, 2.5, null]

privacy:
  epsilon: 8
  delta: 1.0e-5

federated:
  sampling_rate: 1
  optimiser: sgd

# The prior: these tumours are bright on FLAIR, as any textbook says.
painting:
  contrast: {flair: [0.8, 2.5]}

model:
  backbone: {name: facebook/dinov2-small, channels: [flair]}
  largest_component: true
  # steps counts rounds, and batch_size slices per patient.
  training: {steps: 8, batch_size: 32, learning_rate: 0.5}
