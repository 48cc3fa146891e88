# A run on two nodes of eight GPUs, which resumes after each eviction. It has not run on a real cluster.
#   kubectl create configmap mm-rl --from-file=recipe.yaml
#   kubectl create secret generic mm-rl --from-literal=token=$(openssl rand -hex 32)
#   kubectl apply -f examples/kubernetes/train.yaml
# The volume claim mm-rl holds the data and the run folder, and all nodes share it. See docs/clusters.md.
apiVersion: v1
kind: Service
metadata:
  name: mm-rl
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: mm-rl
---
apiVersion: batch/v1
kind: Job
metadata:
  name: mm-rl
spec:
  completionMode: Indexed
  # The number of nodes, here and in NNODES.
  completions: 2
  parallelism: 2
  backoffLimit: 12
  # A rank's new pod starts only once the old one has ended.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
      # The run has stopped and saved.
      - action: Ignore
        onExitCodes: {operator: In, values: [130]}
      # The input is bad.
      - action: FailJob
        onExitCodes: {operator: In, values: [2]}
  template:
    spec:
      subdomain: mm-rl
      restartPolicy: Never
      # Time for an update and two saves.
      terminationGracePeriodSeconds: 900
      containers:
        - name: train
          image: mm_rl:cuda   # from docker/Dockerfile.cuda, under its name in your registry
          workingDir: /data
          command: [bash, -c]
          args:
            - |
              trap 'exit 130' TERM
              if [ "$JOB_COMPLETION_INDEX" = 0 ]; then
                MASTER_ADDR=$POD_IP
              else
                # While node 0's pod is replaced, its name does not resolve, which the command takes for bad input.
                until (: <"/dev/tcp/$MASTER_ADDR/$MASTER_PORT") 2>/dev/null; do
                  ((SECONDS < 900)) || { echo "error: Node 0 did not answer within 15 minutes." >&2; exit 1; }
                  sleep 2
                done
              fi
              NODE_RANK=$JOB_COMPLETION_INDEX exec mm-rl train /recipe/recipe.yaml
          env:
            - {name: NNODES, value: "2"}
            - {name: MASTER_ADDR, value: mm-rl-0.mm-rl}
            - {name: MASTER_PORT, value: "6766"}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: mm-rl, key: token}}}
            - {name: HF_HOME, value: /data/huggingface}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: recipe, mountPath: /recipe}
            - {name: data, mountPath: /data}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: recipe, configMap: {name: mm-rl}}
        - {name: data, persistentVolumeClaim: {claimName: mm-rl}}
        # Ray's object store and the collectives need more than a container's 64 MB.
        - {name: shared-memory, emptyDir: {medium: Memory}}
