# `stagein node` on each machine that has the label stagein/node=true.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: stagein-node
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: stagein-node }
  updateStrategy:
    # No surge: two live nodes cannot have one name.
    rollingUpdate: { maxSurge: 0, maxUnavailable: 10% }
  template:
    metadata:
      labels: { app.kubernetes.io/name: stagein-node }
    spec:
      nodeSelector: { stagein/node: "true" }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service named prefect would set variables in Prefect's name
      shareProcessNamespace: true # so that the pod has an init, which reaps orphans
      terminationGracePeriodSeconds: 15
      securityContext:
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # Kubernetes makes a host path for root, and fsGroup does not apply to one.
        - name: own-folders
          image: stagein
          command: [chown, "10001:10001", /scratch/data, /var/lib/stagein]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL], add: [CHOWN] }
          volumeMounts:
            - { name: data, mountPath: /scratch/data }
            - { name: state, mountPath: /var/lib/stagein }
      containers:
        - name: node
          image: stagein
          command:
            - stagein
            - node
            - /etc/stagein/node.toml
            - --node=$(NODE_NAME)
            - --share-url=http://$(POD_IP):7070 # with IPv6: http://[$(POD_IP)]:7070
          env:
            - name: NODE_NAME
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
            - name: POD_IP
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
            - name: HOME
              value: /var/lib/stagein
          envFrom:
            # PREFECT_API_URL, PREFECT_API_AUTH_STRING, STAGEIN_SHARE_TOKEN and the source's keys.
            - secretRef: { name: stagein }
          ports:
            - { name: share, containerPort: 7070 }
            - { name: metrics, containerPort: 9770 }
          # They ask whether the node runs, not whether its data is ready: that may take hours.
          startupProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: { path: /healthz, port: metrics }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          resources:
            requests: { cpu: "1", memory: 2Gi }
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/stagein, readOnly: true }
            - { name: data, mountPath: /scratch/data }
            - { name: state, mountPath: /var/lib/stagein }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: config
          configMap: { name: stagein-config }
        - name: data
          hostPath: { path: /scratch/data, type: DirectoryOrCreate }
        - name: state # pauses and failed runs outlive the pod
          hostPath: { path: /var/lib/stagein, type: DirectoryOrCreate }
        - name: tmp
          emptyDir: {}
