# Handwriting recognition on the thesis's machine. Host, target and peak are published. The costs are
# fitted so that the cheapest fixed allocation is the published one: 7 cores and 5 ways.
duration: 10m
host: {cores: 24, ways: 20, min_ways: 2, pmu: true, noise: 0.01}
batch:
  cache: {penalty: 0.4, footprint: 0.8}
  pressure: 1
  bandwidth: 0.3
  holdoff: 50us
services:
  - name: img-dnn
    slo: {percentile: 99, latency: 4ms}
    isolation: exclusive
    workers: 24
    load: {shape: ramp, low: 100, peak: 1300, stair: 100, period: 10m}
    work: {cpu: 1.3ms, after: 1.9ms, spread: 0.25, drift: 0.005}
    sensitivity:
      cache: {penalty: 0.35, footprint: 0.24, cliff: 0.4, warmup: 300ms}
      memory: 0.1
      beside: 0.1
      migration: 50us
