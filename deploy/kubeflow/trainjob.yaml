# Kubeflow Trainer (v2). A TrainJob cannot declare ports, so they go into a runtime that many jobs share.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: torch-gradlens
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              template:
                metadata:
                  labels:
                    gradlens-otel/scrape: "true"
                spec:
                  terminationGracePeriodSeconds: 60
                  containers:
                    - name: node
                      image: my-training-image
                      ports: # one for each process
                        - {name: gradlens-0, containerPort: 19640}
                        - {name: gradlens-1, containerPort: 19641}
                      env:
                        - {name: GRADLENS_HOST, value: 0.0.0.0}
                        - {name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: "55"} # or torchrun kills its ranks after 30 s
                        - name: GRADLENS_RUN
                          valueFrom: {fieldRef: {fieldPath: "metadata.labels['jobset.sigs.k8s.io/jobset-name']"}}
                      volumeMounts:
                        - {name: shm, mountPath: /dev/shm}
                  volumes: # a pod's own 64 MB are too few for NCCL and DataLoader workers
                    - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: my-run
spec:
  runtimeRef:
    kind: TrainingRuntime
    name: torch-gradlens
  trainer:
    command: [gradlens-otel, run, --, torchrun, /app/train.py]
    numNodes: 2
    numProcPerNode: 2
    resourcesPerNode:
      limits: {nvidia.com/gpu: "2"}
