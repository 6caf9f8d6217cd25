# kubectl apply -k .
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: stagein
resources: [namespace.yaml, daemonset.yaml]
configMapGenerator:
  - name: stagein-config
    files: [node.toml]
images:
  - name: stagein
    newName: registry.example.com/stagein # built from docker/Dockerfile
    newTag: "1"
