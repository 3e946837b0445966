kubernetes:
  # Only pods of these may be services. On a node, those of one namespace together keep batch off at
  # most max_cores CPUs. Batch may be in any namespace.
  namespaces:
    - {name: default, max_cores: 4}

# To turn this on where kernel.perf_event_paranoid is above 2, as on Debian, add the capability SYS_ADMIN.
hardware_counters: false

listen: ":9477" # the pod's own address, for Prometheus and the kubelet's probes
