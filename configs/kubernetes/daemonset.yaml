apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tailor
  labels: {app.kubernetes.io/name: tailor}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tailor}
  # Never two on a node: the old one puts the original values back before the new one starts.
  updateStrategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tailor}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9477"}
    spec:
      serviceAccountName: tailor
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: [{operator: Exists}]
      # Otherwise a Kubernetes service called tailor would set TAILOR_ variables.
      enableServiceLinks: false
      containers:
        - name: tailor
          image: tailor
          imagePullPolicy: IfNotPresent
          args: [run]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # Huge pages, where the node hands them out unasked, would only add megabytes.
            - {name: GODEBUG, value: disablethp=1}
          ports: [{name: metrics, containerPort: 9477}]
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          # No CPU limit: a throttled agent would be late when it is most needed.
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            runAsUser: 0 # who owns the cgroup files
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            seLinuxOptions: {type: spc_t} # the usual type may neither load BPF programs nor write cgroups
            capabilities:
              drop: [ALL]
              add: [BPF, PERFMON, NET_ADMIN, SYS_NICE]
          volumeMounts:
            - {name: config, mountPath: /etc/tailor, readOnly: true}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: state, mountPath: /var/lib/tailor}
      volumes:
        - name: config
          configMap: {name: tailor}
        # The node's whole tree, over the container's view of its own group.
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        # The journal has to outlive the pod, so that the next one can undo what a killed one left.
        - name: state
          hostPath: {path: /var/lib/tailor, type: DirectoryOrCreate}
