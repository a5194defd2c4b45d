# A whole PATE study on generated scans from four sites. It needs no data.
method: pate
output: runs/demo
study: {name: Demo, purpose: Show a whole study on generated scans}

data:
  phantoms: {sites: 4, patients_per_site: 16, public: 6, test: 8}
  classes: [lesion]

privacy:
  epsilon: 8
  delta: 1.0e-5
  trust: site

teachers:
  network: {patch: [48, 48], channels: [4, 8, 16]}
  training: {steps: 60, batch_size: 8, learning_rate: 0.03}

codec:
  kind: autoencoder
  grid: [24, 24, 16]
  steps: 400

painting:
  pretraining_steps: 150

model:
  network: {patch: [48, 48], channels: [16, 32, 64], norm: group}
  training: {steps: 300}
  largest_component: true
