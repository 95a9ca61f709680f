# A sweep on Kubernetes, under KubeRay 1.6 or later: `kubectl apply -f cluster/rayjob.yaml`.
# Replace the image, and create the secret `surg-settings`; docs/deployment.md says how.
apiVersion: v1
kind: ConfigMap
metadata:
  name: surg-ray-home
data:
  # Without this file in its home, a Ray head queries cloud metadata addresses.
  ray_bootstrap_config.yaml: "{}"
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: surg
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: surg}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: surg}
    - from:  # the operator asks the head how the job is doing
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - port: 8265
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: surg
spec:
  entrypoint: sweeps/dwf_search.py --data phantom --name dwf --trials 20
  backoffLimit: 3  # a retry gets a new cluster, and continues the sweep
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token  # KubeRay generates it, into a secret named after the cluster
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
      securityContext: &unprivileged
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      env: &quiet
        - {name: HOME, value: /home/surg}
        - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
        - {name: RAY_USAGE_STATS_REPORT_URL, value: ""}
        - {name: RAY_ENABLE_UV_RUN_RUNTIME_ENV, value: "0"}
        - {name: MLFLOW_DISABLE_TELEMETRY, value: "true"}
        - {name: MLFLOW_MODEL_CATALOG_URI, value: ""}
        - {name: MLFLOW_SKIP_PIP_REQUIREMENTS_CHECK, value: "true"}
        - {name: HF_HUB_DISABLE_TELEMETRY, value: "1"}
        - {name: ORT_DISABLE_TELEMETRY, value: "1"}
        - {name: DO_NOT_TRACK, value: "1"}
        - {name: AWS_EC2_METADATA_DISABLED, value: "true"}  # "false" to use the node's role for S3
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        num-cpus: "0"  # it runs the driver, and no training
      template:
        metadata: &ours
          labels: {app.kubernetes.io/part-of: surg}
        spec:
          restartPolicy: Never
          containers:
            - <<: &container
                image: REPLACE/surg:0.1.0
                securityContext: *unprivileged
                env: *quiet
              name: head
              envFrom: &settings
                - secretRef: {name: surg-settings}
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - name: ray-home
                  mountPath: /home/surg/ray_bootstrap_config.yaml
                  subPath: ray_bootstrap_config.yaml
          volumes:
            - name: ray-home
              configMap: {name: surg-ray-home}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          metadata: *ours
          spec:
            restartPolicy: Never
            automountServiceAccountToken: false
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - <<: *container
                name: worker
                envFrom: *settings
                resources:
                  limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
  submitterPodTemplate:
    metadata: *ours
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - <<: *container
          name: submitter
          resources:
            limits: {cpu: 500m, memory: 1Gi}
