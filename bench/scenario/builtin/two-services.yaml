# img-dnn and masstree together, beside batch that does not disturb them.
duration: 10m
host: {cores: 24, ways: 20, min_ways: 2, pmu: true, noise: 0.01}
batch: {pressure: 0, cache: {penalty: 0.05, footprint: 0.8}}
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
