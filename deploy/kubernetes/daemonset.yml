# Runs `gputrace daemon` on every GPU node, with no access to the Kubernetes API.
apiVersion: v1
kind: Namespace
metadata:
  name: gputrace
  labels:
    # The other levels forbid the host's PID namespace and its folders.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gputrace
  namespace: gputrace
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gputrace}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gputrace}
    spec:
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      # These three are named as by NVIDIA's GPU Operator.
      runtimeClassName: nvidia
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: gputrace
          # Replace this with the name under which you pushed deploy/Containerfile's image.
          image: localhost/gputrace:latest
          args: [daemon, "--listen=$(POD_IP):9842"]
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: metrics, containerPort: 9842}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
          # No CPU limit, since a throttled daemon loses events.
          resources:
            requests: {cpu: 20m, memory: 128Mi}
            limits: {memory: 1Gi}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [SYS_ADMIN, SYS_PTRACE, DAC_READ_SEARCH, CHOWN]
            # With SYS_ADMIN, the default profile allows bpf and perf_event_open.
            seccompProfile: {type: RuntimeDefault}
            # The default profiles forbid reading processes outside the container.
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: history, mountPath: /var/lib/gputrace}
            # Only names are read: these are links into /var/log/pods, which is not mounted.
            - {name: container-names, mountPath: /var/log/containers, readOnly: true}
            - {name: user-names, mountPath: /etc/passwd, readOnly: true}
      volumes:
        - {name: history, hostPath: {path: /var/lib/gputrace, type: DirectoryOrCreate}}
        - {name: container-names, hostPath: {path: /var/log/containers, type: Directory}}
        - {name: user-names, hostPath: {path: /etc/passwd, type: File}}
