# Kubeflow's training operator (v1), with two processes on each of two pods. The chart's PodMonitor finds them.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: my-run
spec:
  nprocPerNode: "2"
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: OnFailure
      template: &pod
        metadata:
          labels:
            gradlens-otel/scrape: "true"
        spec:
          terminationGracePeriodSeconds: 60
          containers:
            - name: pytorch
              image: my-training-image
              command: [gradlens-otel, run, --, torchrun, /app/train.py]
              ports: # one for each process
                - {name: gradlens-0, containerPort: 19640}
                - {name: gradlens-1, containerPort: 19641}
              env:
                - {name: GRADLENS_HOST, value: 0.0.0.0}
                - {name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: "55"} # or torchrun kills its ranks after 30 s
                - name: GRADLENS_RUN
                  valueFrom: {fieldRef: {fieldPath: "metadata.labels['training.kubeflow.org/job-name']"}}
              resources:
                limits: {nvidia.com/gpu: "2"}
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
          volumes: # a pod's own 64 MB are too few for NCCL and DataLoader workers
            - {name: shm, emptyDir: {medium: Memory}}
    Worker:
      replicas: 1
      restartPolicy: OnFailure
      template: *pod
