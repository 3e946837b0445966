# A search leaf on the thesis's machine. Host, target and peak are published; the costs are assumed.
duration: 10m
host: {cores: 24, ways: 20, min_ways: 2, pmu: true, noise: 0.01}
batch:
  cache: {penalty: 0.4, footprint: 0.8}
  pressure: 1
  bandwidth: 0.3
  holdoff: 50us
services:
  - name: xapian
    slo: {percentile: 99, latency: 4.8ms}
    isolation: exclusive
    workers: 24
    load: {shape: ramp, low: 100, peak: 2300, stair: 100, period: 10m}
    work: {cpu: 0.9ms, after: 1.5ms, spread: 0.45, drift: 0.005}
    sensitivity:
      cache: {penalty: 0.3, footprint: 0.4, warmup: 500ms}
      memory: 0.15
      beside: 0.1
      migration: 50us
