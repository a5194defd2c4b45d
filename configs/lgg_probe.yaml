# One noisy vector from each site, on a frozen backbone, for the lower-grade glioma cohort.
method: probe
output: runs/lgg_probe

data:
  cases: data/lgg/cases.csv
  channels: [pre, flair, post]
  classes: [tumour]
  spacing: [2.5, 2.5, null]

privacy:
  epsilon: 8
  delta: 1.0e-5
  trust: site

# The prior: these tumours are bright on FLAIR, as any textbook says.
painting:
  contrast: {flair: [0.8, 2.5]}

model:
  backbone: {name: facebook/dinov2-small, channels: [flair]}
  largest_component: true
  # Above the default, so that slices without a tumour stay empty.
  outline: {least_score: 4.1}
