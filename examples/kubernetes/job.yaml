# Two pods train one model. For more, raise completions, parallelism and WORLD_SIZE together.
#
#   docker build -f examples/kubernetes/Dockerfile -t nano-accel-train .
#   kubectl apply -f examples/kubernetes/job.yaml
#   kubectl logs -f -l job-name=train,batch.kubernetes.io/job-completion-index=0
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  # Headless: it only gives each pod a name, train-<index>.train.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # When one pod is lost the others fail too, and all are replaced. Each of them counts here.
  backoffLimit: 6
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: train
          # Push the image to a registry that your cluster reads, and give its full name here.
          image: nano-accel-train
          imagePullPolicy: IfNotPresent
          command: ["python", "train.py"]
          # Kubernetes adds JOB_COMPLETION_INDEX, which is the rank.
          env:
            - name: WORLD_SIZE
              value: "2"
            - name: MASTER_ADDR
              value: train-0.train
            - name: MASTER_PORT
              value: "29500"
          resources:
            requests: { cpu: "2", memory: 2Gi }
            limits: { cpu: "2", memory: 2Gi }
