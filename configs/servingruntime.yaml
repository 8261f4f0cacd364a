# A KServe runtime for gpud. Not run: it has not been applied to a cluster.
#
# An InferenceService's storageUri must lead to a model directory, such as NAME/1/model.onnx.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: gpud
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - name: onnx
      version: "1"
  protocolVersions:
    - v2
    - grpc-v2
  containers:
    - name: kserve-container
      # Build configs/Containerfile, push it to your registry, and name it here.
      image: gpud:0.1.0
      args:
        - --models=/mnt/models
        - --device=cuda
        - --http=0.0.0.0:8080
        - --grpc=0.0.0.0:9000
        - --open-access=infer
        - --strict-readiness=yes
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
      livenessProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        initialDelaySeconds: 30
      resources:
        requests: {cpu: "2", memory: 4Gi}
        limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
