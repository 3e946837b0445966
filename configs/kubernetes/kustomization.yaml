# kubectl apply -k configs/kubernetes
# docs/kubernetes.md describes how pods opt in.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tailor
resources: [namespace.yaml, rbac.yaml, daemonset.yaml]
images:
  - name: tailor
    newName: localhost/tailor # or where you have pushed it
    newTag: latest
# The name carries a hash of the file, so a change restarts the agents one by one.
configMapGenerator:
  - name: tailor
    files: [tailor.yaml]
