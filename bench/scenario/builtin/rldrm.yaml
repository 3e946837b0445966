# A pinned packet forwarder beside a cache-hungry job, through one day's traffic in ten minutes. Each
# request stands for a burst of packets. Fitted to what the RLDRM paper published: the peak needs 9 of
# the 11 ways, and without partitioning it loses 4.9% while batch runs 48% faster than on two ways.
duration: 10m
host: {cores: 28, ways: 11, min_ways: 2, pmu: true, noise: 0.01}
batch:
  cache: {penalty: 0.68, footprint: 0.31, cliff: 0.7}
  pressure: 0.0285
  bandwidth: 0.1
services:
  - name: forwarder
    slo: {max_loss: 0.01%}
    isolation: exclusive
    resources: [ways]
    workers: 1
    ring: 128
    load: {shape: ramp, low: 1500, peak: 10000, period: 10m}
    work: {cpu: 83us, spread: 0.1}
    sensitivity:
      cache: {penalty: 1.2, footprint: 1.3, warmup: 200ms}
