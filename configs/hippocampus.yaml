# A cascade for the two parts of the hippocampus, in small T1 crops.
method: cascade
output: runs/hippocampus

data:
  cases: data/hippocampus/cases.csv
  channels: [t1]
  classes: [anterior, posterior]
  # A cascade needs public scans. These ten have no protection, and their masks are not learned from.
  public_patients: [S010, S013, S018, S019, S020, S023, S025, S029, S034, S044]

privacy:
  epsilon: 8
  trust: secure_sum
