# DP-SGD in 3D with three classes (background, anterior, posterior) on hippocampus crops.
method: dpsgd
output: runs/hippocampus_dpsgd

data:
  cases: data/hippocampus/cases.csv
  channels: [t1]
  classes: [anterior, posterior]

privacy:
  epsilon: 8
  delta: 1.0e-5

dpsgd:
  schedule: pur
  sampling_rate: 0.4

# Every weight gets noise, so a small network does best. batch_size counts patches per patient.
model:
  network: {patch: [32, 48, 32], channels: [8, 16, 16], residual_units: 0}
  training:
    {steps: 400, batch_size: 2, learning_rate: 0.06, smooth_kernels: true, mirror: false, jitter: 0}
  largest_component: true
