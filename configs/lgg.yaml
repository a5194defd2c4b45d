# A cascade for the lower-grade glioma cohort.
method: cascade
output: runs/lgg

data:
  cases: data/lgg/cases.csv
  channels: [pre, flair, post]
  classes: [tumour]

privacy:
  epsilon: 8
  trust: secure_sum
