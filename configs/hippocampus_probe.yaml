# A probe on small T1 crops, which it does not suit. It needs a few rows with split public.
method: probe
output: runs/hippocampus_probe

data:
  cases: data/hippocampus/cases.csv
  channels: [t1]
  classes: [anterior, posterior]

privacy:
  epsilon: 8
  delta: 1.0e-5
  trust: site

model:
  backbone: {name: facebook/dinov2-small}
  outline: {least_score: 0}
  largest_component: true
