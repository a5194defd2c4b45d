# One noisy vector from each site, on a frozen backbone, for single contrast-enhanced T1 slices.
method: probe
output: runs/cheng_probe

data:
  cases: data/cheng/cases.csv
  channels: [t1c]
  classes: [tumour]

privacy:
  epsilon: 8
  delta: 1.0e-5
  trust: site

# The prior: most of these tumours take up contrast.
painting:
  contrast: {t1c: [0.8, 3.5]}
  radius_mm: [6, 30]

model:
  backbone: {name: facebook/dinov2-small, components: 512}
  # Every slice in this cohort has a tumour, and many are only a few tokens wide.
  outline: {level: 0.55, least_score: 0}
  largest_component: true
