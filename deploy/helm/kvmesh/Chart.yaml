apiVersion: v2
name: kvmesh
description: A distributed KV cache for LLM inference
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
