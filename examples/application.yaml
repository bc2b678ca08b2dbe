# A training job: one master, and four workers that start together or not at all.
#
#   clew node add node-1 node-2 --resources cpu=16,memory=64Gi,gpu=2
#   clew submit examples/application.yaml
#
# With an `id`, sending the file again gives the first result instead of a second application.
name: train-resnet
tags:
  project: vision
requests:
  - master: true
    resources: {cpu: 1, memory: 2Gi}
  - count: 4
    gang: workers
    resources: {cpu: 4, memory: 16Gi, gpu: 1}
    max_runtime: 12h
