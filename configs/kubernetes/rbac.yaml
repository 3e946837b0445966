apiVersion: v1
kind: ServiceAccount
metadata:
  name: tailor
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tailor
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: tailor
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tailor}
subjects:
  - {kind: ServiceAccount, name: tailor}
