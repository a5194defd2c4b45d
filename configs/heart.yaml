# A cascade for the chambers and wall of the heart, on the ACDC cohort.
method: cascade
output: runs/heart

data:
  cases: data/acdc/cases.csv
  channels: [cine]
  classes: [right_ventricle, myocardium, left_ventricle]

privacy:
  epsilon: 8
  trust: secure_sum
