# Two of four generated sites outline only a lesion's core. Each site gets a student in its style.
method: pate
output: runs/demo_styles
styles: 2

data:
  phantoms: {sites: 4, patients_per_site: 24, public: 6, test: 12, core_only_sites: 2}
  classes: [lesion]

privacy:
  epsilon: 8
  delta: 1.0e-5
  trust: site

teachers:
  network: {patch: [48, 48], channels: [4, 8, 16]}
  training: {steps: 60, batch_size: 8, learning_rate: 0.03}

codec:
  kind: lowpass
  grid: [24, 24, 16]
  blur: 0.8
  level: 0.45

# Snapping would move every style's outline onto the same edge.
votes:
  snap: false

model:
  network: {patch: [48, 48], channels: [16, 32, 64], norm: group}
  training: {steps: 300}
  largest_component: true
