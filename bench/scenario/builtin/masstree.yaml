duration: 10m
host: {cores: 24, ways: 20, min_ways: 2, pmu: true, noise: 0.01}
batch:
  cache: {penalty: 0.4, footprint: 0.8}
  pressure: 1
  bandwidth: 0.3
  holdoff: 50us
services:
  - name: masstree
    slo: {percentile: 99, latency: 1.2ms}
    isolation: exclusive
    workers: 24
    load: {shape: ramp, low: 100, peak: 1000, stair: 100, period: 10m}
    work: {cpu: 0.6ms, after: 1.8ms, spread: 0.15, drift: 0.005}
    sensitivity:
      cache: {penalty: 0.8, footprint: 0.7, warmup: 500ms}
      memory: 0.2
      beside: 0.1
      migration: 50us
