# A key-value store on the thesis's machine. Host, target and peak are published. The costs are
# fitted so that the cheapest fixed allocation is the published one: 8 cores and 8 ways.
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
    work: {cpu: 0.5ms, after: 2.6ms, spread: 0.2, drift: 0.005}
    sensitivity:
      cache: {penalty: 0.35, footprint: 0.4, cliff: 0.4, warmup: 500ms}
      memory: 0.2
      beside: 0.1
      migration: 50us
