kubernetes:
  # Only pods of these may be services. On a node, those of one namespace together keep batch off at
  # most max_cores CPUs. Batch may be in any namespace.
  namespaces:
    - {name: default, max_cores: 4}

listen: ":9477" # the pod's own address, for Prometheus and the kubelet's probes
