# One evaluation on Kubernetes, with KubeRay 1.6 or newer. docs/clusters.md has the steps.
# Replace REGISTRY, and set `replicas`, `minReplicas` and `maxReplicas` to the number of GPUs.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: insidellms
spec:
  # The pods are deleted after the job, so output_dir must be an s3:// or gs:// URI, or on a persistent volume.
  # A relative output_dir exits with code 2, unless the head's INSIDELLMS_RESULTS_DIR names such a location.
  entrypoint: insidellms run /config/sweep.yaml
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  # A second attempt gets a new cluster and runs only the items that are not yet stored.
  backoffLimit: 1
  rayClusterSpec:
    rayVersion: "2.61.0"
    # KubeRay generates the token, and passes it to every pod and to the job submitter.
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # The head runs the driver and no model.
      template:
        spec:
          containers:
            - name: head
              image: &image REGISTRY/insidellms-ray:0.1.0
              # env: [{name: INSIDELLMS_RESULTS_DIR, value: "s3://BUCKET/insidellms"}]
              envFrom: &secrets
                - secretRef:
                    name: insidellms-secrets
                    optional: true
              resources:
                requests: {cpu: "2", memory: 16Gi}
                limits: {cpu: "2", memory: 16Gi}
              volumeMounts:
                - {name: config, mountPath: /config, readOnly: true}
          volumes:
            - name: config
              configMap:
                name: insidellms-config
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                envFrom: *secrets
                # For tensor parallelism, give each pod `gpus_per_worker` GPUs.
                resources:
                  requests: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
