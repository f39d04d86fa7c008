# An hour on a CPU, with the compact model.
model: compact
minutes: 60
