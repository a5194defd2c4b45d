# Federated training on generated scans from two sites. It needs no data.
method: federated
output: runs/demo_federated

data:
  phantoms: {sites: 2, patients_per_site: 32, public: 4, test: 8}
  classes: [lesion]

privacy:
  epsilon: 8
  delta: 1.0e-5

# steps counts rounds, and batch_size slices per patient.
model:
  network: {patch: [48, 48], channels: [8, 8, 16], residual_units: 0}
  training: {steps: 150, batch_size: 4, learning_rate: 0.03}
  largest_component: true
