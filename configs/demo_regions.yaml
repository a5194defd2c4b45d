# Nested regions on generated scans: the whole lesion, and its core. It needs no data.
# For the probe: --method probe --model.backbone.name facebook/dinov2-small
method: pate
output: runs/demo_regions

data:
  phantoms: {sites: 4, patients_per_site: 16, public: 6, test: 8, classes: 2}
  regions: {whole: [1, 2], core: [2]}

privacy:
  epsilon: 8
  delta: 1.0e-5

teachers:
  network: {patch: [48, 48], channels: [4, 8, 16]}
  training: {steps: 60, batch_size: 8, learning_rate: 0.03}

codec:
  kind: lowpass
  grid: [24, 24, 16]

painting:
  pretraining_steps: 150

model:
  network: {patch: [48, 48], channels: [16, 32, 64], norm: group}
  training: {steps: 300}
  largest_component: true
