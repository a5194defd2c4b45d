# DP-SGD of a head on a frozen backbone, with all the glioma cohort's patients pooled.
method: dpsgd
output: runs/lgg_dpsgd_backbone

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
  sampling_rate: 1

# The prior: these tumours are bright on FLAIR, as any textbook says.
painting:
  contrast: {flair: [0.8, 2.5]}

model:
  backbone: {name: facebook/dinov2-small, channels: [flair]}
  largest_component: true
  # batch_size counts slices per patient.
  training: {steps: 20, batch_size: 8, learning_rate: 0.02}
