# A cascade for brain tumours in single contrast-enhanced T1 slices.
method: cascade
output: runs/cheng

data:
  cases: data/cheng/cases.csv
  channels: [t1c]
  classes: [tumour]

privacy:
  epsilon: 8
  trust: secure_sum
