# A probe on small T1 crops, which it does not suit.
method: probe
output: runs/hippocampus_probe

data:
  cases: data/hippocampus/cases.csv
  channels: [t1]
  classes: [anterior, posterior]
  # A backbone needs public scans. These ten have no protection, as in hippocampus_pretrained.
  public_patients: [S010, S013, S018, S019, S020, S023, S025, S029, S034, S044]

privacy:
  epsilon: 8
  delta: 1.0e-5
  trust: site

model:
  backbone: {name: facebook/dinov2-small}
  outline: {least_score: 0}
  largest_component: true
