# A GPU tier. The node sees every GPU of its machine without claiming one, so engines can still claim them all.
# Lower each engine's share of GPU memory by gpuMemory, and by about 0.5Gi more for the node's CUDA context.
node:
  hostMemory: 64Gi
  memoryOverhead: 6Gi
  gpuMemory: 4Gi
  runtimeClassName: nvidia
  nodeSelector:
    nvidia.com/gpu.present: "true"
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
