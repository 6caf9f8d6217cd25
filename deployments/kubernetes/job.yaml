# A job that waits until its node has the data, and holds it while it runs.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
  namespace: stagein
spec:
  backoffLimit: 2
  template:
    spec:
      restartPolicy: Never
      nodeSelector: { stagein/node: "true" }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      automountServiceAccountToken: false
      shareProcessNamespace: true # as process 1, a job with no handler would ignore SIGTERM
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000 # any user: reading is enough
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        - name: wait-for-data
          image: registry.example.com/stagein:1
          # Unlike `check`, `hold` asks the node for a data set that is on demand.
          command: [stagein, hold, /scratch/data/nemotron, --wait, 30m, --, "true"]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - { name: data, mountPath: /scratch/data, readOnly: true }
      containers:
        - name: train
          image: registry.example.com/trainer:1 # yours, with stagein installed in it
          command: [stagein, hold, /scratch/data/nemotron, --wait, 30m, --]
          args: [python, train.py]
          resources:
            limits: { nvidia.com/gpu: 8 }
          volumeMounts:
            - { name: data, mountPath: /scratch/data, readOnly: true }
      volumes:
        # The root, since the data set's own folder may not be there yet.
        - name: data
          hostPath: { path: /scratch/data, type: Directory }
