# Autoscaling GPU nodes on AWS, for `ray up cluster/aws.yaml`.
# Replace each value that says REPLACE; docs/deployment.md describes them.
cluster_name: surg
auth_mode: token  # `ray up` copies this machine's token to the nodes
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  use_internal_ips: true  # reach the head through a VPN or a jump host
  cache_stopped_nodes: false  # a stopped node's disk would keep its copy of the frames

auth:
  ssh_user: ubuntu
  # ssh_proxy_command: ssh -W %h:%p you@jump-host

docker:
  image: REPLACE/surg:0.1.0
  container_name: surg
  run_options:
    - --ulimit nofile=65536:65536
    - --env RAY_USAGE_STATS_ENABLED=0
    - --env RAY_USAGE_STATS_REPORT_URL=
    - --env RAY_ENABLE_UV_RUN_RUNTIME_ENV=0
    - --env MLFLOW_DISABLE_TELEMETRY=true
    - --env MLFLOW_MODEL_CATALOG_URI=
    - --env MLFLOW_SKIP_PIP_REQUIREMENTS_CHECK=true
    - --env HF_HUB_DISABLE_TELEMETRY=1
    - --env ORT_DISABLE_TELEMETRY=1
    - --env DO_NOT_TRACK=1
    - --env AWS_EC2_METADATA_DISABLED=true
  worker_run_options:
    - --gpus all
    - --ulimit memlock=-1  # NCCL pins memory

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it runs the driver, and no training
    node_config:
      <<: &every_node
        ImageId: ami-REPLACE
        SubnetIds: [subnet-REPLACE]
        SecurityGroupIds: [sg-REPLACE]  # the group that Ray would make opens SSH to the world
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 300, VolumeType: gp3, Encrypted: true}
      InstanceType: m6i.2xlarge
      IamInstanceProfile: {Name: REPLACE}  # the role that Ray would make reads every bucket
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      <<: *every_node
      InstanceType: g6.2xlarge
      InstanceMarketOptions: {MarketType: spot}  # a sweep survives the loss of a worker

file_mounts:
  ~/surg.env: ~/surg.env

# The image has everything. Left out, these would install a nightly build of Ray.
setup_commands: []
head_setup_commands: []

# The launcher puts ray_bootstrap_config.yaml in the head's home, which stops Ray's cloud probe.
# The autoscaler needs the head's role, which the metadata service hands out. So the variable that
# disables it is unset here; surg's own processes set it again, unless surg.env says "false".
# The launcher also overrides the container's variables: it turns usage statistics on, and sets
# OMP_NUM_THREADS=1, which would leave each worker one thread. These commands undo both.
head_start_ray_commands:
  - ray stop
  - >-
    export RAY_USAGE_STATS_ENABLED=0;
    unset AWS_EC2_METADATA_DISABLED OMP_NUM_THREADS;
    while read -r line; do export "$line"; done < <(grep '^[A-Z]' ~/surg.env);
    ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - >-
    unset OMP_NUM_THREADS;
    while read -r line; do export "$line"; done < <(grep '^[A-Z]' ~/surg.env);
    ray start --address="$RAY_HEAD_IP:6379"
