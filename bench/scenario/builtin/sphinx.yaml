# Speech recognition on the thesis's machine. Host, target and peak are published; the costs are assumed.
duration: 10m
host: {cores: 24, ways: 20, min_ways: 2, pmu: true, noise: 0.01}
batch:
  cache: {penalty: 0.4, footprint: 0.8}
  pressure: 1
  bandwidth: 0.3
  holdoff: 50us
services:
  - name: sphinx
    slo: {percentile: 99, latency: 2s}
    isolation: exclusive
    workers: 24
    load: {shape: ramp, low: 1, peak: 5, stair: 1, period: 10m}
    work: {cpu: 800ms, spread: 0.2, drift: 0.005}
    sensitivity:
      cache: {penalty: 0.35, footprint: 0.6, warmup: 300ms}
      memory: 0.2
      beside: 0.1
      migration: 50us
