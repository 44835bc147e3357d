apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: berth
resources:
  - namespace.yaml
  - server.yaml
  - controller.yaml
  - group.yaml
