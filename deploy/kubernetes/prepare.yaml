# Preparing a crawl on 64 pods: kubectl apply --filename deploy/kubernetes/prepare.yaml
# Change the image, the bucket and the tokenizer. The pods share nothing but the bucket, and need not run together.
apiVersion: batch/v1
kind: Job
metadata:
  name: prepare
spec:
  completionMode: Indexed
  # The N of --shard below.
  completions: 64
  parallelism: 64
  # A pod that is started again keeps its finished tasks.
  backoffLimit: 64
  podFailurePolicy:
    rules:
      # The pod was evicted.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
      # A mistake in the options or the data. A store's outage is status 5, and costs a try.
      - action: FailJob
        onExitCodes: {operator: In, values: [2]}
  template:
    spec:
      restartPolicy: Never
      securityContext: {runAsNonRoot: true}
      containers:
        - name: maskwork
          image: REGISTRY/maskwork
          command: [maskwork, data, prepare, "s3://BUCKET/crawl", --out, "s3://BUCKET/corpus"]
          args: [--tokenizer, HuggingFaceTB/SmolLM2-135M, --deduplicate, near, --executor, local, --workers, "4",
                 --shard, $(INDEX)/64]
          env:
            - name: INDEX
              valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
          # AWS_ACCESS_KEY_ID and the store's other variables.
          envFrom:
            - secretRef: {name: object-store}
          resources:
            requests: {cpu: 4, memory: 4Gi, ephemeral-storage: 2Gi}
